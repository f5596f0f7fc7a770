"""Cutting experts along I, so that the devices' answers sum to the whole experts'.

Real widths seldom give each device whole blocks of scales, or even whole tiles of packed codes:

    exact     every cut falls between blocks. A device's arrays are its experts.
    groups    a cut falls within a group of packed codes. Every device holds all the scales, and
              repeats its own for smaller groups.
    blocks    a cut falls within a block of w8a8. Likewise, but the kernels know one size of block,
              so a device pads its codes with zeros out to the blocks' edges.
    tiles     a cut falls within a tile, so the codes cannot lie split along I. They lie split along
              another axis, and each call pads I to whole blocks and exchanges them.
"""

import dataclasses
import math
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array

from moe_jax.experts import Experts, Matrices, map_matrices, members_of, sizes_of
from moe_jax.lora import LoRA
from moe_jax.quant.array import QuantizedArray, leaf_axes
from moe_jax.quant.packing import TILE

_OUTPUTS, _INPUTS = 0, 1  # The sides of an [N, K] matrix. I is w13's first and w2's second.
_W8A8_STEP = (1, 16)  # The rows and columns at which 8-bit operands can be cut.


@dataclasses.dataclass(frozen=True)
class Form:
    """What the axes of one of the experts' arrays mean.

    Attributes:
        inner: the axis along I, or None if all of I shares the array.
        others: the axes that may be split without regard to their meaning, the one along H first.
        span: how much of I one entry stands for.
        is_large: whether it holds the matrices themselves, and not their scales or biases.
    """

    inner: int | None
    others: tuple[int, ...]
    span: int = 1
    is_large: bool = False


def forms_of(experts: Experts) -> Any:
    """The same tree, with each array's `Form` in its place."""

    def of_floats(array: Array, side: int) -> Form:
        axes = (-2, -1) if experts.layout == "out_in" else (-1, 1 - array.ndim)  # N's and K's.
        return Form(axes[side], (axes[1 - side],), is_large=True)

    def of_matrices(matrices: Matrices, side: int) -> Any:
        if not isinstance(matrices, QuantizedArray):
            return jax.tree.map(lambda array: of_floats(array, side), matrices)
        forms: dict[str, Any] = {}
        for name, sides in leaf_axes(matrices).items():
            inner, hidden = sides[side], sides[1 - side]
            others = () if hidden is None else (hidden,)
            if name == "data" and matrices.is_packed:
                forms[name] = Form(inner, (*others, -1), TILE[side], is_large=True)
            elif name in ("scales", "zero_points"):
                is_shared = matrices.block[side] >= matrices.matrix_shape[side]
                forms[name] = Form(None if is_shared else inner, others, matrices.block[side])
            else:
                forms[name] = Form(inner, others, is_large=name == "data")
        return dataclasses.replace(matrices, **forms)

    b13 = jax.tree.map(lambda _: Form(-1, ()), experts.b13)
    b2: Any = None if experts.b2 is None else Form(None, (-1,))
    w13 = map_matrices(lambda matrices: of_matrices(matrices, _OUTPUTS), experts).w13
    return dataclasses.replace(
        experts, w13=w13, w2=of_matrices(experts.w2, _INPUTS), b13=b13, b2=b2
    )


def lora_forms(lora: LoRA | None) -> Any:
    """As `forms_of`. The two factors that do not run along I are shared by all of it."""
    forms: Any = {
        "up_a": Form(None, (-1,)),
        "up_b": Form(-2, ()),
        "down_a": Form(-1, ()),
        "down_b": Form(None, (-2,)),
    }
    return lora and dataclasses.replace(lora, **forms)


@dataclasses.dataclass(frozen=True)
class Cut:
    """How experts of width I are shared among `ways` devices. The module's head has the kinds.

    Attributes:
        share: I / ways, rounded up to whole blocks for "tiles".
    """

    kind: Literal["exact", "groups", "blocks", "tiles"]
    ways: int
    share: int

    def axis_of(self, shape: tuple[int, ...], form: Form) -> int | None:
        """The axis along which an array lies split, or None if every device holds all of it."""
        if form.inner is None:
            return None
        if self.kind == "tiles":
            return next((axis for axis in form.others if shape[axis] % self.ways == 0), None)
        return form.inner if self.ways == 1 or self.share % form.span == 0 else None


def cut_of(experts: Experts, ways: int) -> Cut:
    inner = sizes_of(experts)[2]
    share, pair = inner // ways, (members_of(experts.w13)[0], experts.w2)
    if ways == 1:
        return Cut("exact", ways, share)
    quantized = [(m, side) for side, m in enumerate(pair) if isinstance(m, QuantizedArray)]
    if inner % ways and not quantized:
        raise ValueError(
            f"The intermediate size {inner} does not divide among the {ways} devices of the "
            "tensor axis. Pass tensor_axis=None to keep it whole."
        )
    if pair[0].shape[-2 if experts.layout == "out_in" else -1] != inner:
        form = "[E, 2, I, H]" if experts.layout == "out_in" else "[E, H, 2, I]"
        raise ValueError(
            f"w13 has shape {pair[0].shape}, but only {form} or a pair can be split along I."
        )
    step = math.lcm(*((TILE if m.is_packed else _W8A8_STEP)[side] for m, side in quantized))
    spans = [form.span for form in jax.tree.leaves(forms_of(experts)) if form.inner is not None]
    unit = math.lcm(step, *spans)
    if inner % (ways * unit) == 0:
        return Cut("exact", ways, share)
    if inner % (ways * step) == 0:
        in_blocks = [not m.is_packed and 1 < m.block[side] < inner for m, side in quantized]
        if not any(in_blocks):
            return Cut("groups", ways, share)
        if in_blocks == [True, True]:
            return Cut("blocks", ways, share)
    return Cut("tiles", ways, math.ceil(inner / (ways * unit)) * unit)


def tensor_shard(
    shards: tuple[Experts, LoRA | None], wholes: tuple[Experts, LoRA | None], axis: tuple[str, ...]
) -> tuple[Experts, LoRA | None]:
    """One device's arrays as experts of its own. `wholes` gives the shapes before the split."""
    whole, whole_lora = wholes
    cut, forms = cut_of(whole, jax.lax.axis_size(axis)), forms_of(whole)
    start, width = jax.lax.axis_index(axis) * cut.share, cut.share
    block = whole.w2.block[_INPUTS] if isinstance(whole.w2, QuantizedArray) else 1
    if cut.kind == "blocks":
        width += max(rank * cut.share % block for rank in range(cut.ways))
        width += -width % block

    def own(shard: Array, array: Array, form: Form) -> Array:
        if form.inner is None:
            return shard
        along, split = form.inner % shard.ndim, cut.axis_of(array.shape, form)
        if cut.kind == "tiles":
            return _exchanged(shard, along, split, width // form.span, axis)
        if split is None:
            span = form.span if cut.kind == "blocks" else math.gcd(form.span, width)
            columns = start + jnp.arange(0, width, span, dtype=jnp.int32)
            return jnp.take(shard, columns // form.span, along, mode="clip")
        if cut.kind == "blocks":
            zeros = jnp.zeros_like(shard, shape=_resized(shard.shape, along, width))
            return jax.lax.dynamic_update_slice_in_dim(zeros, shard, start % block, along)
        return shard

    def narrowed(matrices: Matrices, forms: Any, side: int) -> Matrices:
        if not isinstance(matrices, QuantizedArray):
            return matrices
        span, inner = matrices.block[side], matrices.matrix_shape[side]
        if span == inner:
            span = width
        elif cut.kind == "groups" and forms.scales.inner is not None:
            span = math.gcd(span, width)
        shape, spans = (
            _resized(matrices.matrix_shape, side, width),
            _resized(matrices.block, side, span),
        )
        return dataclasses.replace(matrices, matrix_shape=shape, block=spans)

    mine, lora = jax.tree.map(own, shards, wholes, (forms, lora_forms(whole_lora)))
    # b2 must be added once.
    b2 = None if mine.b2 is None else jnp.where(jax.lax.axis_index(axis) == 0, mine.b2, 0)
    w13, w2 = narrowed(mine.w13, forms.w13, _OUTPUTS), narrowed(mine.w2, forms.w2, _INPUTS)
    return dataclasses.replace(mine, w13=w13, w2=w2, b2=b2), lora


def _exchanged(
    shard: Array, inner: int, split: int | None, size: int, axis: tuple[str, ...]
) -> Array:
    """This device's `size` entries along I, of an array that lies split along another axis or none.

    The padding adds nothing: w13's has codes or scales of zero, so its activations are zero.
    """
    edges = [(0, 0)] * shard.ndim
    edges[inner] = 0, size * jax.lax.axis_size(axis) - shard.shape[inner]
    padded = jnp.pad(shard, edges)
    if split is None:
        return jax.lax.dynamic_slice_in_dim(padded, size * jax.lax.axis_index(axis), size, inner)
    return jax.lax.all_to_all(padded, axis, inner, split % shard.ndim, tiled=True)


def _resized(shape: tuple[int, ...], axis: int, size: int) -> Any:
    return (*shape[:axis], size, *shape[axis + 1 :])
