"""Compile a piece of work ahead of time; then check its answer, and only then time it."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.stages import Compiled
from jaxtyping import Array, Float, PyTree

from moe_jax.bench.results import Measurement, describe
from moe_jax.bench.timing import SECONDS, Step, microseconds, rotated
from moe_jax.experts import Matrices
from moe_jax.quant.array import QuantizedArray

Key = TypeVar("Key")

# Compiler options for what is not timed: a search for its best products costs more than it saves.
UNTUNED: dict[str, str | bool | int] = {
    "xla_gpu_autotune_level": 0,
    "xla_gpu_enable_triton_gemm": False,
}


class Work(NamedTuple):
    """Something to time.

    Attributes:
        draw: makes the weights, and the batches to rotate through.
        step: the timed computation.
        reference: the same outputs reached another way. It is given float32 inputs.
        tolerance: the largest relative L2 error that any of the outputs may have.
        config: how the step is done, for the record.
        seconds: how long to time it.
    """

    draw: Callable[[], tuple[PyTree, Sequence[PyTree]]]
    step: Step
    reference: Step
    tolerance: float
    config: str
    seconds: float = SECONDS


class Trial(NamedTuple):
    """A piece of work with its programs compiled."""

    work: Work
    draw: Compiled
    single: Compiled
    rotated: Compiled
    error: Compiled


def relative_error(actual: PyTree, expected: PyTree) -> Float[Array, ""]:
    """The worst relative L2 error among the arrays; infinite if any holds a NaN."""

    def error(ours: Array, theirs: Array) -> Array:
        distance = jnp.linalg.vector_norm(ours.astype(jnp.float32) - theirs)
        return jnp.where(distance == 0, 0, distance / jnp.linalg.vector_norm(theirs))

    errors = jnp.stack(jax.tree.leaves(jax.tree.map(error, actual, expected)))
    return jnp.where(jnp.isnan(errors), jnp.inf, errors).max()


def in_float32(tree: PyTree) -> PyTree:
    """`tree` with its floats widened, and its integers and quantised arrays left alone."""

    def widen(leaf: Matrices) -> Matrices:
        if isinstance(leaf, QuantizedArray) or not jnp.issubdtype(leaf.dtype, jnp.floating):
            return leaf
        return leaf.astype(jnp.float32)

    return jax.tree.map(widen, tree, is_leaf=lambda node: isinstance(node, QuantizedArray))


def compile_all(
    works: Mapping[Key, Work], on_done: Callable[[], object] = lambda: None
) -> dict[Key, Future[Trial]]:
    """Compile in threads, and wait for all: compiling may use the device and upset a timing."""
    with ThreadPoolExecutor() as pool:
        trials = {key: pool.submit(_compile, work) for key, work in works.items()}
        for trial in trials.values():
            trial.add_done_callback(lambda _: on_done())
    return trials


def _compile(work: Work) -> Trial:
    def error(outputs: PyTree, weights: PyTree, batch: PyTree) -> Array:
        return relative_error(outputs, work.reference(*in_float32((weights, batch))))

    draw, step = jax.jit(work.draw), jax.jit(work.step)  # The rotation reuses the step's trace.
    weights, batches = draw.eval_shape()
    outputs = step.eval_shape(weights, batches[0])
    return Trial(
        work,
        draw.lower().compile(),
        step.lower(weights, batches[0]).compile(),
        jax.jit(rotated(step)).lower(weights, batches).compile(),
        jax.jit(error).lower(outputs, weights, batches[0]).compile(UNTUNED),
    )


def measure(trial: Future[Trial]) -> Measurement:
    """Check and time a trial. A failure, in compiling too, is a result and not an exception."""
    try:
        return _measure(trial.result())
    except Exception as error:
        return Measurement(failure=describe(error))


def _measure(trial: Trial) -> Measurement:
    weights, batches = trial.draw()
    # The program that is timed is the one that is checked.
    error = float(trial.error(trial.rotated(weights, batches)[-1], weights, batches[-1]))
    if error > trial.work.tolerance:
        raise ArithmeticError(f"relative L2 error {error:.3g} exceeds {trial.work.tolerance}")
    memory = trial.single.memory_analysis()
    whole = microseconds(lambda: trial.rotated(weights, batches), trial.work.seconds)
    return Measurement(
        microseconds=round(whole / len(batches), 2),
        error=error,
        scratch_bytes=None if memory is None else memory.temp_size_in_bytes,
        config=trial.work.config,
    )
