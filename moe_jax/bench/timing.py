"""Time a JAX computation as the device sees it, with the host's work hidden."""

import math
import statistics
import time
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

Step = Callable[[PyTree, PyTree], PyTree]  # (weights, batch) -> outputs

SECONDS = 0.1
# The host may learn a millisecond late that the device has finished, so a sample must be long.
_SAMPLE_SECONDS = 0.04
_FEWEST_SAMPLES = 5


def seconds_for(tokens: int) -> float:
    """How long to time. Large batches reach the card's power limit, and there an H100's clock dips
    by a sixth about once a second: a shorter median would depend on where it fell.
    """
    return SECONDS if tokens <= 128 else 1.0


def rotated(step: Step) -> Callable[[PyTree, Sequence[PyTree]], list[PyTree]]:
    """`step` on each batch in turn. Under one `jit` the calls share the cost of a launch.

    A call's inputs pass through a barrier with the outputs of the call before. So calls cannot
    overlap, nor share work done on the weights. Every output is returned, so none is dead code.
    """

    def run(weights: PyTree, batches: Sequence[PyTree]) -> list[PyTree]:
        outputs = [step(weights, batches[0])]
        for batch in batches[1:]:
            outputs[-1], weights, batch = jax.lax.optimization_barrier(
                (outputs[-1], weights, batch)
            )
            outputs.append(step(weights, batch))
        return outputs

    return run


def with_few_outputs(run: Callable[..., list[PyTree]]) -> Callable[..., list[PyTree]]:
    """`run`, giving its last output and one number of each other, so that none is dead code.

    Each array that is returned costs the host about as much time as the smallest layers take.
    """

    def condensed(*arguments: PyTree) -> list[PyTree]:
        *earlier, last = run(*arguments)
        numbers = [leaf.ravel()[0].astype(jnp.float32) for leaf in jax.tree.leaves(earlier)]
        return [jnp.array(numbers), last]

    return condensed


def microseconds(launch: Callable[[], PyTree], seconds: float = SECONDS) -> float:
    """The median time of `launch` over at least `seconds` of back-to-back work."""

    def enqueue(count: int) -> Array:
        """One array is enough to wait on. Dropping the rest lets launches reuse the memory."""
        for _ in range(count - 1):
            launch()
        return jax.tree.leaves(launch())[0]

    def finish(marker: Array) -> float:
        marker.block_until_ready()
        return time.perf_counter()

    def duration(count: int) -> float:
        began = time.perf_counter()
        return finish(enqueue(count)) - began

    duration(1)  # The first launch is slow.
    count = 1
    while (taken := duration(count)) < _SAMPLE_SECONDS / 4:
        count *= 4
    count = math.ceil(count * min(seconds, _SAMPLE_SECONDS) / taken)

    # The next sample is queued before this one is awaited, so the device never runs dry.
    running = enqueue(count)
    ends: list[float] = []
    while len(ends) <= _FEWEST_SAMPLES or ends[-1] - ends[0] < seconds:
        queued = enqueue(count)
        ends.append(finish(running))
        running = queued
    finish(running)
    return 1e6 * statistics.median(np.diff(ends).tolist()) / count
