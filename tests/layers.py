"""Random layers whose outputs are of order 1, and ways to run and compare them."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from moe_jax import Activation, Experts, Routing, fused_moe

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
    named = {"y": y, "x": dx, "weights": dweights, **vars(dexperts)}
    return {name: array for name, array in named.items() if array is not None}


def relative_error(actual, expected):
    actual, expected = (np.asarray(array).astype(np.float64) for array in (actual, expected))
    assert actual.shape == expected.shape
    gap = np.linalg.norm((actual - expected).ravel())
    return 0.0 if gap == 0 else gap / max(np.linalg.norm(expected.ravel()), 1e-300)


def assert_close(actual, expected, tolerance):
    """Every array of one tree is within a relative L2 error of its twin in the other."""
    errors = jax.tree.map(relative_error, actual, expected)
    assert all(error <= tolerance for error in jax.tree.leaves(errors)), errors


def assert_conforms(layer, **options):
    """The output and all gradients are the float32 reference's, in the inputs' dtypes."""
    actual = with_gradients(layer, **options)
    expected = with_gradients(in_float32(layer), **options | {"backend": "reference", "fuse": True})
    assert_close(actual, expected, TOLERANCE[layer.x.dtype.name])
    assert actual["y"].dtype == actual["x"].dtype == layer.x.dtype
    assert actual["w2"].dtype == layer.experts.w2.dtype
    return actual
