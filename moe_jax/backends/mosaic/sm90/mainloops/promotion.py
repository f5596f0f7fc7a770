"""Promotion: summing 8-bit wgmmas whose scale changes with every line of K.

    result = Σ sᵢ · pᵢ        pᵢ = the i-th line's wgmma, sᵢ = its row's scale times its block's

The usual way keeps two accumulators, one for pᵢ and one for the total, and so halves the tile.

fp8 needs only one. It holds the total in units of the latest scale: before line i is added, it is
multiplied by sᵢ₋₁ / sᵢ, and at the end by the last scale.

int8 accumulators are integers and cannot be rescaled, so they do need a float32 total, though only
one block's pᵢ is alive at a time. Converting pᵢ to float would take longer than its wgmmas. So one
more wgmma adds a constant, `wgmma.LIFT`, that makes it positive, and a positive integer below 2²³
read as a float32 is that many smallest denormals. Multiplied by sᵢ·`_GAIN` it is a normal number
again. The lifts are summed apart, once for each row, and taken off at the end.

Either way a consumer alternates between wgmmas and arithmetic, so two of them play ping-pong.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from moe_jax.backends.mosaic.primitives.ptx import Ref, Scalar
from moe_jax.backends.mosaic.primitives.smem import SLAB
from moe_jax.backends.mosaic.sm90.primitives import pingpong, wgmma
from moe_jax.backends.mosaic.sm90.primitives.fragments import (
    Acc,
    broadcast,
    reciprocal,
    smallest_float,
    times_smallest_float,
)
from moe_jax.backends.mosaic.sm90.primitives.wgmma import Operand
from moe_jax.backends.mosaic.sm90.ring import Release

_GAIN = 2.0**88  # On the scales of int8 terms, which may therefore reach 2^40.
_SMALLEST_SCALE = 2.0**-44

ByRow = Float[Array, " 64"]


class Term(NamedTuple):
    """One line of K, as a consumer multiplies it.

    Attributes:
        weights: each block's.
        scales: reads a block's sᵢ.
        zero: always zero, which the compiler cannot know.
        step: zero for the first term.
        exists: False past the end of K. Such a term must not even round the accumulators, or their
            bits would depend on the tiles, and so on the batch.
        rank: the consumer's in the ping-pong.
        ones_smem: for int8, a line with all bits set.
        release: to be called once the term before has been summed.
    """

    rows: Operand
    weights: list[Operand]
    scales: Callable[[int], ByRow]
    zero: Scalar
    step: Scalar
    exists: Any
    rank: Scalar
    ones_smem: Ref | None
    release: Release


class Fp8Acc(NamedTuple):
    """Accumulators that stand for `accs · units`."""

    accs: list[Acc]  # For each block.
    units: list[ByRow]

    @staticmethod
    def empty(blocks: int, width: int, start: Callable[[int, Any], Acc]) -> "Fp8Acc":
        accs = [start(width, jnp.float32) for _ in range(blocks)]
        return Fp8Acc(accs, [for_every_row(1)] * blocks)

    def add(self, term: Term) -> "Fp8Acc":
        units = [term.scales(block) for block in range(len(self.units))]
        ratios = [old * reciprocal(new) for old, new in zip(self.units, units, strict=True)]
        ratios = lax.optimization_barrier([jnp.where(term.exists, ratio, 1) for ratio in ratios])
        pingpong.pin_arithmetic(term.zero)  # The divisions overlap the wgmmas before.
        accs = wgmma.finish(self.accs)
        term.release()
        accs = lax.optimization_barrier(list(map(_times, accs, ratios)))
        with pingpong.in_turn(term.rank, term.step == 0):
            pairs = zip(accs, term.weights, strict=True)
            accs = [wgmma.start(acc, term.rows, weights, term.step) for acc, weights in pairs]
        return Fp8Acc(accs, units)

    def result(self) -> list[Acc]:
        return list(map(_times, self.accs, self.units))


class Int8Acc(NamedTuple):
    """The float32 totals of the lifted terms, and of their lifts alone."""

    totals: list[Acc]  # For each block.
    lifts: list[ByRow]
    partial: Acc  # pᵢ. Carried, though overwritten, or ptxas starts the next early and spills.

    @staticmethod
    def empty(blocks: int, width: int, start: Callable[[int, Any], Acc]) -> "Int8Acc":
        totals, lifts = [wgmma.zeros(width)] * blocks, [for_every_row(0)] * blocks
        return Int8Acc(totals, lifts, start(width, jnp.int32))

    def add(self, term: Term) -> "Int8Acc":
        term.release()
        totals, partial = [], self.partial
        gain = jnp.where(term.exists, _GAIN, 0)
        scales = lax.optimization_barrier([term.scales(i) * gain for i in range(len(self.totals))])
        for block, (total, weights) in enumerate(zip(self.totals, term.weights, strict=True)):
            with pingpong.in_turn(term.rank, term.step + block == 0):
                partial = wgmma.start(partial, term.rows, weights, term.zero, None, term.ones_smem)
            partial = wgmma.finish(partial)
            # There are registers for only one partial, so it must be used up before the next.
            scaled = _times(times_smallest_float(partial), scales[block])
            totals.append(lax.optimization_barrier(total + scaled))
        lift = times_smallest_float(term.zero + wgmma.LIFT)
        lifts = [old + lift * scale for old, scale in zip(self.lifts, scales, strict=True)]
        return Int8Acc(totals, lifts, partial)

    def result(self) -> list[Acc]:
        factor, pairs = 1 / (_GAIN * smallest_float()), zip(self.totals, self.lifts, strict=True)
        return [(total - broadcast(lift, total.shape, 0)) * factor for total, lift in pairs]


def as_unit(scales: Array) -> Array:
    """Accumulators are divided by a weight's scale, so it must not be 0. `quantize` gives none."""
    return jnp.where(jnp.abs(scales) < _SMALLEST_SCALE, _SMALLEST_SCALE, scales)


def for_every_row(value: float, dtype: Any = jnp.float32) -> ByRow:
    return plgpu.layout_cast(jnp.full(SLAB, value, dtype), plgpu.Layout.WGMMA.reduce(1))


def _times(acc: Acc, by_row: ByRow) -> Acc:
    return acc * broadcast(by_row, acc.shape, 0)
