"""One line of K on the tensor cores: acc [64, n] += a [64, line] · b [n, line]ᵀ.

A wgmma's shape is part of its instruction, and tiles differ in height. With Pallas's own wgmma
each height needs a loop of its own, which takes seconds to compile, and an accumulator must be
zeroed. So the instructions are written out here: they branch to the height that is needed, and
the first K step overwrites. In the interpreter a plain product stands in.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import arith, vector
from jaxtyping import Array, Float

from moe_jax.backends.mosaic.primitives import ptx
from moe_jax.backends.mosaic.primitives.ptx import Ref, Scalar, ceil_div
from moe_jax.backends.mosaic.primitives.smem import LINE, QUARTER, SLAB, line_address, line_bytes
from moe_jax.backends.mosaic.sm90.primitives.fragments import Acc, as_fragment, values_of
from moe_jax.compat import interpreting, llvm, mgpu_utils

Tree = TypeVar("Tree")

_INSTRUCTIONS = LINE // QUARTER  # To a line.
_SWIZZLE_MODES = {LINE: 1, QUARTER: 3}  # In a descriptor.
WIDTH_STEP = 8
# In a CTA of four warpgroups ptxas takes no wider instruction, whatever registers the consumers
# are given later. So a wider accumulator is split at a column, except in wgrad's smaller CTA.
_WIDEST, _SPLIT = 192, 128
_FEW_WIDTHS = 4
_FENCE, _COMMIT = "wgmma.fence.sync.aligned;", "wgmma.commit_group.sync.aligned;"
LIFT = 32 * 255**2  # More than any line of int8 products can fall below zero: 128·128·127.


class Operand(NamedTuple):
    """The lines of `lines_smem[stage]` from the `first`.

    A line lies along K (K-major). If `transposed` it lies across (MN-major), and each 64 lines hold
    64 values of K for the next 64 outputs. Only 16-bit operands can be transposed. If the lines are
    quarters, one instruction takes them whole. A narrow `a` in registers meets only some quarters
    of a line, from the `quarter`-th on.
    """

    lines_smem: Ref
    stage: Scalar
    first: Scalar | int
    transposed: bool = False
    quarter: int = 0


# In shared memory, or in registers: 16-bit floats, or pairs of fp8 that pass for such.
Left = Operand | Float[Array, "64 columns"]


class Extent(NamedTuple):
    """Compute the narrowest of `widths` that covers so many `columns`; for 0, nothing."""

    widths: Sequence[int]
    columns: Scalar


def groups_of(extent: Extent | None) -> int:
    """How many a `start` from shared memory counts as in a `wait`.

    ptxas takes 10 ms for each wide wgmma. So with many widths, each loops twice over half a line.
    """
    return 2 if extent and len(extent.widths) > _FEW_WIDTHS else 1


def acc_dtype(operands: jnp.dtype) -> Any:
    return jnp.int32 if operands == jnp.int8 else jnp.float32


def zeros(width: int, dtype: Any = jnp.float32) -> Acc:
    return plgpu.layout_cast(jnp.zeros((SLAB, width), dtype), plgpu.Layout.WGMMA)


def blank(width: int, dtype: Any) -> Acc:
    """An accumulator that costs no instructions and holds anything."""
    if interpreting():
        return jnp.full((SLAB, width), -999, dtype)

    def emit(_: Any) -> Any:
        return _inline("", width, dtype, [], [])

    return plgpu.inline_mgpu(return_type=_acc_type(width, dtype))(emit)()


def start(
    acc: Acc,
    a: Left,
    b: Operand,
    step: Scalar | int,
    extent: Extent | None = None,
    ones_smem: Ref | None = None,
) -> Acc:
    """Add a·bᵀ to `acc`, or at K step 0 overwrite it.

    Given `ones_smem`, a line with all bits set, an int8 product comes out greater by `LIFT`.

    The result may go only to `start` or `finish`. If `a` is in registers, `wait` before the end of
    the loop's body: ptxas would reuse them in the next round, while they are still being read.
    """
    width, dtype = acc.shape[1], acc.dtype
    if interpreting():
        return _by_dot(acc, a, b, step, extent) + (0 if ones_smem is None else LIFT)
    text = _text(width, a, b, extent, ones_smem is not None)

    def emit(_: Any, acc: Any, operands: list[Any]) -> Any:
        i32 = ir.IntegerType.get_signless(32)
        inputs = [
            mgpu_utils.bitcast(word, i32) for operand in operands for word in operand.registers.flat
        ]
        return _inline(text, width, dtype, inputs, values_of(acc))

    choice = ceil_div(extent.columns, WIDTH_STEP) if extent else jnp.int32(0)
    operands = [line_address(*b[:3]), jnp.int32(step), choice]
    operands += [line_address(*a[:3])] if isinstance(a, Operand) else [a]
    operands += [] if ones_smem is None else [ptx.shared_address(ones_smem)]
    layouts = [plgpu.Layout.WGMMA if operand.ndim else ptx.SCALAR for operand in operands]
    arg_types, return_type = (plgpu.Layout.WGMMA, layouts), _acc_type(width, dtype)
    return plgpu.inline_mgpu(arg_types=arg_types, return_type=return_type)(emit)(acc, operands)


def rescale(acc: Acc, by_row: Float[Array, " 64"]) -> Acc:
    """A finished accumulator times a factor for each row. A warp whose factors are all 1 skips."""
    width = acc.shape[1]
    if interpreting():
        return acc * by_row[:, None]
    factors = [f"${width // 2 + half}" for half in (0, 1)]
    text = ["{ .reg .pred p;", f"setp.ne.b32 p, {factors[0]}, 0x3F800000;"]
    text += [f"setp.ne.or.b32 p, {factors[1]}, 0x3F800000, p; vote.sync.any.pred p, p, -1;"]
    text += ["@!p bra.uni done;"]
    text += [f"mul.f32 ${i}, ${i}, {factors[i // 2 % 2]};" for i in range(width // 2)]

    def emit(_: Any, acc: Any, by_row: Any) -> Any:
        inputs = [arith.bitcast(ir.IntegerType.get_signless(32), it) for it in values_of(by_row)]
        return _inline("\n".join([*text, "done: }"]), width, jnp.float32, inputs, values_of(acc))

    arg_types = plgpu.Layout.WGMMA, plgpu.Layout.WGMMA.reduce(1)
    run = plgpu.inline_mgpu(arg_types=arg_types, return_type=_acc_type(width, jnp.float32))
    return run(emit)(acc, by_row)


def set_all_bits(ones_smem: Ref) -> None:
    """Make `start`'s line of ones, [32] words. Each warp writes all, so none waits for another."""
    if not interpreting():
        ones_smem[ptx.rem(ptx.thread_index(), ptx.WARP)] = jnp.int32(-1)
        ptx.fence_proxies()


def wait(later: int = 0) -> None:
    """Wait for all wgmmas but the `later` that were started last."""
    if not interpreting():
        plgpu.wgmma_wait(later)


def finish(started: Tree) -> Tree:
    wait()
    return jax.tree.map(lax.optimization_barrier, started)  # Keeps each use after the wait.


def _text(width: int, a: Left, b: Operand, extent: Extent | None, lifts: bool) -> str:
    """PTX that gives the accumulator. Its inputs are b, the step, the choice, a and the ones."""
    b_address, step, choice, *a_registers = (f"${width // 2 + i}" for i in range(3 + 16))
    kind, count = ptx.TYPES[b.lines_smem.dtype.name], line_bytes(b.lines_smem) // QUARTER
    groups = groups_of(extent) if isinstance(a, Operand) else 1
    text = ["{ .reg .pred adds; .reg .b32 low; .reg .b64 a<4>, b<4>;"]
    text += [f"setp.ne.b32 adds, {step}, 0;", *_descriptors("b", b_address, b)]
    if isinstance(a, Operand):
        text += _descriptors("a", a_registers[0], a)
        sources = [f"a{i}" for i in range(count // groups)]
        transposes = f", {int(a.transposed)}, {int(b.transposed)}"
    else:
        sources = [_braced(a_registers[4 * i : 4 * i + 4]) for i in range(a.shape[1] // 16)]
        transposes = f", {int(b.transposed)}"
    if lifts:  # With no strides, every row of the operand is the same bytes.
        text += [f".reg .b64 ones; bfe.u32 low, {a_registers[1]}, 4, 14; mov.b64 ones, {{low, 0}};"]
    types = f"{'s32' if kind == 's8' else 'f32'}.{kind}.{kind}"
    flags = {"s8": "", "e4m3": ", 1, 1"}.get(kind, f", 1, 1{transposes}")
    depth = b.lines_smem.shape[-1] // count

    def on_columns(first: int, n: int) -> list[str]:
        assert n % (16 if kind == "s8" else WIDTH_STEP) == 0, "The hardware has no such width."
        head = f"wgmma.mma_async.sync.aligned.m64n{n}k{depth}.{types}"
        acc, name = _braced([f"${(first + i) // 2}" for i in range(0, n, 2)]), "c" if first else "b"
        terms = [f"{head.replace('s8', 'u8')} {acc}, ones, ones"] * lifts
        terms += [f"{head} {acc}, {it}, {name}{b.quarter + i}" for i, it in enumerate(sources)]
        return [f"{term}, {'1' if i else 'adds'}{flags};" for i, term in enumerate(terms)]

    def instructions(n: int) -> list[str]:
        runs = [(0, _SPLIT), (_SPLIT, n - _SPLIT)] if splits and n > _SPLIT else [(0, n)]
        issued = [instruction for run in runs for instruction in on_columns(*run)]
        issued = [_FENCE, *issued, _COMMIT]
        return issued if groups == 1 else _twice(f"again{n}", issued)

    if splits := width > _WIDEST and not b.transposed:
        further = _SPLIT * line_bytes(b.lines_smem) // 16
        text += [".reg .b64 c<4>;", *(f"add.u64 c{i}, b{i}, {further};" for i in range(count))]
    text += _switch(choice, extent.widths, instructions, groups) if extent else instructions(width)
    return "\n".join([*text, "}"])


def _twice(label: str, body: list[str]) -> list[str]:
    """Run `body` on the first two descriptors of each operand, and then on the other two."""
    text = ["{ .reg .pred again; setp.ne.b32 again, 0, 0;", f'{label}: .pragma "nounroll";', *body]
    text += [f"mov.b64 {name}{i}, {name}{i + 2};" for name in "ab" for i in (0, 1)]
    text += ["setp.eq.b32 adds, 0, 0; not.pred again, again;", f"@again bra.uni {label};"]
    return [*text, "}"]


def _switch(
    choice: str, widths: Sequence[int], body_of: Callable[[int], list[str]], groups: int
) -> list[str]:
    """The empty case commits its `groups` too, since waits count them."""
    cases = {0: [_FENCE, *[_COMMIT] * groups]} | {n: body_of(n) for n in widths}
    needs = range(0, widths[-1] + 1, WIDTH_STEP)
    labels = [f"n{min(n for n in cases if n >= need)}" for need in needs]
    text = [f"cases: .branchtargets {', '.join(labels)};"]
    text += [f"brx.idx.uni {choice}, cases;"]
    for n, body in cases.items():
        text += [f"n{n}:", *body, "bra.uni done;"]
    return [*text, "done:"]


def _descriptors(name: str, address: str, operand: Operand) -> list[str]:
    """A descriptor for each instruction. All its distances are in units of 16 bytes."""
    size, transposed = line_bytes(operand.lines_smem), operand.transposed
    next_slab, next_eight_lines = SLAB * LINE // 16, 8 * size // 16
    swizzle = _SWIZZLE_MODES[size] << 30
    advance = (SLAB * LINE if transposed else LINE) // _INSTRUCTIONS // 16
    text = [f"bfe.u32 low, {address}, 4, 14;"]
    text += [f"or.b32 low, low, {next_slab << 16};"] * transposed
    for i in range(size // QUARTER):
        text += [f"mov.b64 {name}{i}, {{low, {swizzle | next_eight_lines}}};"]
        text += [f"add.u32 low, low, {advance};"]
    return text


def _braced(registers: Sequence[str]) -> str:
    return f"{{{', '.join(registers)}}}"


def _inline(text: str, width: int, dtype: Any, inputs: list[Any], tied: list[Any]) -> Any:
    """The accumulator that `text` leaves in its outputs, which start as any `tied` values."""
    count, element = width // 2, mgpu_utils.dtype_to_ir_type(dtype)
    constraints = ["=r" if dtype == jnp.int32 else "=f"] * count + ["r"] * len(inputs)
    constraints += map(str, range(len(tied)))
    outputs = llvm.inline_asm(
        llvm.StructType.get_literal([element] * count),
        [*inputs, *tied],
        text,
        ",".join(constraints),
        has_side_effects=True,
        convergent=True,
    )
    values = [llvm.extractvalue(element, outputs, [i]) for i in range(count)]
    pair = ir.VectorType.get((2,), element)
    pairs = [vector.from_elements(pair, values[i : i + 2]) for i in range(0, count, 2)]
    return as_fragment(np.array(pairs, dtype=object), dtype)


def _acc_type(width: int, dtype: Any) -> Any:
    return plgpu.ShapeDtypeStruct((SLAB, width), dtype, plgpu.Layout.WGMMA)


def _by_dot(acc: Acc, a: Left, b: Operand, step: Scalar | int, extent: Extent | None) -> Acc:
    def read(operand: Operand, count: int) -> Array:
        values = operand.lines_smem[operand.stage, pl.ds(operand.first, count)].astype(acc.dtype)
        return values.reshape(-1, SLAB, SLAB).mT.reshape(-1, SLAB) if operand.transposed else values

    width = acc.shape[1]
    left = read(a, SLAB) if isinstance(a, Operand) else a.astype(acc.dtype)
    right = read(b, width)[:, b.quarter * QUARTER :][:, : left.shape[1]]
    total = jnp.where(step > 0, acc, 0) + left @ right.T
    plgpu.commit_smem()  # A real wgmma reads through the same proxy as TMA.
    if extent is None:
        return total
    columns = jnp.int32(0)
    for narrower, option in itertools.pairwise([0, *extent.widths]):
        columns = jnp.where(extent.columns > narrower, option, columns)
    return jnp.where(jnp.arange(width) < columns, total, acc)
