"""Time `route` with its kernel and with XLA, with the sort that follows it, and within a layer.

    python -m benchmarks.routing --out routing.json

It needs a Hopper GPU. Routing is timed for 8192 tokens, 256 experts and 8 choices, and the whole
Flax layer for one token of qwen3-30b in bfloat16.
"""

import argparse
import functools
import math
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, PyTree

from benchmarks.markdown import markdown_table
from moe_jax import Experts, MoE, Routing, route
from moe_jax.backends import mosaic
from moe_jax.bench.cases import SHAPES, TOLERANCE, Case
from moe_jax.bench.layer import normal
from moe_jax.bench.output import end_on_ctrl_c, output_argument
from moe_jax.bench.results import Measurement, describe, versions
from moe_jax.bench.timing import Step, microseconds, rotated, with_few_outputs
from moe_jax.device import device_of

_TOKENS, _EXPERTS, _TOP_K = 8192, 256, 8
_ROTATIONS = 16  # Their 128 MiB of logits do not fit in L2.
_RULES: dict[str, dict[str, Any]] = {
    "softmax": {},
    "deepseek": {"score": "sigmoid", "num_groups": 8, "top_groups": 4, "scale": 2.5},
}
_LAYER = Case(SHAPES["qwen3-30b"], tokens=1)


class Job(NamedTuple):
    """A step, its inputs, and the error of its outputs for the weights and one batch."""

    step: Step
    weights: PyTree
    batches: Sequence[PyTree]
    error: Callable[[PyTree, PyTree, PyTree], float]
    tolerance: float


def _relative_error(actual: Any, expected: np.ndarray) -> float:
    difference = np.asarray(actual, np.float64) - expected
    return float(np.linalg.norm(difference) / np.linalg.norm(expected))


def _route(rule: str, backend: str, bias: Array | None, logits: Float[Array, "T E"]) -> Routing:
    return route(logits, _TOP_K, bias=bias, backend=backend, **_RULES[rule])


def _route_and_sort(rule: str, bias: Array | None, logits: Float[Array, "T E"]) -> PyTree:
    """The sort reads only the experts' shapes, which are DeepSeek-V3's."""
    routing = _route(rule, "mosaic", bias, logits)
    shapes = (_EXPERTS, 2, 2048, 7168), (_EXPERTS, 7168, 2048)
    experts = Experts(*(jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in shapes))
    return routing, mosaic.load().steps.sort(routing.ids, experts)


def _route_in_numpy(logits: np.ndarray, bias: np.ndarray | None, top_k: int) -> Routing:
    """The softmax rule, or with a bias DeepSeek's."""
    logits = logits.astype(np.float64)
    if bias is None:
        merit, scores, scale = logits, np.exp(logits), 1
    else:
        rule, scores = _RULES["deepseek"], 1 / (1 + np.exp(-logits))
        groups, scale = (scores + bias).reshape(len(logits), rule["num_groups"], -1), rule["scale"]
        ranks = np.argsort(np.argsort(-np.sort(groups)[..., -2:].sum(-1)))
        merit = np.where(ranks[..., None] < rule["top_groups"], groups, -np.inf)
    ids = np.argsort(-merit.reshape(logits.shape), kind="stable")[:, :top_k]
    chosen = np.take_along_axis(scores, ids, 1)
    return Routing(ids, scale * chosen / chosen.sum(1, keepdims=True))


def _routing_error(routing: Routing, bias: np.ndarray | None, logits: np.ndarray) -> float:
    """Float64 may settle a near-tie the other way, but in no more than one token of 1000."""
    expected = _route_in_numpy(logits, bias, _TOP_K)
    agrees = (routing.ids == expected.ids).all(1)
    if agrees.mean() < 0.999:
        return math.inf
    return _relative_error(routing.weights[agrees], expected.weights[agrees])


def _sorted_error(outputs: PyTree, bias: np.ndarray | None, logits: np.ndarray) -> float:
    routing, order = outputs
    if not np.array_equal(order.row_slots, np.argsort(routing.ids.ravel(), kind="stable")):
        return math.inf
    return _routing_error(routing, bias, logits)


def _layer_error(y: np.ndarray, state: PyTree, x: np.ndarray) -> float:
    x = x.astype(np.float32)
    router, w13, w2 = (state[name].get_value() for name in ("router", "w13", "w2"))
    routing = _route_in_numpy(x @ router.astype(np.float32).T, None, _LAYER.shape.top_k)
    expected = np.zeros(x.shape)
    for expert, weight in zip(routing.ids[0], routing.weights[0], strict=True):
        gate, up = w13[expert].astype(np.float32) @ x[0]
        expected += weight * (w2[expert].astype(np.float32) @ (gate / (1 + np.exp(-gate)) * up))
    return _relative_error(y, expected)


def _routing_jobs() -> dict[str, Job]:
    rng = np.random.default_rng(0)
    logits = jax.device_put(list(rng.standard_normal((_ROTATIONS, _TOKENS, _EXPERTS), np.float32)))
    biases = {"softmax": None, "deepseek": jnp.asarray(rng.normal(0, 0.05, _EXPERTS), jnp.float32)}
    jobs = {}
    for rule, bias in biases.items():
        for backend in ("mosaic", "xla"):
            step = functools.partial(_route, rule, backend)
            jobs[f"route, {rule}, {backend}"] = Job(step, bias, logits, _routing_error, 1e-6)
        step = functools.partial(_route_and_sort, rule)
        jobs[f"route and sort, {rule}"] = Job(step, bias, logits, _sorted_error, 1e-6)
    return jobs


def _layer_job() -> Job:
    _, hidden, inner, experts, top_k = _LAYER.shape
    graph, shapes = nnx.split(
        nnx.eval_shape(
            lambda: MoE(hidden, inner, experts, top_k, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
        )
    )

    @jax.jit
    def draw() -> tuple[PyTree, list[Array]]:
        state = jax.tree.map(lambda w: normal(w.size, w.shape, "bf16", fan_in=w.shape[-1]), shapes)
        return state, list(normal(0, (_LAYER.rotations, 1, hidden), "bf16"))

    def step(state: PyTree, x: Float[Array, "1 H"]) -> Float[Array, "1 H"]:
        return nnx.merge(graph, state)(x)

    return Job(step, *draw(), _layer_error, TOLERANCE["bf16"])


def _compile(job: Job) -> Callable[[], list[PyTree]]:
    run = with_few_outputs(rotated(jax.jit(job.step)))
    program = jax.jit(run).lower(job.weights, job.batches).compile()
    return functools.partial(program, job.weights, job.batches)


def _measure(job: Job, launch: Callable[[], list[PyTree]]) -> Measurement:
    error = job.error(*jax.device_get((launch()[-1], job.weights, job.batches[-1])))
    if not error <= job.tolerance:
        raise ArithmeticError(f"relative L2 error {error:.3g} exceeds {job.tolerance}")
    return Measurement(round(microseconds(launch) / len(job.batches), 2), error)


def _is_own(document: dict[str, Any]) -> bool:
    """A comparison's results have the same keys, but their rows have no names."""
    match document:
        case {"device": _, "versions": _, "measurements": [{"name": _}, *_]}:
            return True
    return False


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--out", type=output_argument(_is_own), help="a JSON file for the results")
    args = parser.parse_args(argv)
    device = device_of(jnp.zeros(()))
    if obstacle := mosaic.device_obstacle(device):
        parser.error(f"this {obstacle}")

    # All compiling ends before any timing starts, since it may use the device.
    with ThreadPoolExecutor() as pool:
        layer, jobs = pool.submit(_layer_job), _routing_jobs()
        launches = {name: pool.submit(_compile, job) for name, job in jobs.items()}
        name = f"layer, {_LAYER}"
        jobs[name] = layer.result()
        launches[name] = pool.submit(_compile, jobs[name])
    found = {}
    for name, job in jobs.items():
        try:
            found[name] = _measure(job, launches[name].result())
        except Exception as error:
            found[name] = Measurement(failure=describe(error))

    if args.out:
        rows = [{"name": name, **figures._asdict()} for name, figures in found.items()]
        document = {"device": device.kind, "versions": versions(), "measurements": rows}
        args.out.save(document)
    cells = [[name, one.failure or f"{one.microseconds:.1f}"] for name, one in found.items()]
    print(markdown_table(["Step", "µs"], cells))
    return int(any(one.failure for one in found.values()))


if __name__ == "__main__":
    end_on_ctrl_c()
    sys.exit(main())
