"""The reference against a float64 loop over slots, written from the formulas."""

import math

import numpy as np
import pytest

from moe_jax import Experts, Routing, fused_moe
from tests.layers import ACTIVATIONS, Layer, assert_close, normal, random_layer, with_gradients


def sigmoid(z):
    return 1 / (1 + np.exp(-z))


def silu(z):
    return z * sigmoid(z)


def gelu(z):
    return z * (1 + np.vectorize(math.erf)(z / 2**0.5)) / 2


def gelu_tanh(z):
    return z * (1 + np.tanh((2 / np.pi) ** 0.5 * (z + 0.044715 * z**3))) / 2


FORMULAS = {
    "silu": lambda h: silu(h[0]) * h[1],
    "gelu": lambda h: gelu(h[0]) * h[1],
    "gelu_tanh": lambda h: gelu_tanh(h[0]) * h[1],
    "relu2": lambda h: h[0].clip(0) ** 2 * h[1],
    "gpt_oss": lambda h: (
        h[0].clip(max=1.5) * sigmoid(1.702 * h[0].clip(max=1.5)) * (h[1].clip(-1.5, 1.5) + 1)
    ),
    "clamp_after": lambda h: silu(h[0]).clip(max=0.75) * h[1].clip(-0.75, 0.75),
    "clamp_before": lambda h: silu(h[0].clip(max=0.75)) * h[1].clip(-0.75, 0.75),
    "softcaps": lambda h: 0.75 * np.tanh(h[0] / 0.75) * sigmoid(h[0]) * 1.5 * np.tanh(h[1] / 1.5),
    "plain_silu": silu,
    "plain_gelu": gelu,
    "plain_relu2": lambda h: h.clip(0) ** 2,
}


def slot_by_slot(layer, formula, weight_on_input):
    x, routing, experts = layer
    out = np.zeros((*routing.ids.shape, x.shape[1]))
    for (token, choice), e in np.ndenumerate(routing.ids):
        if 0 <= e < len(experts.w2):
            weight = routing.weights[token, choice]
            before, after = (weight, 1) if weight_on_input else (1, weight)
            h = experts.w13[e] @ x[token].astype(np.float64) + experts.b13[e]
            out[token, choice] = (experts.w2[e] @ formula(h * before) + experts.b2[e]) * after
    return out


def awkward_layer(gated=True):
    layer = random_layer(gated=gated, bias=True)
    layer.routing.ids[:3] = [[2, 2, 0], [-1, 5, 1], [-1, -1, -1]]
    return layer


@pytest.mark.parametrize("weight_on_input", [False, True])
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_reference_follows_the_formulas(name, weight_on_input):
    layer = awkward_layer(ACTIVATIONS[name].gated)
    expected = slot_by_slot(layer, FORMULAS[name], weight_on_input)
    options = {"activation": ACTIVATIONS[name], "weight_on_input": weight_on_input}

    assert_close(fused_moe(*layer, **options, backend="reference"), expected.sum(1), 1e-6)
    assert_close(fused_moe(*layer, **options, combine=False, backend="reference"), expected, 1e-6)


@pytest.mark.parametrize("weight_on_input", [False, True])
@pytest.mark.parametrize("name", ["x", "weights", "w13", "w2", "b13", "b2"])
def test_reference_gradients_match_finite_differences(name, weight_on_input):
    layer = awkward_layer()
    arrays = {"x": layer.x, "weights": layer.routing.weights, **vars(layer.experts)}
    dy, direction = normal(8, layer.x.shape), normal(9, arrays[name].shape).astype(np.float64)

    def loss(step):
        x, weights, *experts = (arrays | {name: arrays[name] + step * direction}).values()
        moved = Layer(x, Routing(layer.routing.ids, weights), Experts(*experts))
        return (slot_by_slot(moved, FORMULAS["silu"], weight_on_input).sum(1) * dy).sum()

    grads = with_gradients(layer, dy, backend="reference", weight_on_input=weight_on_input)

    assert_close((grads[name] * direction).sum(), (loss(1e-5) - loss(-1e-5)) / 2e-5, 1e-4)
