"""A ring of stages, and the loops in which the producer fills it and a consumer multiplies it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from moe_jax.backends.mosaic.primitives import ptx
from moe_jax.backends.mosaic.primitives.launch import Allocation
from moe_jax.backends.mosaic.primitives.ptx import Ref, Scalar, rem
from moe_jax.backends.mosaic.sm90.primitives import wgmma
from moe_jax.backends.mosaic.sm90.primitives.wgmma import Tree

Fill = Callable[[Scalar, Scalar], None]  # Starts the loads of a K step into a stage.
Release = Callable[[], None]
# Given the accumulators, a K step and its stage, issues the step's wgmmas. It calls `Release` once
# it has waited for those of the step before, which frees that step's stage.
Issue = Callable[[Tree, Scalar, Scalar, Release], Tree]


class Ring(NamedTuple):
    """The mbarriers of places that one side fills in order, and every reader then empties."""

    full: Ref
    empty: Ref

    @staticmethod
    def allocate(size: int, fills: int, readers: int) -> Any:
        """What becomes a `Ring` in a kernel, given the arrivals that fill and empty a place."""
        return Allocation([_barriers(size, fills), _barriers(size, readers)], Ring._make)

    @property
    def size(self) -> int:
        return self.full.shape[0]

    def next(self, place: Scalar) -> Scalar:
        return jnp.where(place == self.size - 1, 0, place + 1)

    def after(self, place: Scalar, count: Scalar | int) -> Scalar:
        return rem(place + count, self.size)

    def await_empty(self, place: Scalar) -> None:
        plgpu.barrier_wait(self.empty.at[place])

    def await_full(self, place: Scalar) -> None:
        plgpu.barrier_wait(self.full.at[place])

    def release(self, place: Scalar) -> None:
        plgpu.barrier_arrive(self.empty.at[place])

    def arrive_idly(self, place: Scalar, count: int) -> None:
        """Make up the arrivals for which nothing is loaded."""
        for _ in range(count):
            plgpu.barrier_arrive(self.full.at[place])

    def produce(self, steps: Scalar | int, stage: Scalar, fill: Fill) -> Scalar:
        """Fill `steps` stages, each as soon as it is free. Gives the next stage."""

        def one_step(step: Scalar, stage: Scalar) -> Scalar:
            self.await_empty(stage)
            fill(step, stage)
            return self.next(stage)

        return lax.fori_loop(0, steps, one_step, stage)

    def consume(
        self, steps: Scalar | int, stage: Scalar, issue: Issue[Tree], acc: Tree, fence: bool = False
    ) -> Tree:
        """The accumulators after the wgmmas of `steps` stages; or `acc` if there are none.

        If ordinary loads read what TMA brought, a `fence` must order them before TMA's next write.
        """

        def release(stage: Scalar) -> None:
            if fence:
                ptx.fence_proxies()
            # A test of the step would make LLVM peel the first.
            plgpu.barrier_arrive(self.empty.at[stage], predicate=stage >= 0)

        def one_step(step: Scalar, state: tuple[Tree, Scalar, Scalar]) -> Any:
            acc, before, stage = state
            self.await_full(stage)
            return issue(acc, step, stage, lambda: release(before)), stage, self.next(stage)

        acc, last, _ = lax.fori_loop(0, steps, one_step, (acc, jnp.int32(-1), stage))
        acc = wgmma.finish(acc)
        release(last)
        return acc


def _barriers(count: int, arrivals: int) -> Any:
    return plgpu.Barrier(num_arrivals=arrivals, num_barriers=count)
