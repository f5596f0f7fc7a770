"""A thread's own vector loads and stores in a matrix's row, for the kernels without TMA."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Bool

from moe_jax.backends.mosaic.primitives import ptx
from moe_jax.backends.mosaic.primitives.ptx import WARPGROUP, Ref, Scalar, div, rem
from moe_jax.backends.mosaic.primitives.warp import Real, from_bits, to_bits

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


def widen(word: Scalar, dtype: jnp.dtype) -> list[Real]:
    """The two 16-bit floats in a word."""
    if dtype == jnp.bfloat16:  # The upper half of a float32.
        return [from_bits(word << 16), from_bits(word & -(2**16))]
    halves = (
        lax.bitcast_convert_type(bits.astype(jnp.int16), dtype) for bits in (word, word >> 16)
    )
    return [half.astype(jnp.float32) for half in halves]


def narrow(values: list[Real], dtype: jnp.dtype) -> list[Scalar]:
    """The words that hold these floats in pairs, rounded to 16 bits."""
    text = f"cvt.rn.{ptx.TYPES[dtype.name]}x2.f32 $0, $1, $2;"
    pairs = zip(values[::2], values[1::2], strict=True)
    return [ptx.pure_asm(text, to_bits(high), to_bits(low)) for low, high in pairs]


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
