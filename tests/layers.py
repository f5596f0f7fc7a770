"""Random layers whose outputs are of order 1, and ways to run and compare them."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from moe_jax import Activation, Experts, Routing, fused_moe
from moe_jax.experts import arrays_of

TOLERANCE = {"float32": 1e-4, "float16": 4e-3, "bfloat16": 2e-2}

ACTIVATIONS = {
    "silu": Activation(),
    "gelu": Activation("gelu"),
    "gelu_tanh": Activation("gelu_tanh"),
    "relu2": Activation("relu2"),
    "gpt_oss": Activation(alpha=1.702, limit=1.5),
    "clamp_after": Activation(limit=0.75),
    "clamp_before": Activation(limit=0.75, clamp="before"),
    "softcaps": Activation(softcaps=(0.75, 1.5)),
    "plain_silu": Activation(gated=False),
    "plain_gelu": Activation("gelu", gated=False),
    "plain_relu2": Activation("relu2", gated=False),
}


_IN_JAX = (
    "relu relu6 elu selu celu leaky_relu softplus squareplus sparse_plus soft_sign mish silu gelu"
)
_IN_JAX += " log_sigmoid hard_silu hard_tanh identity"
OWN_FUNCTIONS = {name: getattr(jax.nn, name) for name in _IN_JAX.split()} | {
    "exact gelu": functools.partial(jax.nn.gelu, approximate=False),
    "snake": lambda h: h + jnp.sin(h) ** 2 + jnp.cos(2 * h) / 4,
    "powers": lambda h: h**3 / 9 + h**2.0 + jnp.abs(h) ** 1.5 + (1 + jnp.square(h)) ** -2,
    "inverse root": lambda h: h * jax.lax.rsqrt(1 + h * h) + jnp.exp2(-jnp.abs(h)),
    "window": lambda h: jnp.where((h > -1) & ~(h >= 2) | (h == 5), h, jnp.sign(h)) * (h != 0),
    "clamp": lambda h: jax.lax.clamp(-1.0, h, 2.0) * jax.lax.stop_gradient(jnp.tanh(h)),
}


class Layer(NamedTuple):
    x: jax.Array
    routing: Routing
    experts: Experts

    def with_ids(self, ids):
        return self._replace(routing=Routing(np.asarray(ids, np.int32), self.routing.weights))


def on_gpu(*values, **keywords):
    return pytest.param(*values, marks=pytest.mark.gpu, **keywords)


def normal(seed, shape, dtype="float32", scale=1.0):
    values = np.random.default_rng(seed).standard_normal(shape, np.float32) * np.float32(scale)
    return values.astype(jnp.dtype(dtype))


def random_layer(
    tokens=19, hidden=24, inner=16, experts=5, k=3, *, dtype="float32", gated=True, bias=False
):
    leading = tokens if isinstance(tokens, tuple) else (tokens,)
    parts = (2,) if gated else ()
    ids = np.argsort(normal(0, (*leading, experts)))[..., :k].astype(np.int32)
    weights = np.random.default_rng(1).uniform(0.2, 1, ids.shape).astype(np.float32)
    arrays = [
        normal(2, (experts, *parts, inner, hidden), dtype, hidden**-0.5),
        normal(3, (experts, hidden, inner), dtype, inner**-0.5),
    ]
    if bias:
        arrays += [normal(4, (experts, *parts, inner), dtype), normal(5, (experts, hidden), dtype)]
    return Layer(normal(6, (*leading, hidden), dtype), Routing(ids, weights), Experts(*arrays))


FORMS = ["pair", "in_out", "in_out pair", "in_out parts"]


def in_form(arrays, form):
    """w13 [E, 2, I, H], w2 and any b13, by name, as a trainer may keep them."""
    w13, w2, b13 = arrays["w13"], arrays["w2"], arrays.get("b13")
    w13 = w13[:, None] if w13.ndim == 3 else w13
    if "in_out" in form:
        w13, w2 = np.swapaxes(w13, 2, 3), np.swapaxes(w2, 1, 2)
    parts = [w13[:, part] for part in range(w13.shape[1])]
    if "pair" in form:
        changed = {"w13": tuple(parts)} | ({} if b13 is None else {"b13": (b13[:, 0], b13[:, 1])})
    else:
        changed = {"w13": np.stack(parts, 2) if "parts" in form else np.concatenate(parts, 2)}
    return arrays | changed | {"w2": w2}


def experts_in_form(experts, form):
    arrays = in_form(arrays_of(jax.device_get(experts)), form)
    return Experts(**arrays, layout="in_out" if "in_out" in form else "out_in")


def in_float32(tree):
    def widen(array):
        return array.astype("float32") if jnp.issubdtype(array.dtype, jnp.floating) else array

    return jax.tree.map(widen, tree)


def with_gradients(layer, dy=None, **options):
    """The output and every gradient, by name, for the cotangent `dy` or a random one."""
    if dy is None:
        shape = jax.eval_shape(lambda layer: fused_moe(*layer, **options), layer).shape
        dy = normal(7, shape, "bfloat16")
    return _with_gradients(layer, dy, tuple(options.items()))


@functools.partial(jax.jit, static_argnums=2)
def _with_gradients(layer, dy, options):
    def run(x, weights, experts):
        return fused_moe(x, Routing(layer.routing.ids, weights), experts, **dict(options))

    y, pull_back = jax.vjp(run, layer.x, layer.routing.weights, layer.experts)
    dx, dweights, dexperts = pull_back(dy.astype(y.dtype))
    named = {"y": y, "x": dx, "weights": dweights, **arrays_of(dexperts)}
    return {name: array for name, array in named.items() if array is not None}


@functools.partial(jax.jit, static_argnames=("backend", "activation"))
def with_frozen_experts(x, routing, experts, dy=None, *, backend, activation="silu"):
    """The output, and the gradients of x and the routing weights. The experts may be quantised."""

    def run(x, weights):
        own = Routing(routing.ids, weights)
        return fused_moe(x, own, experts, backend=backend, activation=activation)

    y, pull_back = jax.vjp(run, x, routing.weights)
    dy = normal(7, y.shape, "bfloat16") if dy is None else dy
    return y, *pull_back(dy.astype(y.dtype))


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def summed_gradients(layer, count, activation, backend, start=0.0):
    """`start` plus `count` times the experts' gradients, summed in refs as the manual shows."""
    x, routing, experts = layer
    sums = jax.tree.map(lambda array: jax.new_ref(jnp.full_like(array, start)), experts)
    run = functools.partial(fused_moe, x, routing, activation=activation, backend=backend)

    def micro_batch(*_):
        y, pull_back = jax.vjp(run, experts)
        pull_back.with_refs(sums)(jnp.zeros_like(y) + normal(7, y.shape, "bfloat16"))

    jax.lax.fori_loop(0, count, micro_batch, None)
    return jax.tree.map(jax.freeze, sums)


def relative_error(actual, expected):
    actual, expected = (np.asarray(array).astype(np.float64) for array in (actual, expected))
    assert actual.shape == expected.shape
    gap = np.linalg.norm((actual - expected).ravel())
    return 0.0 if gap == 0 else gap / max(np.linalg.norm(expected.ravel()), 1e-300)


def assert_close(actual, expected, tolerance):
    """Every array of one tree is within a relative L2 error of its twin in the other."""
    errors = jax.tree.map(relative_error, actual, expected)
    assert all(error <= tolerance for error in jax.tree.leaves(errors)), errors


def assert_conforms(layer, form=None, **options):
    """The output and all gradients are the float32 reference's, in the inputs' dtypes and form."""
    given = layer._replace(experts=experts_in_form(layer.experts, form)) if form else layer
    actual = with_gradients(given, **options)
    expected = with_gradients(in_float32(layer), **options | {"backend": "reference", "fuse": True})
    expected = in_form(jax.device_get(expected), form) if form else expected
    assert_close(actual, expected, TOLERANCE[layer.x.dtype.name])
    assert actual["y"].dtype == actual["x"].dtype == layer.x.dtype
    assert actual["w2"].dtype == layer.experts.w2.dtype
    return actual
