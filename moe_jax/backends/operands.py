"""The two operands of a grouped GEMM, as both GPU backends' kernels take them."""

import dataclasses
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Float32, Int, Shaped

from moe_jax.experts import Matrices, scheme_of
from moe_jax.quant.activations import quantize_rows
from moe_jax.quant.array import QuantizedArray
from moe_jax.quant.blocks import pad_to_blocks
from moe_jax.quant.rows import QuantizedRows


class Rows(NamedTuple):
    """The activations.

    Attributes:
        source: the sorted rows or, given `row_slots`, the M rows that they are gathered from:
            one for each token, or one for each slot.
        slot_weights: the routing weight of each slot, if the epilogue needs them.
    """

    source: Float[Array, "M K"] | QuantizedRows
    row_slots: Int[Array, " n"] | None = None
    slot_weights: Float32[Array, " n"] | None = None

    @property
    def values(self) -> Shaped[Array, "M K"]:
        return self.source.values if isinstance(self.source, QuantizedRows) else self.source

    @property
    def scales(self) -> Float32[Array, "M G"] | None:
        return self.source.scales if isinstance(self.source, QuantizedRows) else None

    @property
    def size(self) -> int:
        return len(self.values if self.row_slots is None else self.row_slots)

    @property
    def repeat(self) -> int:
        """How many slots have the same row of the source."""
        return self.size // len(self.values)


@dataclasses.dataclass(frozen=True)
class Weights:
    """Each expert's matrices, and how they lie.

    Attributes:
        layout: "out_in" for [E, parts, N, K], which is K-major. "in_out" for [E, K, N], which is
            N-major, and never quantised.
    """

    matrices: Matrices
    layout: Literal["out_in", "in_out"]

    @property
    def shape(self) -> tuple[int, ...]:
        """(E, parts, N, K), whatever the layout."""
        if self.layout == "out_in":
            return self.matrices.shape
        count, inputs, outputs = self.matrices.shape
        return count, 1, outputs, inputs

    @property
    def experts(self) -> int:
        return self.shape[0]

    @property
    def scheme(self) -> str | None:
        return scheme_of(self.matrices)

    @property
    def data(self) -> Array:
        return data_of(self.matrices)

    @property
    def quantized(self) -> QuantizedArray:
        assert isinstance(self.matrices, QuantizedArray)
        return self.matrices

    @property
    def needs_8_bit_rows(self) -> bool:
        return isinstance(self.matrices, QuantizedArray) and self.matrices.rounds_activations


def data_of(matrices: Matrices) -> Array:
    """The floats, or the codes without their scales."""
    return matrices.data if isinstance(matrices, QuantizedArray) else matrices


def as_weights(matrices: Matrices, *, transpose: bool) -> Weights:
    """From the protocol's [E, K, N], or with `transpose` [E, N, K] or [E, parts, N, K]."""
    if transpose and matrices.ndim == 3:
        matrices = jax.tree.map(lambda leaf: leaf[:, None], matrices)
    return Weights(matrices, "out_in" if transpose else "in_out")


def quantize_with_xla(
    source: Float[Array, "M K"], weights: Weights, is_used: Bool[Array, " M"]
) -> QuantizedRows:
    """The rows for 8-bit weights: padded with zeros as those are, and each with its own scales."""
    # Unused rows must not sway a scale that all rows share.
    values, scales = quantize_rows(jnp.where(is_used[:, None], source, 0), weights.quantized)
    padded = pad_to_blocks(values, (1, weights.data.shape[-1]))
    return QuantizedRows(padded, jnp.broadcast_to(scales, (len(source), scales.shape[1])))
