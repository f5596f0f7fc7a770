"""Quantisation under `grad` and `export`."""

import functools

import jax
import numpy as np
import pytest

from moe_jax import Experts, dequantize, fused_moe, quantize
from tests.layers import normal, random_layer

EXPERTS = Experts(normal(0, (2, 16, 32)), normal(1, (2, 32, 8)))
COTANGENT = Experts(normal(2, (2, 2, 8, 32)), normal(3, (2, 32, 8)))


def gradient(round_trip):
    return jax.vjp(round_trip, EXPERTS)[1](COTANGENT)[0]


def assert_passed_straight_through(gradients):
    np.testing.assert_array_equal(gradients.w13, COTANGENT.w13.reshape(2, 16, 32))
    np.testing.assert_array_equal(gradients.w2, COTANGENT.w2)


@pytest.mark.parametrize("scheme", ["fp8_block", "int4_w4a16", "mxfp4"])
def test_the_gradient_of_a_round_trip_passes_straight_through(scheme):
    def by_method(experts):
        quantized = quantize(experts, scheme)
        return Experts(quantized.w13.to_dense(), quantized.w2.to_dense())

    assert_passed_straight_through(gradient(lambda experts: dequantize(quantize(experts, scheme))))
    assert_passed_straight_through(gradient(jax.jit(by_method)))


@pytest.mark.parametrize("scheme", ["int8_channel", "nvfp4"])
def test_a_gradient_that_cannot_pass_is_refused_unless_it_is_stopped(scheme):
    def across_a_jit(experts):
        return dequantize(jax.jit(functools.partial(quantize, scheme=scheme))(experts))

    def by_hand(experts):
        exact, rounded = dequantize(experts), across_a_jit(experts)
        return jax.tree.map(lambda w, r: w + jax.lax.stop_gradient(r - w), exact, rounded)

    with pytest.raises(TypeError, match="codes cannot carry it"):
        gradient(across_a_jit)
    assert_passed_straight_through(gradient(by_hand))


@pytest.mark.parametrize("scheme", ["int4_w4a16", "nvfp4"])
def test_an_exported_function_takes_quantised_experts(scheme):
    x, routing, experts = random_layer(bias=True)
    layer, run = (x, routing, quantize(experts, scheme)), jax.jit(fused_moe)

    loaded = jax.export.deserialize(jax.export.export(run)(*layer).serialize())

    np.testing.assert_array_equal(loaded.call(*layer), run(*layer))
