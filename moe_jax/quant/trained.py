"""Quantised matrices that are still being trained, and their backward pass in fp8."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Float32

from moe_jax.quant.array import NVFP4Array, QuantizedArray, codes_of, from_codes, values_of
from moe_jax.quant.blocks import pad_to_blocks
from moe_jax.quant.codes import finite_part, to_scaled_operand
from moe_jax.quant.loop import map_stack
from moe_jax.quant.schemes import BLOCK, BLOCK_SIDE

FP8_BACKWARD = ("fp8_block", "fp8_channel")  # The schemes that are trained with an fp8 dgrad.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainedArray(QuantizedArray):
    """A call computes with the codes, and their gradient goes to the floats behind them.

    As a leaf, `master` is split, moved and gathered as the codes are. Its value is never read.
    """

    master: Float[Array, "... N K"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class TwoWayArray(QuantizedArray):
    """fp8 codes with their `transposed` copy made ahead. They cannot be cut along N or K."""

    transposed: QuantizedArray


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class _TrainedNVFP4Array(TrainedArray, NVFP4Array):
    pass


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class _TrainedTwoWayArray(TrainedArray, TwoWayArray):
    pass


_TRAINED: dict[type, type] = {
    QuantizedArray: TrainedArray,
    NVFP4Array: _TrainedNVFP4Array,
    TwoWayArray: _TrainedTwoWayArray,
}
_FROZEN = {trained: frozen for frozen, trained in _TRAINED.items()}


def with_master(codes: QuantizedArray, master: Float[Array, "... N K"]) -> TrainedArray:
    return _TRAINED[type(without_master(codes))](**_fields(codes), master=master)


def without_master(array: Any) -> Any:
    """The codes of a `TrainedArray`, and anything else as it is."""
    return _FROZEN[type(array)](**_fields(array)) if isinstance(array, TrainedArray) else array


def with_frozen_codes(array: QuantizedArray) -> QuantizedArray:
    """No gradient reaches any of its leaves but a master."""
    codes = jax.lax.stop_gradient(without_master(array))
    return with_master(codes, array.master) if isinstance(array, TrainedArray) else codes


def with_transposed(codes: QuantizedArray, made: QuantizedArray | None = None) -> TwoWayArray:
    return TwoWayArray(**_fields(codes), transposed=transposed(codes) if made is None else made)


def transposed(array: QuantizedArray) -> QuantizedArray:
    """fp8 [E, *parts, N, K] as fp8_block [E, K, M]: an 8-bit wgmma sums only along rows.

    M runs through the parts in turn, each padded to whole blocks.
    """
    if isinstance(array, TwoWayArray):
        return array.transposed
    array, count, inputs = in_blocks(array), len(array), array.matrix_shape[1]
    codes = pad_to_blocks(codes_of(array).view(jnp.uint8), (BLOCK_SIDE, 1))
    codes = codes.reshape(count, -1, inputs).mT.view(array.data.dtype)
    scales = jnp.moveaxis(array.scales, -2, 1).reshape(count, array.scales.shape[-2], -1)
    return from_codes(codes, scales, None, "fp8_block", BLOCK)


def in_blocks(array: QuantizedArray) -> QuantizedArray:
    """The fp8 matrices that dgrad reads. A channel's scale would lie along its sum."""
    if array.scheme == "fp8_block":
        return array

    def rounded_again(matrices: QuantizedArray) -> QuantizedArray:
        if matrices.ndim > 2:
            return map_stack(rounded_again, matrices)
        values = values_of(matrices, jnp.float32)
        codes, scales = to_scaled_operand(values, BLOCK, matrices.data.dtype)
        return from_codes(codes, scales, None, "fp8_block", BLOCK)

    return rounded_again(without_master(array))


def normalized(rows: Float[Array, "M K"]) -> tuple[Float[Array, "M K"], Float32[Array, " M"]]:
    """Each row over its size, and the sizes. A scale has a floor, under which gradients may lie.

    A size is a power of two, which changes no rounding.
    """
    wide = rows.astype(jnp.float32)
    sizes = jnp.ldexp(jnp.float32(0.5), jnp.frexp(jnp.abs(finite_part(wide)).max(1))[1])
    return (wide / sizes[:, None]).astype(rows.dtype), sizes


def _fields(array: QuantizedArray) -> dict[str, Any]:
    names = (field.name for field in dataclasses.fields(array))
    return {name: getattr(array, name) for name in names if name != "master"}
