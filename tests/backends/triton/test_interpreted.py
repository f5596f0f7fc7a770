"""The whole backend on small cases, with its kernels in Triton's interpreter.

The interpreter has no bfloat16, and takes about 50 ms for a program.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from moe_jax import (
    Activation,
    choose_backend,
    fused_moe,
    grouped_matmul,
    make_plan,
    quantize,
)
from moe_jax.backends.base import Order
from moe_jax.backends.triton import load
from moe_jax.formula import OPERATIONS, formula_of
from tests.adapters import random_lora, with_lora_gradients
from tests.backends.test_quantized import quantized, uneven_layer
from tests.backends.triton.without_gpu import interpreting
from tests.cards import on_card
from tests.layers import (
    ACTIVATIONS,
    assert_close,
    assert_conforms,
    normal,
    random_layer,
    with_frozen_experts,
)

pytestmark = pytest.mark.triton


@pytest.fixture(autouse=True, scope="module")
def interpreted():
    with interpreting(), on_card("NVIDIA H100", sms=1):
        yield


@pytest.mark.parametrize(("slots", "experts"), [(1, 1), (300, 7), (9000, 2)])
def test_the_sort_gives_the_plan(slots, experts):
    from moe_jax.backends.triton.sort import sort_slots

    ids = np.random.default_rng(0).integers(-1, experts + 1, (slots, 1), np.int32)

    order = jax.jit(sort_slots, static_argnums=1)(ids, experts)

    plan = jax.jit(make_plan, static_argnums=1)(ids, experts)
    np.testing.assert_array_equal(order.row_slots, plan.row_slots)
    np.testing.assert_array_equal(order.slot_rows, plan.slot_rows)
    np.testing.assert_array_equal(order.bounds, np.cumsum([0, *plan.counts]))


@pytest.mark.parametrize(
    ("shape", "activation", "options"),
    [
        ((11, 136, 41, 3, 2), "silu", {}),
        ((110, 24, 72, 2, 2), "plain_gelu", {"weight_on_input": True, "combine": False}),
    ],
    ids=["short", "tall"],
)
def test_both_passes_with_biases_and_skipped_slots(shape, activation, options):
    activation = ACTIVATIONS[activation]
    layer = random_layer(*shape, dtype="float16", gated=activation.gated, bias=True)
    layer.routing.ids[:2] = [[-1, 1], [7, -1]]
    layer.x[1] = layer.routing.weights[1] = np.nan
    assert_conforms(layer, backend="triton", activation=activation, **options)


@pytest.mark.parametrize(
    "name", ["gelu_tanh", "relu2", "gpt_oss", "clamp_after", "clamp_before", "softcaps"]
)
def test_activations_and_their_slopes(name):
    layer = random_layer(9, 8, 16, 1, 1)
    assert_conforms(layer, backend="triton", activation=ACTIVATIONS[name], weight_on_input=True)


def every_operation(h):
    smooth = jnp.tanh(h) * jax.nn.sigmoid(h) + jax.lax.erf(h) - jnp.sin(h) / (2 + jnp.cos(h))
    bent = jnp.minimum(jnp.maximum(h, -0.5), 1.0) + jnp.log(1 + jnp.exp(h))
    return jnp.where(h < 0.25, smooth, bent) + jnp.sqrt(1 + jnp.abs(h)) * (h <= 1)


def test_every_operation_of_a_formula():
    assert {term.operation for term in formula_of(every_operation).terms} >= set(OPERATIONS)
    layer = random_layer(9, 8, 16, 1, 1, gated=False)
    assert_conforms(layer, backend="triton", activation=Activation(every_operation, gated=False))


@pytest.mark.parametrize("form", ["pair", "in_out", "in_out pair"])
def test_a_trainers_forms(form):
    layer = random_layer(11, 24, 136, 2, 1, dtype="float16")
    assert_conforms(layer, form, backend="triton")


@pytest.mark.parametrize("transpose", [False, True])
def test_float32_gradients_are_added_to_a_pair_of_sums(transpose):
    rows, source = normal(0, (5, 2 * 136), "float16"), normal(1, (5, 72), "float16")
    order = Order(np.int32([3, 0, 4, 1, 2]), None, np.int32([0, 0, 5]), None)
    terms = np.split(rows.astype(float).T @ source[order.row_slots].astype(float), 2)
    terms = [term.T if transpose else term for term in terms]
    sums = [normal(seed, (2, *terms[0].shape)) for seed in (2, 3)]

    got = jax.jit(load().steps.wgrad, static_argnums=3)(rows, source, order, transpose, sums)

    assert_close(
        got, [it + np.stack([0 * term, term]) for it, term in zip(sums, terms, strict=True)], 2e-7
    )


@pytest.mark.parametrize(
    ("scheme", "settings"),
    [
        ("fp8_block", {}),
        ("int8_channel", {}),
        ("int8_w8a16", {}),
        ("int4_w4a16", {"group_size": 32, "zero_points": True}),
        ("mxfp4", {}),
        ("nvfp4", {}),
        ("int4_w4a8", {}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_quantised_weights(scheme, settings):
    x, routing, experts = random_layer(30, 136, 72, 2, 1)
    experts.w13[:, 1] *= 4  # Gate and up must not share a scale.
    experts = quantize(experts, scheme, **settings)

    got = fused_moe(x, routing, experts, backend="triton")

    assert_close(got, fused_moe(x, routing, experts, backend="reference"), 2e-3)


@pytest.mark.parametrize("name", ["fp8_block", "int8_channel", "int8_w8a16 g64 zeros", "nvfp4"])
def test_quantised_matrices_are_read_along_their_rows(name):
    w13 = quantized(uneven_layer(1, 136, 136, 2, 1), name).experts.w13
    rows, bounds = normal(0, (5, 2 * 136)), np.int32([0, 2, 5])
    settings = {"transpose_rhs": False, "dtype": rows.dtype, "precision": "highest"}

    got = jax.jit(functools.partial(load().matmul, **settings))(rows, w13, bounds)

    dense = np.asarray(w13.to_dense()).reshape(2, -1, 136)
    assert_close([got[:2], got[2:]], [rows[:2] @ dense[0], rows[2:] @ dense[1]], 1e-6)


def test_gradients_pass_straight_through_the_rounding_of_rows():
    x, routing, experts = quantized(random_layer(9, 72, 40, 2, 1), "fp8_tensor")
    routing.ids[1] = -1

    run = functools.partial(with_frozen_experts, x, routing, experts, normal(7, x.shape))

    assert_close(run(backend="triton"), run(backend="xla"), 1e-5)


@pytest.mark.parametrize(("scheme", "adapters"), [(None, 3), ("fp8_channel", None)])
def test_lora_joins_the_gemms(scheme, adapters):
    layer = random_layer(9, 24, 40, 2, 1)
    lora = random_lora(layer.experts, (20, 3), own=True, adapters=adapters)
    ids = np.arange(9, dtype=np.int32) % 4 - 1 if adapters else None
    layer = quantized(layer, scheme) if scheme else layer
    assert "unfused" not in choose_backend(*layer[::2], backend="triton", lora=lora).reason

    got = with_lora_gradients(fused_moe, layer, lora, ids, backend="triton")

    assert_close(got, with_lora_gradients(fused_moe, layer, lora, ids, backend="reference"), 1e-5)


def test_loras_gradients_are_summed_over_a_mesh():
    layer = random_layer(6, 24, 40, 2, 1)
    lora = random_lora(layer.experts, 3)
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], ["data"])

    with jax.set_mesh(mesh):
        got = with_lora_gradients(fused_moe, layer, lora, backend="triton")

    assert_close(got, with_lora_gradients(fused_moe, layer, lora, backend="reference"), 1e-5)


def test_a_group_of_several_bands_between_rows_of_no_group():
    sizes = np.array([5, 25 * 128 + 3, 0, 9])
    lhs, rhs = normal(0, (sizes.sum() + 4, 8)), normal(1, (3, 8, 72))

    got = grouped_matmul(lhs, rhs, sizes, group_offset=1, backend="triton")

    expected = np.zeros((len(lhs), 72))
    expected[5:-13], expected[-13:-4] = lhs[5:-13] @ rhs[0], lhs[-13:-4] @ rhs[2]
    assert_close(got, expected, 1e-5)
