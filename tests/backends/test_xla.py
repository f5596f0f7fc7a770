"""The XLA backend's costs follow T·k, not E."""

import jax
import pytest

from moe_jax import fused_moe, quantize
from tests.layers import random_layer, with_gradients


def forward(layer):
    return fused_moe(*layer, backend="xla")


def training(layer):
    return with_gradients(layer, backend="xla")


def multiply_adds(jaxpr):
    """Of all matrix products in a program, with each loop's trip count."""
    total = 0
    for equation in jaxpr.eqns:
        if equation.primitive.name == "dot_general":
            ((summed,), _), _ = equation.params["dimension_numbers"]
            total += equation.outvars[0].aval.size * equation.invars[0].aval.shape[summed]
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            total += multiply_adds(inner) * equation.params.get("length", 1)
    return total


@pytest.mark.parametrize("function", [forward, training])
def test_scratch_does_not_grow_with_the_experts(function):
    def scratch(experts):
        compiled = jax.jit(function).lower(random_layer(512, 128, 64, experts, 2)).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert scratch(64) < 1.5 * scratch(8)


def test_one_token_copies_no_stack_of_fp8_experts():
    x, routing, experts = random_layer(1, 128, 128, 64, 2)
    experts = jax.eval_shape(lambda experts: quantize(experts, "fp8_block"), experts)
    compiled = jax.jit(forward).lower((x, routing, experts)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < experts.w2.data.size / 2


@pytest.mark.parametrize("experts", [2, 8, 60, 2048])
def test_work_is_at_most_twice_the_useful_work(experts):
    useful = 512 * 2 * 3 * 24 * 16
    jaxpr = jax.make_jaxpr(forward)(random_layer(512, 24, 16, experts, 2)).jaxpr
    assert useful <= multiply_adds(jaxpr) <= 2 * useful
