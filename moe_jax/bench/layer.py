"""The timed work: x, ids and weights in and y out, by `fused_moe` or by `lax.ragged_dot`."""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from moe_jax import Experts, Routing, Tiling, choose_backend, fused_moe, quantize
from moe_jax.bench.cases import DTYPES, TOLERANCE, Case, Shape
from moe_jax.bench.choices import choices
from moe_jax.bench.timing import seconds_for
from moe_jax.bench.trial import Work
from moe_jax.experts import as_dense

RAGGED_DOT = "lax.ragged_dot"

Layer = Callable[[Array, Routing, Experts], Array]


class Batch(NamedTuple):
    x: Float[Array, "T H"]
    routing: Routing
    dy: Float[Array, "T H"] | None  # None if only the forward pass is timed.


def fused_moe_work(case: Case, backend: str, tiles: Tiling | None = None) -> Work:
    """Raises at once if the routing does not fit the case, or the backend cannot do it."""
    chosen = choose_backend(*abstract_inputs(case), backend=backend)
    return _work(case, functools.partial(fused_moe, backend=backend, tiles=tiles), chosen.name)


def abstract_inputs(case: Case) -> tuple[Float[Array, "T H"], Experts]:
    """The shapes and dtypes of x and the experts."""
    experts, batches = map(jax.eval_shape, _draws(case))
    return batches[0].x, experts


def ragged_dot_work(case: Case) -> Work:
    return _work(case, _ragged_dot_layer, RAGGED_DOT)


def normal(seed: int, shape: tuple[int, ...], dtype: str, *, fan_in: int = 1) -> Array:
    """Drawn in float32 and then rounded: a draw in bfloat16 has few distinct values."""
    flat = jax.random.normal(jax.random.key(seed), [math.prod(shape)])  # Compiles 6 times faster.
    return (flat * fan_in**-0.5).astype(DTYPES[dtype]).reshape(shape)


def _work(case: Case, layer: Layer, config: str) -> Work:
    reference = functools.partial(fused_moe, backend="reference")
    return Work(
        *_draws(case),
        step=functools.partial(with_gradients, layer),
        reference=functools.partial(with_gradients, reference),
        tolerance=TOLERANCE[case.scheme],
        config=config,
        seconds=seconds_for(case.tokens),
    )


def _draws(case: Case) -> tuple[Callable[[], Experts], Callable[[], list[Batch]]]:
    """Cases with the same inputs get the very same functions, and so share their programs."""
    plain = dataclasses.replace(case, scheme=case.dtype)
    return _bound(_experts, case.shape, case.scheme), _bound(_batches, plain)


@functools.cache
def _bound(function: Callable[..., PyTree], *args: Hashable) -> Callable[[], PyTree]:
    return functools.partial(function, *args)


def _experts(shape: Shape, scheme: str) -> Experts:
    _, hidden, inner, count, _ = shape
    if scheme not in DTYPES:
        return quantize(_experts(shape, "bf16"), scheme)
    return Experts(
        normal(0, (count, 2, inner, hidden), scheme, fan_in=hidden),
        normal(1, (count, hidden, inner), scheme, fan_in=inner),
    )


def _batches(case: Case) -> list[Batch]:
    xs = normal(2, (case.rotations, case.tokens, case.shape.hidden), case.dtype)
    dy = normal(3, xs.shape[1:], case.dtype) if case.backward else None
    ids, weights = map(jnp.asarray, choices(case))
    return [Batch(xs[i], Routing(ids[i], weights[i]), dy) for i in range(case.rotations)]


def with_gradients(model: Callable[..., Array], parameters: PyTree, batch: Batch) -> PyTree:
    """y and, given dy, the gradients of x, the routing weights and any parameters but codes."""
    x, routing, dy = batch
    if dy is None:
        return model(x, routing, parameters)

    def forward(x: Array, weights: Array, parameters: PyTree = parameters) -> Array:
        return model(x, Routing(routing.ids, weights), parameters)

    trained = () if isinstance(parameters, Experts) and parameters.scheme else (parameters,)
    y, pull_back = jax.vjp(forward, x, routing.weights, *trained)
    return y, pull_back(dy)


def _ragged_dot_layer(
    x: Float[Array, "T H"], routing: Routing, experts: Experts
) -> Float[Array, "T H"]:
    """The layer as JAX alone has it: sort, two ragged products, and a weighted sum."""
    w13, w2 = (as_dense(matrices, x.dtype) for matrices in (experts.w13, experts.w2))
    count, hidden, _ = w2.shape
    tokens, top_k = routing.ids.shape
    order = jnp.argsort(routing.ids.ravel())
    sizes = jnp.bincount(routing.ids.ravel(), length=count)
    w13 = w13.reshape(count, -1, hidden)
    gate, up = jnp.split(jax.lax.ragged_dot(x[order // top_k], w13.mT, sizes), 2, axis=-1)
    rows = jax.lax.ragged_dot(jax.nn.silu(gate) * up, w2.mT, sizes)
    slots = rows[jnp.argsort(order)].reshape(tokens, top_k, hidden)
    return (slots * routing.weights[..., None]).sum(1).astype(x.dtype)
