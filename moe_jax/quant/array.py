"""A stack of quantised matrices, in the one layout that every backend reads."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32, Int32, Shaped, UInt8

from moe_jax.exporting import register_record
from moe_jax.quant.blocks import cut, pad_to_blocks, repeat_blocks
from moe_jax.quant.codes import SMALLEST_AMAX, from_e2m1, from_e8m0
from moe_jax.quant.gradients import straight_through
from moe_jax.quant.loop import map_stack
from moe_jax.quant.packing import pack, unpack
from moe_jax.quant.plain import plain_arguments
from moe_jax.quant.schemes import SCHEMES, is_per_tensor
from moe_jax.quant.sharding import Sides, Splits, keeping_splits, splits_of

ROW_ALIGNMENT = 16  # The GPU's copy engine needs each row to start on a multiple of 16 bytes.


def _static() -> Any:
    return dataclasses.field(metadata={"static": True})


@register_record
@dataclasses.dataclass(frozen=True)
class QuantizedArray:
    """Matrices [..., N, K] held as codes and scales: real = (code - zero point) · scale.

    Make one with `quantize`, or with `quantized_array` from data that is quantised already.
    Every leaf begins with the same leading axes, so `jax.tree.map(lambda a: a[e], q)` picks
    one expert's matrices.

    The fields are laid out for the kernels, and are not what `quantized_array` takes: the scales
    are transposed, and the codes padded or packed. `unpacked` gives that function's arguments.

    Attributes:
        data: for w8a8, fp8 or int8 [..., N, K], with K padded by zeros to a multiple of 16.
            For the other schemes, unsigned codes as `packing.pack` orders them.
        scales: [..., ⌈K/k⌉, ⌈N/n⌉], so that the scales of one group of columns are contiguous.
            Float32 for w8a8, a 16- or 32-bit float for packed integers, uint8 exponents for
            MXFP4, and e4m3 for NVFP4.
        zero_points: uint8, shaped as `scales`. None means 2^(bits - 1) for packed integers.
        input_scale: the static scale of fp8 activations, float32 [...] with all entries equal.
            None means that activations are scaled by their own largest magnitude.
        scheme: a name such as "fp8_block".
        matrix_shape: (N, K), the outputs and inputs of each matrix.
        block: (n, k), the rows and columns that share one scale.
    """

    data: Array
    scales: Array
    zero_points: Array | None
    input_scale: Array | None
    scheme: str = _static()
    matrix_shape: tuple[int, int] = _static()
    block: tuple[int, int] = _static()

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the matrices that the codes stand for."""
        return (*self.scales.shape[:-2], *self.matrix_shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def bits(self) -> int:
        return SCHEMES[self.scheme].bits

    @property
    def is_packed(self) -> bool:
        """Whether the codes lie as `packing.pack` orders them, and not row by row."""
        return SCHEMES[self.scheme].is_packed

    @property
    def rounds_activations(self) -> bool:
        """Whether the other operand of a product is rounded to 8 bits (w8a8 and w4a8)."""
        return SCHEMES[self.scheme].operand is not None

    @property
    def sharding(self) -> Any:
        """The same tree, with each leaf's sharding in its place, as `jax.device_put` takes it.

        On a mesh, `nnx.eval_shape` would put a single array in place of a value that had none.
        """
        return jax.tree.map(lambda leaf: getattr(leaf, "sharding", None), self)

    def to_dense(self, dtype: DTypeLike = jnp.float32) -> Float[Array, "... N K"]:
        """Dequantise in float32, then round to `dtype`."""
        return with_gradient(_to_dense(self, jnp.dtype(dtype)), self)

    def unpacked(self) -> dict[str, Any]:
        """The keyword arguments from which `quantized_array` makes this array again."""
        leaves = {name: getattr(self, name) for name in leaf_axes(self)}
        width, splits = self.block[1], splits_of_codes(self)
        return plain_arguments(leaves, self.scheme, self.matrix_shape, width, splits)

    def _per_weight(self, grid: Shaped[Array, "... across down"]) -> Float32[Array, "... N K"]:
        return repeat_blocks(grid.mT.astype(jnp.float32), self.block, self.matrix_shape)


# A further field of `QuantizedArray`, even one that is None, would be a new key in every saved
# state. So the formats that need one more array are subclasses.


@register_record
@dataclasses.dataclass(frozen=True, kw_only=True)
class NVFP4Array(QuantizedArray):
    """The scales of the groups are e4m3, and `matrix_scale` multiplies them."""

    matrix_scale: Float32[Array, "..."]

    def _per_weight(self, grid: Shaped[Array, "... across down"]) -> Float32[Array, "... N K"]:
        return super()._per_weight(grid.astype(jnp.float32) * self.matrix_scale[..., None, None])


@register_record
@dataclasses.dataclass(frozen=True, kw_only=True)
class ActivationOrderedArray(QuantizedArray):
    """A group's columns are not neighbours: column j belongs to group `group_ids[..., j]`."""

    group_ids: Int32[Array, "... K"]

    def _per_weight(self, grid: Shaped[Array, "... across down"]) -> Float32[Array, "... N K"]:
        return jnp.take_along_axis(grid.astype(jnp.float32), self.group_ids[..., None], -2).mT


def leaf_axes(array: QuantizedArray) -> dict[str, Sides]:
    """For each leaf, in their order, its axes along N and along K; None where it has none."""
    axes: dict[str, Sides] = {
        "data": (-2, -3) if array.is_packed else (-2, -1),
        "scales": (-1, -2),
        "zero_points": (-1, -2),
        "input_scale": (None, None),
        "matrix_scale": (None, None),
        "group_ids": (None, -1),
        "master": (-2, -1),
    }
    if isinstance(array, ActivationOrderedArray):  # Any column may need any group.
        axes |= {"scales": (-1, None), "zero_points": (-1, None)}
    return {name: sides for name, sides in axes.items() if getattr(array, name, None) is not None}


def sides_of(array: QuantizedArray) -> list[Sides]:
    return list(leaf_axes(array).values())


def splits_of_codes(array: QuantizedArray) -> Splits:
    return splits_of(array.data, array.ndim - 2, leaf_axes(array)["data"])


def with_source(array: QuantizedArray, source: Float[Array, "... N K"]) -> QuantizedArray:
    """Note the floats that `array` was rounded from, if they may be differentiated.

    No leaf could carry their gradient. The note is not one, so it ends at the next jit or tree map.
    """
    if isinstance(source, jax.core.Tracer):
        object.__setattr__(array, "_source", source)
    return array


def with_gradient(dense: Float[Array, "... N K"], array: QuantizedArray) -> Array:
    """`array`'s values, whose gradient passes straight through to its source if that is known."""
    if (source := getattr(array, "_source", None)) is None:
        return dense
    return straight_through(source.astype(dense.dtype), jax.lax.stop_gradient(dense))


def values_of(array: QuantizedArray, dtype: DTypeLike) -> Float[Array, "... N K"]:
    """As `to_dense`, where no explicit mesh axis splits the array."""
    codes, kind = codes_of(array), SCHEMES[array.scheme].codes
    values = from_e2m1(codes) if kind in ("mxfp4", "nvfp4") else codes.astype(jnp.float32)
    if array.zero_points is not None:
        values -= array._per_weight(array.zero_points)
    elif kind == "integer":
        values -= 2 ** (array.bits - 1)
    scales = from_e8m0(array.scales) if kind == "mxfp4" else array.scales
    return (values * array._per_weight(scales)).astype(dtype)


@functools.partial(jax.jit, static_argnames="dtype", inline=True)
def _to_dense(array: QuantizedArray, dtype: jnp.dtype) -> Array:
    return keeping_splits(functools.partial(values_of, dtype=dtype), array, splits_of_codes(array))


def from_codes(
    codes: Shaped[Array, "... N K"],
    scales: Shaped[Array, "... down across"],
    zero_points: UInt8[Array, "... down across"] | None,
    scheme: str,
    block: tuple[int, int],
    matrix_scale: Float32[Array, "..."] | None = None,
    group_ids: Int32[Array, "... K"] | None = None,
) -> QuantizedArray:
    """Lay out codes that come one to an element, and the scales of their grid of blocks."""
    rows, columns = codes.shape[-2:]
    if scheme == "int8_block":  # The kernels' rounding errors grow with the largest scale.
        is_empty = ~cut(codes != 0, block).any((-3, -1))
        scales = jnp.where(is_empty, scales.clip(-SMALLEST_AMAX, SMALLEST_AMAX), scales)
    leaves = _lay_out(codes, scheme), scales.mT, None if zero_points is None else zero_points.mT
    fields = *leaves, None, scheme, (rows, columns), block
    if matrix_scale is not None:
        return NVFP4Array(*fields, matrix_scale=matrix_scale)
    if group_ids is not None:
        return ActivationOrderedArray(*fields, group_ids=group_ids)
    return QuantizedArray(*fields)


def codes_of(array: QuantizedArray) -> Shaped[Array, "... N K"]:
    """The codes one to an element: fp8 or int8 for w8a8, and otherwise uint8."""
    if not array.is_packed:
        return array.data[..., : array.matrix_shape[1]]
    return unpack(array.data, array.bits, array.matrix_shape)


def with_parts(array: QuantizedArray, parts: int) -> QuantizedArray:
    """[E, parts·I, H] as [E, parts, I, H]. Only splitting gate from up moves any data."""
    if array.ndim == 4:
        return array
    if parts == 1:
        return jax.tree.map(lambda leaf: leaf[:, None], array)
    split = functools.partial(_split_rows, parts=parts)
    return keeping_splits(split, array, splits_of_codes(array), sides_of)


def _split_rows(array: QuantizedArray, parts: int) -> QuantizedArray:
    (count, rows, columns), (height, width) = array.shape, array.block
    inner, one_scale = rows // parts, is_per_tensor(array.scheme)
    if inner % height and not one_scale:
        raise ValueError(
            f"w13 has shape {array.shape} and a scale for every {height} rows, so one block spans "
            f"gate and up, which have {inner} rows each. Quantise it as [E, 2, I, H]."
        )

    def split_data(expert: QuantizedArray) -> Array:
        return _lay_out(codes_of(expert).reshape(parts, inner, columns), array.scheme)

    def split(name: str, sides: Sides) -> Array:
        leaf = getattr(array, name)
        if name == "data":
            if array.is_packed:
                return map_stack(split_data, array)
            return leaf.reshape(count, parts, inner, -1)
        if sides[0] is None or one_scale:
            return leaf[:, None].repeat(parts, axis=1)
        return jnp.stack(jnp.split(leaf, parts, axis=-1), axis=1)

    leaves: dict[str, Any] = {name: split(name, sides) for name, sides in leaf_axes(array).items()}
    block = (inner if one_scale else height, width)
    return dataclasses.replace(array, **leaves, matrix_shape=(inner, columns), block=block)


def with_input_scale(array: QuantizedArray, scales: jax.typing.ArrayLike) -> QuantizedArray:
    """Rows are rounded before they are routed, so all experts take the largest of their scales."""
    given = jnp.asarray(scales, jnp.float32)
    largest = jnp.where(jnp.isnan(given).any(), jnp.nan, given.max())  # `max` may drop a NaN.
    if not isinstance(largest, jax.core.Tracer) and not 0 < largest < jnp.inf:
        raise ValueError(f"A static activation scale must be positive and finite, not {largest}.")
    return dataclasses.replace(array, input_scale=jnp.zeros_like(array.scales[..., 0, 0]) + largest)


def _lay_out(codes: Shaped[Array, "... N K"], scheme: str) -> Array:
    rule = SCHEMES[scheme]
    return pack(codes, rule.bits) if rule.is_packed else pad_to_blocks(codes, (1, ROW_ALIGNMENT))
