"""Quantised matrices that are still being trained, and their backward pass in fp8."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Float32

from moe_jax.quant.array import NVFP4Array, QuantizedArray, codes_of, from_codes
from moe_jax.quant.blocks import pad_to_blocks
from moe_jax.quant.codes import limit_of
from moe_jax.quant.schemes import BLOCK_SIDE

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
class _TrainedNVFP4Array(TrainedArray, NVFP4Array):
    pass


def with_master(codes: QuantizedArray, master: Float[Array, "... N K"]) -> TrainedArray:
    kind = _TrainedNVFP4Array if isinstance(codes, NVFP4Array) else TrainedArray
    return kind(**_fields(codes), master=master)


def without_master(array: Any) -> Any:
    """The codes of a `TrainedArray`, and anything else as it is."""
    if not isinstance(array, TrainedArray):
        return array
    return (NVFP4Array if isinstance(array, NVFP4Array) else QuantizedArray)(**_fields(array))


def with_frozen_codes(array: QuantizedArray) -> QuantizedArray:
    """No gradient reaches any of its leaves but a master."""
    codes = jax.lax.stop_gradient(without_master(array))
    return with_master(codes, array.master) if isinstance(array, TrainedArray) else codes


def transposed(array: QuantizedArray) -> tuple[QuantizedArray, Float32[Array, "E M"] | None]:
    """fp8 [E, *parts, N, K] as [E, K, M], and any factors for the columns of what it multiplies.

    M runs through the parts in turn. With blocks, each part is padded to whole ones, and the scales
    serve as they are. A channel's scale would lie along the sum, so it becomes a factor.
    """
    codes, count, inputs = codes_of(array), len(array), array.matrix_shape[1]
    codes, dtype = codes.view(jnp.uint8), codes.dtype
    if array.scheme == "fp8_block":
        codes, factors = pad_to_blocks(codes, (BLOCK_SIDE, 1)), None
        scales = jnp.moveaxis(array.scales, -2, 1).reshape(count, array.scales.shape[-2], -1)
    else:  # With codes scaled to at most 1, the product stays within float16's range.
        factors = array.scales.reshape(count, -1) * limit_of(dtype)
        scales = jnp.full_like(factors, 1 / limit_of(dtype), shape=(count, inputs, 1))
    codes = codes.reshape(count, -1, inputs).mT.view(dtype)
    block = (BLOCK_SIDE, BLOCK_SIDE) if factors is None else (1, codes.shape[-1])
    return from_codes(codes, scales, None, array.scheme, block), factors


def _fields(array: QuantizedArray) -> dict[str, Any]:
    names = (field.name for field in dataclasses.fields(array))
    return {name: getattr(array, name) for name in names if name != "master"}
