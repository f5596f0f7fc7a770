"""The two operands of a grouped GEMM, as both GPU backends' kernels take them."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Float32, Int, Shaped

from moe_jax.experts import Layout, Matrices, members_of, scheme_of
from moe_jax.quant.activations import quantize_rows
from moe_jax.quant.array import QuantizedArray
from moe_jax.quant.blocks import pad_to_blocks
from moe_jax.quant.packing import TILE
from moe_jax.quant.rows import QuantizedRows
from moe_jax.quant.schemes import SCHEMES


@jax.tree_util.register_static
class Count(int):
    """A number that stays one when its record is traced."""


class Rows(NamedTuple):
    """The activations.

    Attributes:
        source: the sorted rows or, given `row_slots`, the M rows that they are gathered from:
            one for each token, or one for each slot.
        slot_weights: the routing weight of each slot, if the epilogue needs them.
        all_slots: T·k, if that may be more than there are rows.
    """

    source: Float[Array, "M K"] | QuantizedRows
    row_slots: Int[Array, " n"] | None = None
    slot_weights: Float32[Array, " n"] | None = None
    all_slots: Count | None = None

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
    def slots(self) -> int:
        return int(self.all_slots or self.size)

    @property
    def repeat(self) -> int:
        """How many slots have the same row of the source."""
        return self.slots // len(self.values)


@dataclasses.dataclass(frozen=True)
class Weights:
    """Each expert's matrices, and how they lie.

    Attributes:
        arrays: one, or a pair of floats with one part each.
        layout: "out_in" for [E, parts, N, K], which is K-major. "in_out" for [E, K, parts, N],
            which is N-major. Quantised matrices lie as they always do, [E, parts, outputs, inputs],
            and "in_out" reads them backwards: K is parts·outputs, and N is their inputs.
        splits_k: whether a pair is the two halves of K. Otherwise it is the two parts.
    """

    arrays: tuple[Matrices, ...]
    layout: Layout
    splits_k: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        """(E, parts, N, K) of the whole, whatever the layout."""
        count, *sides = self.arrays[0].shape
        if self.is_read_backwards:
            return count, 1, sides[2], sides[0] * sides[1]
        parts, outputs, inputs = sides if self.layout == "out_in" else (*sides[1:], sides[0])
        if self.splits_k:
            return count, parts, outputs, inputs * len(self.arrays)
        return count, parts * len(self.arrays), outputs, inputs

    @property
    def k_spans(self) -> int:
        """How many arrays, or parts of a quantised one, K runs through."""
        if self.is_read_backwards:
            return self.quantized.shape[1]
        return len(self.arrays) if self.splits_k else 1

    @property
    def is_read_backwards(self) -> bool:
        return self.layout == "in_out" and self.scheme is not None

    @property
    def experts(self) -> int:
        return self.shape[0]

    @property
    def scheme(self) -> str | None:
        return scheme_of(self.arrays)

    @property
    def data(self) -> Array:
        return data_of(self.arrays)

    @property
    def quantized(self) -> QuantizedArray:
        (matrices,) = self.arrays
        assert isinstance(matrices, QuantizedArray)
        return matrices

    @property
    def needs_8_bit_rows(self) -> bool:
        is_forward = self.scheme is not None and self.layout == "out_in"
        return is_forward and self.quantized.rounds_activations

    @property
    def row_dtype(self) -> jnp.dtype:
        """Of the 8-bit rows that they need."""
        return jnp.dtype(SCHEMES[self.quantized.scheme].operand)

    @property
    def row_width(self) -> int:
        """Of those rows, which are padded with zeros as the codes are."""
        return self.data.shape[-3] * TILE[1] if self.quantized.is_packed else self.data.shape[-1]


@dataclasses.dataclass(frozen=True)
class AdapterWeights(Weights):
    """LoRA's factors [A, E, r, K], read as one part whose outputs are all the adapters' ranks."""

    @property
    def shape(self) -> tuple[int, ...]:
        adapters, count, rank, inputs = self.arrays[0].shape
        return count, 1, adapters * rank, inputs


def data_of(matrices: Any) -> Array:
    """The floats, or the codes without their scales. Of a pair, the first's."""
    first = members_of(matrices)[0]
    return first.data if isinstance(first, QuantizedArray) else first


def as_weights(matrices: Any, *, transpose: bool, splits_k: bool = False) -> Weights:
    """From the protocol's [E, K, N], or with `transpose` [E, N, K], or a pair of those.

    They may have an axis of parts before N already. Quantised ones have it before their outputs.
    """

    def with_parts(member: Matrices) -> Matrices:
        axis = 1 if transpose or scheme_of(member) else 2
        return (
            member if member.ndim == 4 else jax.tree.map(lambda a: jnp.expand_dims(a, axis), member)
        )

    arrays = tuple(map(with_parts, members_of(matrices)))
    return Weights(arrays, "out_in" if transpose else "in_out", splits_k)


def wgrad_type(
    experts: int, rows: Array, source: Array, transpose: bool, dtype: jnp.dtype | None = None
) -> jax.ShapeDtypeStruct:
    """Of each expert's `rows` transposed times its `source`. By default in the rows' dtype."""
    sides = rows.shape[1], source.shape[1]
    return jax.ShapeDtypeStruct(
        (experts, *(sides[::-1] if transpose else sides)), dtype or rows.dtype
    )


def quantize_with_xla(
    source: Float[Array, "M K"], weights: Weights, is_used: Bool[Array, " M"]
) -> QuantizedRows:
    """The rows for 8-bit weights: padded with zeros as those are, and each with its own scales."""
    # Unused rows must not sway a scale that all rows share.
    values, scales = quantize_rows(jnp.where(is_used[:, None], source, 0), weights.quantized)
    padded = pad_to_blocks(values, (1, weights.row_width))
    return QuantizedRows(padded, jnp.broadcast_to(scales, (len(source), scales.shape[1])))
