"""A thread's own vector loads and stores in a matrix's row, for the kernels without TMA."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, Bool

from moe_jax.backends.mosaic.primitives import ptx
from moe_jax.backends.mosaic.primitives.ptx import WARPGROUP, Ref, Scalar, div, rem
from moe_jax.backends.mosaic.primitives.warp import Real, to_bits

BYTES = 16  # Of the widest load.
WORDS = BYTES // 4

MOST_BYTES = BYTES * (2**31 - 2**16)  # Of a matrix that has a thread for each load.

Flag = Bool[Array, ""] | bool


class Grid(NamedTuple):
    """A launch with a thread for every 16 bytes of a matrix."""

    matrix: jax.ShapeDtypeStruct
    warpgroups: int

    @property
    def columns(self) -> int:
        """Of each thread."""
        return BYTES // self.matrix.dtype.itemsize

    @property
    def ctas(self) -> int:
        return pl.cdiv(self.matrix.size // self.columns, self.warpgroups * WARPGROUP)

    def place(self) -> tuple[Scalar, Scalar]:
        """This thread's row, which may lie past the last, and its first column."""
        thread = ptx.cta_index() * self.warpgroups * WARPGROUP + ptx.thread_index()
        threads_per_row = self.matrix.shape[1] // self.columns
        return div(thread, threads_per_row), rem(thread, threads_per_row) * self.columns


def load(
    matrix_gmem: Ref,
    row: Scalar,
    column: Scalar,
    when: Flag,
    *,
    count: int = WORDS,
    last_use: bool = False,
) -> list[Scalar]:
    """Two or four words from `matrix_gmem[row, column]` on, or zeros if not `when`.

    After their `last_use` they are the first to leave L2.
    """
    words = [f"${i}" for i in range(count)]
    text = f"""{{
        {_locate(matrix_gmem, count)}
        {" ".join(f"mov.b32 {word}, 0;" for word in words)}
        @wanted ld.global{".cs" * last_use}.v{count}.b32 {{{", ".join(words)}}}, [at];
    }}"""
    return ptx.asm(text, row, column, when, address_of=matrix_gmem, results=count)


def load_run(matrix_gmem: Ref, row: Scalar, column: Scalar, when: Flag, size: int) -> list[Scalar]:
    """The words of so many neighbouring entries, in as few loads as hold them."""
    step = min(size, BYTES // matrix_gmem.dtype.itemsize)
    count, starts = step * matrix_gmem.dtype.itemsize // 4, range(step, size, step)
    columns = [column, *(column + start for start in starts)]
    return [word for it in columns for word in load(matrix_gmem, row, it, when, count=count)]


def store(matrix_gmem: Ref, row: Scalar, column: Scalar, when: Flag, words: list[Scalar]) -> None:
    """Put two or four `words` at `matrix_gmem[row, column]`."""
    count = len(words)
    values = ", ".join(f"${i}" for i in range(count))
    text = f"{{ {_locate(matrix_gmem, count)} @wanted st.global.v{count}.b32 [at], {{{values}}}; }}"
    ptx.asm(text, *words, row, column, when, address_of=matrix_gmem, writes=True)


def add_scaled(
    totals: list[Scalar], factor: Real, words: list[Scalar], when: Flag, dtype: jnp.dtype
) -> list[Scalar]:
    """`totals` plus, `when` so, a multiple of the 16-bit floats in `words`.

    The totals are the bits of float32s, two for each word.
    """
    count = len(totals)
    text = ["{ .reg .pred wanted; .reg .b16 half<2>; .reg .b32 value;"]
    text += [f"setp.ne.s32 wanted, ${2 * count}, 0;"]
    for i in range(count):
        word = f"${2 * count + 2 + i // 2}"
        if dtype == jnp.bfloat16:  # The upper half of a float32.
            text += [f"and.b32 value, {word}, -65536;" if i % 2 else f"shl.b32 value, {word}, 16;"]
        else:
            text += [f"mov.b32 {{half0, half1}}, {word}; cvt.f32.f16 value, half{i % 2};"]
        text += [f"fma.rn.f32 value, ${2 * count + 1}, value, ${count + i};"]
        text += [f"selp.b32 ${i}, value, ${count + i}, wanted;"]
    return ptx.asm("\n".join([*text, "}"]), *totals, when, to_bits(factor), *words, results=count)


def narrow(totals: list[Scalar], dtype: jnp.dtype) -> list[Scalar]:
    """The words that hold such totals in pairs, rounded to 16 bits."""
    text = f"cvt.rn.{ptx.TYPES[dtype.name]}x2.f32 $0, $1, $2;"
    pairs = zip(totals[::2], totals[1::2], strict=True)
    return [ptx.pure_asm(text, high, low) for low, high in pairs]


def _locate(matrix_gmem: Ref, first: int) -> str:
    """PTX that sets `at` and `wanted` from the row, column, flag and matrix, from $`first` on."""
    row, column, when, matrix = (f"${first + i}" for i in range(4))
    size = matrix_gmem.dtype.itemsize
    return f"""
        .reg .pred wanted;
        .reg .u64 at;
        setp.ne.s32 wanted, {when}, 0;
        cvta.to.global.u64 at, {matrix};
        mad.wide.u32 at, {row}, {size * matrix_gmem.shape[1]}, at;
        mad.wide.u32 at, {column}, {size}, at;"""
