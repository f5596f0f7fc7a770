"""A ring of stages, and the loops in which one side fills it and the other multiplies it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from moe_jax.backends.mosaic import wgmma
from moe_jax.backends.mosaic.lanes import Ref, Scalar, rem
from moe_jax.backends.mosaic.wgmma import Tree

Fill = Callable[[Scalar, Scalar], None]  # Starts the loads of a step into a slot.
# Given the sums, a step and its slot, starts the step's products. It calls its last argument once
# it has waited for those of the step before.
Issue = Callable[[Tree, Scalar, Scalar, Callable[[], None]], Tree]


class Ring(NamedTuple):
    """Slots that the producer fills in turn and every reader then empties."""

    full: Ref
    empty: Ref

    @property
    def size(self) -> int:
        return self.full.shape[0]

    def next(self, slot: Scalar) -> Scalar:
        return jnp.where(slot == self.size - 1, 0, slot + 1)

    def after(self, slot: Scalar, count: Scalar | int) -> Scalar:
        return rem(slot + count, self.size)

    def await_empty(self, slot: Scalar) -> None:
        plgpu.barrier_wait(self.empty.at[slot])

    def await_full(self, slot: Scalar) -> None:
        plgpu.barrier_wait(self.full.at[slot])

    def release(self, slot: Scalar) -> None:
        plgpu.barrier_arrive(self.empty.at[slot])


def barriers(count: int, arrivals: int) -> Any:
    return plgpu.Barrier(num_arrivals=arrivals, num_barriers=count)


def feed(ring: Ring, steps: Scalar | int, slot: Scalar, fill: Fill) -> Scalar:
    """Fill `steps` stages, each as soon as it is free. Gives the next slot."""

    def one_step(step: Scalar, slot: Scalar) -> Scalar:
        ring.await_empty(slot)
        fill(step, slot)
        return ring.next(slot)

    return lax.fori_loop(0, steps, one_step, slot)


def multiply(ring: Ring, steps: Scalar | int, slot: Scalar, issue: Issue[Tree], sums: Tree) -> Tree:
    """The sums of the products of `steps` stages; or `sums` if there are none."""

    def release(slot: Scalar) -> None:  # A test of the step would make LLVM peel the first.
        plgpu.barrier_arrive(ring.empty.at[slot], predicate=slot >= 0)

    def one_step(step: Scalar, state: tuple[Tree, Scalar, Scalar]) -> Any:
        sums, before, slot = state
        ring.await_full(slot)
        return issue(sums, step, slot, lambda: release(before)), slot, ring.next(slot)

    sums, last, _ = lax.fori_loop(0, steps, one_step, (sums, jnp.int32(-1), slot))
    sums = wgmma.finish(sums)
    release(last)
    return sums
