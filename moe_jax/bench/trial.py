"""Compile a piece of work ahead of time; then check its answer, and only then time it."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.stages import Compiled
from jaxtyping import Array, Float, PyTree

from moe_jax.bench.results import Measurement, describe
from moe_jax.bench.timing import SECONDS, Step, microseconds, rotated, with_few_outputs
from moe_jax.experts import Matrices
from moe_jax.quant.array import QuantizedArray

Key = TypeVar("Key")

# Compiler options for what is not timed: a search for its best products costs more than it saves.
UNTUNED: dict[str, str | bool | int] = {
    "xla_gpu_autotune_level": 0,
    "xla_gpu_enable_triton_gemm": False,
}
_SMALL_OUTPUT = 2**14  # bytes. A call with a larger one outlasts the host's share of it.


class Work(NamedTuple):
    """Something to time.

    Attributes:
        weights: makes what every call shares. Works with equal functions share its program.
        batches: makes the inputs to rotate through.
        step: the timed computation.
        reference: the same outputs reached another way. It is given float32 inputs.
        tolerance: the largest relative L2 error that any of the outputs may have.
        config: how the step is done, for the record.
        seconds: how long to time it.
        is_sharded: whether the inputs lie on a mesh.
    """

    weights: Callable[[], PyTree]
    batches: Callable[[], Sequence[PyTree]]
    step: Step
    reference: Step
    tolerance: float
    config: str
    seconds: float = SECONDS
    is_sharded: bool = False


class Trial(NamedTuple):
    """A piece of work with its programs compiled."""

    work: Work
    weights: Compiled
    batches: Compiled
    rotated: Compiled
    error: Compiled
    held_bytes: int  # Of outputs that the rotation keeps in its scratch space.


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
    works: Mapping[Key, Work],
    on_done: Callable[[], object] = lambda: None,
    threads: int | None = None,
) -> dict[Key, Future[Trial]]:
    """Compile in threads, and wait for all: compiling may use the device and upset a timing."""
    pool = ThreadPoolExecutor(threads)
    try:
        # The draws are queued first, so a trial never waits for one that has no thread.
        draws = dict.fromkeys(draw for w in works.values() for draw in (w.weights, w.batches))
        drawn = {draw: pool.submit(_untuned, draw) for draw in draws}
        trials = {
            key: pool.submit(_compile, work, drawn[work.weights], drawn[work.batches])
            for key, work in works.items()
        }
        for trial in trials.values():
            trial.add_done_callback(lambda _: on_done())
        pool.shutdown()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)  # A KeyboardInterrupt does not wait.
    return trials


def _untuned(function: Callable[..., PyTree], *shapes: PyTree) -> Compiled:
    return jax.jit(function).lower(*shapes).compile(UNTUNED)


def _compile(work: Work, draw_weights: Future[Compiled], draw_batches: Future[Compiled]) -> Trial:
    def error(outputs: PyTree, weights: PyTree, batch: PyTree) -> Array:
        return relative_error(outputs, work.reference(*in_float32((weights, batch))))

    weights, batches = jax.eval_shape(work.weights), jax.eval_shape(work.batches)
    if work.is_sharded:  # Only a compiled program says how its results lie.
        weights, batches = draw_weights.result().out_info, draw_batches.result().out_info
    step = jax.jit(work.step)  # The rotation reuses the step's trace.
    outputs = step.eval_shape(weights, batches[0])
    size = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(outputs))
    run, held = rotated(step), 0
    if size <= _SMALL_OUTPUT:
        run, held = with_few_outputs(run), size * (len(batches) - 1)
    timed = jax.jit(run).lower(weights, batches).compile()
    outputs = timed.out_info[-1] if work.is_sharded else outputs
    return Trial(
        work,
        draw_weights.result(),
        draw_batches.result(),
        timed,
        _untuned(error, outputs, weights, batches[0]),
        held,
    )


def measure(trial: Future[Trial]) -> Measurement:
    """Check and time a trial. A failure, in compiling too, is a result and not an exception."""
    try:
        return _measure(trial.result())
    except Exception as error:
        return Measurement(failure=describe(error))


def _measure(trial: Trial) -> Measurement:
    weights, batches = trial.weights(), trial.batches()
    # The program that is timed is the one that is checked.
    error = float(trial.error(trial.rotated(weights, batches)[-1], weights, batches[-1]))
    if error > trial.work.tolerance:
        raise ArithmeticError(f"relative L2 error {error:.3g} exceeds {trial.work.tolerance}")
    memory = trial.rotated.memory_analysis()  # The calls use one scratch space in turn.
    whole = microseconds(lambda: trial.rotated(weights, batches), trial.work.seconds)
    return Measurement(
        microseconds=round(whole / len(batches), 2),
        error=error,
        scratch_bytes=None
        if memory is None
        else max(0, memory.temp_size_in_bytes - trial.held_bytes),
        config=trial.work.config,
    )
