"""Summing products whose scale changes with every line of the summed axis.

fp8 sums stay in the accumulators, in units of the latest line's scale, and are converted before
the next line is added. int8 sums are integers and cannot be converted, so each line's product is
scaled and added to a float32 total, a block at a time. Converting it would take longer than a
fifth wgmma, which lifts it above zero: then its bits are those of a denormal float already.

Either way a consumer alternates between a wgmma and plain arithmetic. Two consumers take turns,
so that the tensor cores always have work: left alone, they fall into step.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from moe_jax.backends.mosaic import lanes, wgmma
from moe_jax.backends.mosaic.lanes import Ref, Scalar
from moe_jax.backends.mosaic.product import spread
from moe_jax.backends.mosaic.smem import SLAB
from moe_jax.backends.mosaic.wgmma import Operand, Sums
from moe_jax.compat import interpreting

_FIRST_BARRIER = 8  # Mosaic uses one for each warpgroup, from 1.
_BOTH = 2 * lanes.WARPGROUP  # The threads that meet at one.
_GAIN = 2.0**88  # On the scales of int8 products, which may therefore reach 2^40.

ByRow = Float[Array, " 64"]


class Line(NamedTuple):
    """One term of a consumer's sums.

    Attributes:
        weights: each block's.
        scales: reads a block's scales.
        step: zero for the first term.
        exists: False past the end of the summed axis. Such a term must not even round the sums, or
            their bits would depend on the tiles, and so on the batch.
        zero: always zero, which the compiler cannot know.
        place: 0 for the consumer that goes first, 1 for the second, and -1 for a lone one.
        ones_smem: for int8, a line with all bits set.
        release: to be called once the term before has been summed.
    """

    rows: Operand
    weights: list[Operand]
    scales: Callable[[int], ByRow]
    step: Scalar
    exists: Any
    zero: Scalar
    place: Scalar
    ones_smem: Ref | None
    release: Callable[[], None]


class InPlace(NamedTuple):
    """fp8 sums, which stand for `sums · units`."""

    sums: list[Sums]  # For each block.
    units: list[ByRow]

    @staticmethod
    def empty(blocks: int, width: int) -> "InPlace":
        sums = [wgmma.blank(width, jnp.float32) for _ in range(blocks)]
        return InPlace(sums, [_for_every_row(1)] * blocks)

    def add(self, line: Line) -> "InPlace":
        units = [line.scales(block) for block in range(len(self.units))]
        ratios = [old / new for old, new in zip(self.units, units, strict=True)]
        ratios = lax.optimization_barrier([jnp.where(line.exists, ratio, 1) for ratio in ratios])
        _branch(line.zero, "pmevent 0;")  # Never taken: keeps the divisions before the wait.
        sums = wgmma.finish(self.sums)
        line.release()
        sums = lax.optimization_barrier(list(map(_times, sums, ratios)))
        with _in_turn(line, line.step == 0):
            pairs = zip(sums, line.weights, strict=True)
            sums = [wgmma.start(total, line.rows, weights, line.step) for total, weights in pairs]
        return InPlace(sums, units)

    def result(self) -> list[Sums]:
        return list(map(_times, self.sums, self.units))


class Totals(NamedTuple):
    """The float32 totals of lifted int8 products, and of their lifts alone."""

    totals: list[Sums]  # For each block.
    lifts: list[ByRow]
    product: Sums  # Handed on, though overwritten, or ptxas would start the next early and spill.

    @staticmethod
    def empty(blocks: int, width: int) -> "Totals":
        totals, lifts = [wgmma.zeros(width)] * blocks, [_for_every_row(0)] * blocks
        return Totals(totals, lifts, wgmma.blank(width, jnp.int32))

    def add(self, line: Line) -> "Totals":
        line.release()
        totals, product = [], self.product
        gain = jnp.where(line.exists, _GAIN, 0)
        scales = lax.optimization_barrier([line.scales(i) * gain for i in range(len(self.totals))])
        for block, (total, weights) in enumerate(zip(self.totals, line.weights, strict=True)):
            with _in_turn(line, line.step + block == 0):
                product = wgmma.start(product, line.rows, weights, line.zero, None, line.ones_smem)
            product = wgmma.finish(product)
            # There are registers for only one product, so it must be used up before the next.
            totals.append(lax.optimization_barrier(total + _times(_tiny(product), scales[block])))
        lift = _tiny(line.zero + wgmma.LIFT)
        lifts = [old + lift * scale for old, scale in zip(self.lifts, scales, strict=True)]
        return Totals(totals, lifts, product)

    def result(self) -> list[Sums]:
        factor, pairs = 1 / (_GAIN * _unit()), zip(self.totals, self.lifts, strict=True)
        return [(total - spread(lift, total.shape, 0)) * factor for total, lift in pairs]


def _unit() -> float:
    """The smallest denormal, which a GPU keeps and a CPU may flush."""
    return 2.0**-126 if interpreting() else 2.0**-149


def _tiny(integers: Array) -> Array:
    """`integers · _unit()` as float32, if they are neither negative nor above 2^23."""
    if interpreting():
        return integers.astype(jnp.float32) * _unit()
    return lax.bitcast_convert_type(integers, jnp.float32)


def _for_every_row(value: float) -> ByRow:
    return plgpu.layout_cast(jnp.full(SLAB, value, jnp.float32), plgpu.Layout.WGMMA.reduce(1))


@contextlib.contextmanager
def _in_turn(line: Line, is_first: Any) -> Iterator[None]:
    """Start a product only once the other consumer has started the one before."""
    _await_turn(line.place, (line.place == 1) | ((line.place == 0) & ~is_first))
    yield
    _pass_turn(line.place)


def end_turns(place: Scalar) -> None:
    """The first consumer uses up the turn that follows the last product."""
    _await_turn(place, place == 0)


def _await_turn(place: Scalar, condition: Any) -> None:
    _branch(condition, f"bar.sync $1, {_BOTH};", _FIRST_BARRIER + place)


def _pass_turn(place: Scalar) -> None:
    if not interpreting():
        text = f"{{ .reg .pred p; setp.ge.s32 p, $0, 0; @p bar.arrive $1, {_BOTH}; }}"
        lanes.ptx(text, place, _FIRST_BARRIER + 1 - place)


def _branch(condition: Any, text: str, *operands: Scalar) -> None:
    """Run `text` if `condition`. ptxas moves arithmetic past a predicate, but not past this."""
    if not interpreting():  # The order matters only for speed.
        jump = "to: .branchtargets after, body; brx.idx.uni $0, to;"
        lanes.ptx(f"{{ {jump} body: {text} after: }}", condition, *operands)


def _times(sums: Sums, by_row: ByRow) -> Sums:
    return sums * spread(by_row, sums.shape, 0)
