"""The backend's protocols on our kernels. Each step prepares its operands and launches.

Steps.sort             permute/sort.py
Steps.up               sm90/kernels/forward.py: gemm_act
Steps.project          sm90/kernels/forward.py: gemm
Steps.combine          permute/combine.py
Steps.hidden_gradient  sm90/kernels/dgrad.py, and in fp8 dgrad_blockwise.py
Steps.outer, wgrad     sm90/kernels/wgrad.py, and in fp8 wgrad_blockwise.py
Steps.two_way          permute/transpose_blocks.py
Steps.shrink           sm90/kernels/forward.py: gemm. The rest of LoRA is sm90/low_rank.py
"""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from moe_jax.activation import Activation
from moe_jax.backends.abilities import Fp8Gradient, LowRank
from moe_jax.backends.base import HiddenGradient, Load, Options, Order, Problem
from moe_jax.backends.mosaic import fallbacks, fp8_training
from moe_jax.backends.mosaic.permute import scatter
from moe_jax.backends.mosaic.permute.sort import leave_unsorted
from moe_jax.backends.mosaic.router.kernel import route
from moe_jax.backends.mosaic.schedule.config import HEIGHTS, TALLEST_TILE, TALLEST_UNPACKED, WIDEST
from moe_jax.backends.mosaic.schedule.prefetch import worth_prefetching
from moe_jax.backends.mosaic.schedule.work_tiles import Schedule, SlotSchedule, make_schedule
from moe_jax.backends.mosaic.sm90.gemm import gathers_by_tma
from moe_jax.backends.mosaic.sm90.kernels import dgrad_blockwise, forward, forward_blockwise
from moe_jax.backends.mosaic.sm90.kernels.dgrad import dgrad_act
from moe_jax.backends.mosaic.sm90.kernels.wgrad import wgrad
from moe_jax.backends.mosaic.sm90.low_rank import can_shrink
from moe_jax.backends.mosaic.sm90.mainloop import Mainloop, operand_dtype
from moe_jax.backends.mosaic.sm90.mainloops.blockwise import BlockwiseMainloop
from moe_jax.backends.mosaic.sm90.mainloops.formats import (
    height_for,
    heights_of,
    make_mainloop,
    widths_of,
)
from moe_jax.backends.operands import AdapterWeights, Count, Rows, Weights, as_weights, wgrad_type
from moe_jax.experts import Experts, Matrices, scheme_of
from moe_jax.plan import is_grouped, take_rows
from moe_jax.quant.array import QuantizedArray
from moe_jax.quant.rows import QuantizedRows
from moe_jax.tiling import Tiling


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Quantized:
    """Rows in the 8 bits that the next GEMM takes, and the dtype that they stand for."""

    rows: QuantizedRows
    unrounded: Array | None  # For LoRA.
    dtype: jnp.dtype = dataclasses.field(metadata={"static": True})


class _Hidden(NamedTuple):
    """What the backward pass gets where the activations were quantised."""

    h: Float[Array, "parts n I"]
    scales: Float[Array, "n G"]  # The activations'.


@dataclasses.dataclass(frozen=True)
class MosaicSteps:
    tiling: Tiling = dataclasses.field(default_factory=Tiling)
    load: Load | None = None

    def for_load(self, load: Load) -> "MosaicSteps":
        return dataclasses.replace(self, load=load)

    def combine(self, answers: Array, order: Order, weights: Array | None) -> Array:
        return fallbacks.weighted_sum(answers, order, weights, self.load)

    def sort(self, ids: Int[Array, "T k"], experts: Experts) -> Order:
        height, heights, count = self.tiling.rows, heights_of(experts.scheme), len(experts.w2)
        if height not in (None, *heights):
            raise ValueError(
                f"The mosaic backend's tiles cannot have {height} rows here. Choose from {heights}."
            )
        if len(ids) == 1 and height in (None, SlotSchedule.height):
            return leave_unsorted(ids, count)
        most, usual, _ = self.load or Load(ids.size, ids.size, True)
        height = height or height_for(usual, count, experts.scheme)
        next_weights = worth_prefetching(experts.w13, ids.size, height)
        order = fallbacks.sort_slots(ids, count, height, next_weights)
        return order._replace(row_slots=order.row_slots[:most]) if most < ids.size else order

    def up(
        self,
        source: Array,
        order: Order,
        experts: Experts,
        activation: Activation,
        input_weights: Array | None,
        keep_hidden: bool,
        low_rank: LowRank | None = None,
        rounded: QuantizedRows | None = None,
    ) -> tuple[Array | _Quantized, Any]:
        w13 = as_weights(experts.w13, transpose=experts.layout == "out_in")
        schedule = order.schedule
        slot_weights = None if input_weights is None else input_weights.ravel()
        rows = _gathered(source, order, slot_weights)
        by_tma = gathers_by_tma(operand_dtype(rows, w13))
        presorts = scatter.pays(order, w13.shape[1] * w13.shape[2], gathers_by_tma=by_tma)
        if rounded is not None:
            rows = rows._replace(source=rounded)
        elif presorts or not fallbacks.can_quantize_in_gemm(source, w13):
            rows = rows._replace(source=_operand(source, w13, order.is_routed.any(1)))
        if keep_hidden:  # Or XLA would keep a sorted copy for the backward pass.
            rows = jax.lax.optimization_barrier(rows)
        rows = fallbacks.sorted_copy(rows, order) if presorts else rows

        features = self.tiling.up_features
        mainloop = make_mainloop(
            rows, w13, schedule, source.dtype, features, activates=True, low_rank=low_rank
        )
        w2 = worth_prefetching(experts.w2, rows.size, schedule.height)
        settings, is_adapted = (experts.b13, activation, keep_hidden, w2), low_rank is not None
        if isinstance(mainloop, BlockwiseMainloop):
            codes, a, hidden = forward_blockwise.gemm_act(mainloop, *settings, is_adapted)
        else:
            a, hidden = forward.gemm_act(mainloop, *settings)
            if not w13.needs_8_bit_rows:
                return a, hidden
            is_used = take_rows(order.is_routed.ravel(), order.row_slots)
            codes = fallbacks.quantize(a, as_weights(experts.w2, transpose=True), is_used)
        kept = None if hidden is None else _Hidden(hidden, codes.scales)
        return _Quantized(codes, a if is_adapted else None, source.dtype), kept

    def project(
        self,
        rows: Array | _Quantized,
        order: Order,
        matrices: Matrices,
        bias: Array | None,
        transpose: bool,
        low_rank: LowRank | None = None,
    ) -> Array:
        weights = as_weights(matrices, transpose=transpose, splits_k=True)
        if not weights.is_read_backwards:
            schedule, features = _schedule_for(order, weights.scheme), self.tiling.down_features
        elif _has_tall_groups(order):  # Taller, narrower tiles unpack each code half as often.
            schedule, features = _with_height(order, TALLEST_TILE), WIDEST // 2
        else:
            schedule, features = order.schedule, None
        source = rows.rows if isinstance(rows, _Quantized) else rows
        mainloop = make_mainloop(
            Rows(source), weights, schedule, rows.dtype, features, low_rank=low_rank
        )
        return _gemm(mainloop, None if bias is None else bias[:, None])

    def hidden_gradient(
        self,
        source: Array,
        order: Order,
        w2: Matrices,
        hidden: Array | _Hidden,
        weights: Array,
        options: Options,
        keep_scaled: bool,
        transpose: bool = False,
        low_rank: LowRank | None = None,
    ) -> HiddenGradient:
        hidden, scales = hidden if isinstance(hidden, _Hidden) else (hidden, None)
        rows = _gathered(source, order, weights.ravel())
        rows = _sorted_if_faster(rows, order, hidden.shape[2], by_tma=True)
        matrices = as_weights(w2, transpose=transpose)
        schedule = order.schedule
        if matrices.is_read_backwards and _has_tall_groups(order):
            schedule = _with_height(order, TALLEST_UNPACKED)  # fp8's forward pass has fewer rows.
        mainloop = make_mainloop(rows, matrices, schedule, source.dtype, low_rank=low_rank)
        return dgrad_act(mainloop, hidden, scales, options, keep_scaled)

    def fp8_hidden_gradient(
        self,
        source: Array,
        order: Order,
        w2: QuantizedArray,
        hidden: _Hidden,
        weights: Array,
        options: Options,
        keep_scaled: bool,
    ) -> tuple[HiddenGradient, Fp8Gradient]:
        matrices, schedule = as_weights(w2, transpose=True), _schedule_for(order, w2.scheme)
        rounded, sizes = fallbacks.quantize_gradient(source, matrices)
        sizes = jnp.broadcast_to(sizes.reshape(len(weights), -1), weights.shape)
        rows = _gathered(source, order, weights.ravel())._replace(source=rounded)
        rows = _sorted_if_faster(rows, order, hidden.h.shape[2], by_tma=False)
        mainloop = make_mainloop(rows, matrices, schedule, source.dtype, activates=True)
        assert isinstance(mainloop, BlockwiseMainloop)
        by_row = take_rows(sizes.ravel(), order.row_slots)
        gradient, dh = dgrad_blockwise.dgrad_act(mainloop, by_row, *hidden, options, keep_scaled)
        return gradient, Fp8Gradient(_Quantized(dh, None, source.dtype), sizes)

    def outer(self, rows: Array, source: Array, order: Order, transpose: bool) -> Array:
        out = wgrad_type(len(order.bounds) - 1, rows, source, transpose)
        return self.wgrad(rows, source, order, transpose, [out])[0]

    def wgrad(
        self, rows: Array, source: Array, order: Order, transpose: bool, outs: Sequence[Any]
    ) -> Sequence[Array]:
        if isinstance(order.schedule, SlotSchedule):  # Only this step needs the groups.
            ids, experts = order.schedule.ids[None], len(order.bounds) - 1
            order = fallbacks.sort_slots(ids, experts, order.schedule.height)
            rows = take_rows(rows, order.row_slots)
        other = _sorted_if_faster(_gathered(source, order), order, rows.shape[1], by_tma=False)
        return wgrad(rows, other, order.bounds, transpose, outs)

    def fp8_wgrad(
        self, rows: Array, source: Array, order: Order, transpose: bool, outs: Sequence[Any]
    ) -> Sequence[Array]:
        run = fp8_training.wgrad if fp8_training.wgrad_pays(order) else self.wgrad
        return run(rows, source, order, transpose, outs)

    can_round = staticmethod(fp8_training.can_round)
    two_way = staticmethod(fp8_training.two_way)

    def shrink(
        self, source: Any, order: Order, factor: Array, scale: float, is_sorted: bool
    ) -> Array:
        values: Any = source.unrounded if isinstance(source, _Quantized) else source
        rows = Rows(values) if is_sorted else _gathered(values, order)
        weights = AdapterWeights((factor,), "out_in")
        mainloop = make_mainloop(rows, weights, order.schedule, factor.dtype)
        return forward.gemm(mainloop, None, scale=scale, name="shrink")

    def shrinks_in_gemm(self, order: Order, matrices: Any, factor: Array, own: int) -> bool:
        return scheme_of(matrices) is None and can_shrink(order.schedule.height, factor, own)

    def sorted_outer(self, rows: Array, others: Array, order: Order) -> Array:
        if isinstance(order.schedule, SlotSchedule):  # Each row is its slot's.
            return self.outer(rows, others, order, transpose=False)
        return weight_gradient(rows, others, order.bounds, precision=None)


class MosaicTuner:
    def candidates(self, problem: Problem, slots: int) -> list[Tiling]:
        """The rule's height and its neighbours, with every width that gated experts can have."""
        heights = heights_of(problem.scheme)
        usual = heights.index(height_for(slots, problem.num_experts, problem.scheme))
        settings = itertools.product(
            heights[max(0, usual - 1) : usual + 2],
            widths_of(problem.scheme, parts=2, activates=True),
            widths_of(problem.scheme, parts=1, activates=False),
        )
        return [Tiling(rows=n, up_features=up, down_features=down) for n, up, down in settings]

    def steps(self, tiling: Tiling) -> MosaicSteps:
        return MosaicSteps(tiling)


class MosaicRouter:
    takes = staticmethod(fallbacks.can_route)
    __call__ = staticmethod(route)


def matmul(
    lhs: Float[Array, "M K"],
    rhs: Matrices,
    bounds: Int[Array, " G+1"],
    *,
    transpose_rhs: bool,
    dtype: jnp.dtype,
    precision: jax.lax.PrecisionLike,
) -> Float[Array, "M N"]:
    del precision  # Products of 16-bit floats are exact.
    weights, is_used = as_weights(rhs, transpose=transpose_rhs), is_grouped(len(lhs), bounds)
    is_dense, height = weights.scheme is None, height_for(len(lhs), len(rhs), weights.scheme)
    schedule = make_schedule(bounds, len(lhs), height, zeroes=is_dense)
    rows = Rows(_operand(lhs, weights, is_used))
    out = _gemm(make_mainloop(rows, weights, schedule, dtype), None)
    return out if is_dense else jnp.where(is_used[:, None], out, 0)


def weight_gradient(
    lhs: Float[Array, "M K"],
    rhs: Float[Array, "M N"],
    bounds: Int[Array, " G+1"],
    *,
    precision: jax.lax.PrecisionLike,
    dtype: jnp.dtype | None = None,
) -> Float[Array, "G K N"]:
    del precision
    out = wgrad_type(len(bounds) - 1, lhs, rhs, False, dtype)
    return wgrad(lhs, Rows(rhs), bounds, False, [out])[0]


def _schedule_for(order: Order, scheme: str | None) -> Schedule | SlotSchedule:
    """The sort's own, unless this GEMM reads another scheme than the forward pass, as dgrad may."""
    if order.schedule.height in heights_of(scheme):
        return order.schedule
    return _with_height(order, height_for(len(order.row_slots), len(order.bounds) - 1, scheme))


def _has_tall_groups(order: Order) -> bool:
    """Whether the usual one fills the tallest of the forward pass's tiles."""
    rows, experts = len(order.row_slots), len(order.bounds) - 1
    return order.schedule.height >= TALLEST_TILE // 2 and rows >= experts * HEIGHTS[-1]


def _with_height(order: Order, height: int) -> Schedule | SlotSchedule:
    if order.schedule.height == height:
        return order.schedule
    return make_schedule(order.bounds, len(order.row_slots), height)


def _gathered(source: Array, order: Order, slot_weights: Array | None = None) -> Rows:
    return Rows(source, order.row_slots, slot_weights, Count(order.slot_rows.size))


def _sorted_if_faster(rows: Rows, order: Order, outputs: int, *, by_tma: bool) -> Rows:
    pays = scatter.pays(order, outputs, gathers_by_tma=by_tma)
    return fallbacks.sorted_copy(rows, order) if pays else rows


def _operand(
    source: Float[Array, "M K"], weights: Weights, is_used: Bool[Array, " M"]
) -> Array | QuantizedRows:
    return fallbacks.quantize(source, weights, is_used) if weights.needs_8_bit_rows else source


def _gemm(mainloop: Mainloop, bias: Array | None) -> Array:
    if isinstance(mainloop, BlockwiseMainloop):
        return forward_blockwise.gemm(mainloop, bias)
    return forward.gemm(mainloop, bias)
