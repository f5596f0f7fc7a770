"""The jobs that trainers run, each written as its user would write it."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, PyTree

from moe_jax import Experts, MoE, Routing, fused_moe
from moe_jax.bench.cases import Shape
from moe_jax.bench.layer import Batch, normal, with_gradients
from moe_jax.quant.trained import FP8_BACKWARD

LAYERS, MICRO_BATCHES = 4, 8
NO_ZERO_FILL = "--xla_gpu_enable_dus_accumulator_zero_init_elimination=true"


class Job(NamedTuple):
    """One row of the table.

    Attributes:
        over: the job whose time it is divided by.
        weights(shape): draws what `step` is given first.
        step(shape, backend, weights, batch): the timed work.
        calls: how many passes through a layer that is.
        xla_flags: what its user would add to XLA_FLAGS.
        tolerance: its relative distance from itself on `xla`. Both sides are in bf16.
        checked_by: a step to run there in place of its own.
    """

    over: str | None
    weights: Callable[[Shape], PyTree]
    step: Callable[[Shape, str, PyTree, Batch], PyTree]
    backward: bool = True
    calls: int = 1
    xla_flags: str = ""
    tolerance: float = 3e-2
    checked_by: Callable[[Shape, str, PyTree, Batch], PyTree] | None = None


def random_experts(shape: Shape, seed: int = 0, dtype: str = "bf16") -> Experts:
    _, hidden, inner, count, _ = shape
    return Experts(
        normal(seed, (count, 2, inner, hidden), dtype, fan_in=hidden),
        normal(seed + 1, (count, hidden, inner), dtype, fan_in=inner),
    )


def _in_out(shape: Shape, *, pair: bool) -> Experts:
    _, hidden, inner, count, _ = shape
    gate, up = (normal(seed, (count, hidden, inner), "bf16", fan_in=hidden) for seed in (0, 4))
    down = normal(1, (count, inner, hidden), "bf16", fan_in=inner)
    return Experts((gate, up) if pair else jnp.concatenate([gate, up], 2), down, layout="in_out")


def _stack(shape: Shape) -> Experts:
    return jax.lax.map(functools.partial(random_experts, shape), 10 * jnp.arange(LAYERS))


def _layers(shape: Shape) -> list[Experts]:
    stack = _stack(shape)
    return [Experts(w13, w2) for w13, w2 in zip(stack.w13, stack.w2, strict=True)]


def bare(_: Shape, backend: str, experts: Experts, batch: Batch, **options: Any) -> PyTree:
    return with_gradients(functools.partial(fused_moe, backend=backend, **options), experts, batch)


def _deep(_: Shape, backend: str, layers: Experts | list[Experts], batch: Batch) -> PyTree:
    def model(x: Array, routing: Routing, layers: Experts | list[Experts]) -> Array:
        def block(x: Array, experts: Experts) -> Array:
            return x + fused_moe(x, routing, experts, backend=backend)

        if backend == "xla":  # The check would otherwise not fit the card beside what it checks.
            block = jax.checkpoint(block)
        if isinstance(layers, list):
            return functools.reduce(block, layers, x)
        return jax.lax.scan(lambda x, experts: (block(x, experts), None), x, layers)[0]

    return with_gradients(model, layers, batch)


def _layer(shape: Shape, backend: str, params: dict[str, Array], scheme: str | None = None) -> MoE:
    settings = {"dtype": jnp.bfloat16, "param_dtype": params["w2"].dtype, "backend": backend}
    layer = nnx.eval_shape(lambda: MoE(*shape[1:], **settings, scheme=scheme, rngs=nnx.Rngs(0)))
    nnx.update(layer, params)
    return layer


def _params(shape: Shape, dtype: str) -> dict[str, Array]:
    experts = random_experts(shape, dtype=dtype)
    router = normal(5, (shape.experts, shape.hidden), dtype, fan_in=shape.hidden)
    return {"router": router, "w13": experts.w13, "w2": experts.w2}


def _train(layer: MoE, x: Array) -> tuple[Any, Callable[..., Any]]:
    """The output and the losses, and what pulls them back to the parameters and x."""
    graph, params, rest = nnx.split(layer, nnx.Param, ...)

    def forward(params: dict[str, Array], x: Array) -> tuple[Array, Array]:
        y, aux = nnx.merge(graph, params, rest)(x, return_aux=True)
        return y, 0.01 * aux.balance_loss + 0.001 * aux.z_loss

    return jax.vjp(forward, nnx.to_pure_dict(params), x)


def _flax(shape: Shape, backend: str, params: dict[str, Array], batch: Batch) -> PyTree:
    outputs, pull_back = _train(_layer(shape, backend, params), batch.x)
    return outputs, pull_back((batch.dy, jnp.float32(1)))


def _accumulated(
    shape: Shape, backend: str, params: dict[str, Array], batch: Batch, scheme: str | None = None
) -> PyTree:
    layer = _layer(shape, backend, params, scheme).prepared()
    cotangents = batch.dy, jnp.float32(1)
    (y, _), pull_back = _train(layer, batch.x)
    gradients, dx = pull_back(cotangents)
    sums = jax.tree.map(jax.new_ref, gradients)

    def micro_batch(index: Array, _: Any) -> tuple[Array, Array]:
        # Rolled, the tokens choose other experts.
        (y, _), pull_back = _train(layer, jnp.roll(batch.x, index, axis=1))
        _, dx = pull_back.with_refs(sums, jax.ad.GradValue())(cotangents)
        return y, dx

    last = jax.lax.fori_loop(1, MICRO_BATCHES, micro_batch, (y, dx))
    return last, jax.tree.map(jax.freeze, sums)


_PAIR, _JOINED = (functools.partial(_in_out, pair=pair) for pair in (True, False))
_BF16, _FLOAT32 = (functools.partial(_params, dtype=dtype) for dtype in ("bf16", "fp32"))
_MISH = functools.partial(bare, activation=jax.nn.mish)
_SUMS = "Flax, float32 sums of micro-batches"

# By name and tokens.
JOBS = {
    ("bare, training", 8192): Job(None, random_experts, bare),
    ("bare, forward", 8192): Job(None, random_experts, bare, backward=False),
    ("bare, forward", 16): Job(None, random_experts, bare, backward=False),
    ("Flax, bf16 parameters", 8192): Job("bare, training", _BF16, _flax),
    ("Flax, float32 parameters", 8192): Job("bare, training", _FLOAT32, _flax),
    (_SUMS, 8192): Job("bare, training", _FLOAT32, _accumulated, calls=MICRO_BATCHES),
    ("in_out pair, training", 8192): Job("bare, training", _PAIR, bare),
    ("in_out joined, training", 8192): Job("bare, training", _JOINED, bare),
    ("in_out pair, forward", 16): Job("bare, forward", _PAIR, bare, backward=False),
    ("in_out joined, forward", 16): Job("bare, forward", _JOINED, bare, backward=False),
    ("mish, forward", 8192): Job("bare, forward", random_experts, _MISH, backward=False),
    ("mish, training", 8192): Job("bare, training", random_experts, _MISH),
    # These come last, when few other processes still hold a part of the card's memory.
    ("scan, training", 8192): Job("unrolled, training", _stack, _deep, calls=LAYERS),
    ("scan with no zero fill, training", 8192): Job(
        "unrolled, training", _stack, _deep, calls=LAYERS, xla_flags=NO_ZERO_FILL
    ),
    ("unrolled, training", 8192): Job(None, _layers, _deep, calls=LAYERS),
}


def _through(scheme: str, **check: Any) -> tuple[tuple[str, int], Job]:
    step = functools.partial(_accumulated, scheme=scheme)
    return (f"micro-batches in {scheme}", 8192), Job(
        _SUMS, _FLOAT32, step, calls=MICRO_BATCHES, **check
    )


# The same micro-batches, through weights that are rounded once for all of them. fp8 is held to the
# gradients of the layer that rounds nothing.
SCHEME_JOBS = dict(
    [
        ((_SUMS, 8192), JOBS[_SUMS, 8192]),
        *(_through(name, tolerance=0.1, checked_by=_accumulated) for name in FP8_BACKWARD),
        _through("int4_w4a16"),
    ]
)
