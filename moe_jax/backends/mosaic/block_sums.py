"""Summing products whose scale changes with every line of the summed axis.

fp8 sums stay in the accumulators, in units of the latest line's scale, and are converted before
the next line is added. int8 sums are integers and cannot be converted, so each line's product is
scaled and added to a float32 total, a block at a time.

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
from moe_jax.backends.mosaic.lanes import Scalar
from moe_jax.backends.mosaic.product import spread
from moe_jax.backends.mosaic.smem import SLAB
from moe_jax.backends.mosaic.wgmma import Operand, Sums
from moe_jax.compat import interpreting

_FIRST_BARRIER = 8  # Mosaic uses one for each warpgroup, from 1.
_BOTH = 2 * lanes.WARPGROUP  # The threads that meet at one.

ByRow = Float[Array, " 64"]


class Line(NamedTuple):
    """One term of a consumer's sums.

    Attributes:
        weights: each block's.
        scales: reads a block's scales.
        step: zero for the first term.
        zero: always zero, which the compiler cannot know.
        place: 0 for the consumer that goes first, 1 for the second, and -1 for a lone one.
        release: to be called once the term before has been summed.
    """

    rows: Operand
    weights: list[Operand]
    scales: Callable[[int], ByRow]
    step: Scalar
    zero: Scalar
    place: Scalar
    release: Callable[[], None]


class InPlace(NamedTuple):
    """fp8 sums, which stand for `sums · units`."""

    sums: list[Sums]  # For each block.
    units: list[ByRow]

    @staticmethod
    def empty(blocks: int, width: int) -> "InPlace":
        ones = plgpu.layout_cast(jnp.ones(SLAB, jnp.float32), plgpu.Layout.WGMMA.reduce(1))
        return InPlace([wgmma.blank(width, jnp.float32) for _ in range(blocks)], [ones] * blocks)

    def add(self, line: Line) -> "InPlace":
        units = [line.scales(block) for block in range(len(self.units))]
        ratios = lax.optimization_barrier(
            [old / new for old, new in zip(self.units, units, strict=True)]
        )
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
    """The float32 totals of int8 products."""

    totals: list[Sums]  # For each block.
    product: Sums  # Handed on, though overwritten, or ptxas would start the next early and spill.

    @staticmethod
    def empty(blocks: int, width: int) -> "Totals":
        return Totals([wgmma.zeros(width)] * blocks, wgmma.blank(width, jnp.int32))

    def add(self, line: Line) -> "Totals":
        line.release()
        totals, product = [], self.product
        scales = lax.optimization_barrier(list(map(line.scales, range(len(self.totals)))))
        for block, (total, weights) in enumerate(zip(self.totals, line.weights, strict=True)):
            with _in_turn(line, line.step + block == 0):
                product = wgmma.start(product, line.rows, weights, line.zero)
            product = wgmma.finish(product)
            scaled = _times(product.astype(jnp.float32), scales[block])
            # There are registers for only one product, so it must be used up before the next.
            totals.append(lax.optimization_barrier(total + scaled))
        return Totals(totals, product)

    def result(self) -> list[Sums]:
        return self.totals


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
