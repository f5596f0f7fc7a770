"""Weights as trainers keep them, float32 parameters and activations of one's own, everywhere."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from moe_jax import (
    Activation,
    Experts,
    choose_backend,
    fused_moe,
    grouped_matmul,
    grouped_mlp,
    quantize,
)
from tests.backends.triton.marks import on_triton
from tests.layers import (
    FORMS,
    TOLERANCE,
    assert_close,
    assert_conforms,
    experts_in_form,
    in_float32,
    normal,
    on_gpu,
    random_layer,
    relative_error,
    summed_gradients,
    with_gradients,
)
from tests.stand_in import STAND_IN

KERNELS = [on_gpu("mosaic", "bfloat16"), on_triton("triton", "bfloat16")]
on_kernels = pytest.mark.parametrize(("backend", "dtype"), KERNELS)
backends = pytest.mark.parametrize(
    ("backend", "dtype"), [("xla", "float32"), (STAND_IN, "float32"), *KERNELS]
)


def staircase(h):
    """No epilogue has a floor."""
    return h * jnp.tanh(h) + jnp.floor(h / 100 + 0.5)


def with_masters(layer):
    return layer._replace(experts=in_float32(layer.experts))


@backends
@pytest.mark.parametrize(
    ("form", "options"),
    [
        ("pair", {}),
        ("in_out", {"weight_on_input": True, "combine": False}),
        ("in_out pair", {}),
        ("in_out parts", {"fuse": False}),
        ("in_out pair", {"fuse": False}),
    ],
    ids=str,
)
def test_each_form_and_its_gradients(backend, dtype, form, options):
    layer = random_layer(37, 136, 72, dtype=dtype, bias=True)
    layer.routing.ids[::5, 0] = -1
    assert_conforms(layer, form, backend=backend, **options)


@pytest.mark.parametrize(("backend", "dtype"), [("reference", "float32"), *KERNELS])
def test_one_token_of_ungated_experts_as_inputs_by_outputs(backend, dtype):
    layer = random_layer(1, 328, 200, dtype=dtype, gated=False)
    assert_conforms(layer, "in_out", backend=backend, activation=Activation(gated=False))


@on_kernels
@pytest.mark.parametrize("form", ["pair", "in_out"])
def test_tall_tiles_of_each_form_with_float32_parameters(backend, dtype, form):
    layer = with_masters(random_layer(1500, 456, 328, 3, 2, dtype=dtype))
    layer.routing.ids[layer.routing.ids == 1] = -1
    grads = assert_conforms(layer, form, backend=backend)
    assert not np.asarray(grads["w2"][1]).any()


@on_kernels
@pytest.mark.parametrize("fuse", [True, False])
def test_float32_parameters_get_gradients_that_were_never_rounded(backend, dtype, fuse):
    layer = random_layer(37, 136, 72, dtype=dtype)
    narrow, wide = (
        with_gradients(it, backend=backend, fuse=fuse) for it in (layer, with_masters(layer))
    )
    for name in ("w13", "w2"):
        assert_close(wide[name].astype(dtype), narrow[name], 0)
        assert relative_error(wide[name], narrow[name]) > 1e-3


@backends
@pytest.mark.parametrize("form", [None, "in_out pair"])
def test_micro_batches_are_summed_in_refs(backend, dtype, form):
    layer = with_masters(random_layer(150, 264, 136, 4, 2, dtype=dtype))
    layer.routing.ids[layer.routing.ids == 1] = -1
    layer = layer._replace(experts=experts_in_form(layer.experts, form)) if form else layer

    sums = summed_gradients(layer, 3, "silu", backend, start=1.0)

    once = with_gradients(layer, backend=backend)
    expected = jax.tree.map(lambda grad: 1 + 3 * grad, (once["w13"], once["w2"]))
    assert_close((sums.w13, sums.w2), expected, 1e-6)


@on_kernels
def test_a_sum_is_counted_once_under_vmap_and_for_weights_used_twice(backend, dtype):
    x, routing, experts = with_masters(random_layer(16, dtype=dtype))

    def loss(experts):
        run = functools.partial(fused_moe, routing=routing, experts=experts, backend=backend)
        return run(run(jax.vmap(run)(np.stack([x, -x])).sum(0))).astype("float32").sum()

    @jax.jit
    def summed(experts):
        sums = jax.tree.map(jax.new_ref, experts)
        jax.vjp(loss, experts)[1].with_refs(sums)(1.0)
        return jax.tree.map(jax.freeze, sums)

    expected = jax.tree.map(np.add, experts, jax.jit(jax.grad(loss))(experts))
    assert_close(summed(experts), expected, 1e-5)


@backends
@pytest.mark.parametrize(
    "activation",
    [
        jax.nn.mish,
        Activation(lambda h: jax.nn.leaky_relu(h) + jnp.sin(h) ** 2, gated=False),
        staircase,
    ],
    ids=["mish", "ungated", "staircase"],
)
def test_an_activation_of_ones_own(backend, dtype, activation):
    layer = random_layer(dtype=dtype, gated=getattr(activation, "gated", True), bias=True)
    assert_conforms(layer, backend=backend, activation=activation)


@pytest.mark.parametrize(("backend", "dtype"), [("xla", "float32"), on_gpu("mosaic", "bfloat16")])
def test_an_activation_of_ones_own_on_block_scaled_experts(backend, dtype):
    x, routing, experts = random_layer(dtype=dtype)
    run = functools.partial(fused_moe, routing=routing, experts=quantize(experts, "fp8_block"))
    got = run(x, backend=backend, activation=lambda h: h * jax.nn.sigmoid(h))
    assert_close(got, run(x, backend=backend), TOLERANCE[dtype])


@pytest.mark.parametrize(
    ("backend", "activation", "reason"),
    [
        ("mosaic", jax.nn.mish, None),
        ("mosaic", staircase, "between the GEMMs, as it uses floor"),
        (STAND_IN, jax.nn.mish, "between the GEMMs"),
        (STAND_IN, Activation(softcaps=(4.0, 25.0)), "between the GEMMs"),
        ("xla", staircase, None),
    ],
)
def test_the_choice_says_where_the_activation_runs(backend, activation, reason):
    x, _, experts = random_layer(dtype="bfloat16")
    choice = choose_backend(x, experts, backend=backend, activation=activation)
    assert reason in choice.reason if reason else "between" not in choice.reason


@pytest.mark.parametrize("form", FORMS)
def test_grouped_mlp_and_quantize_take_each_form(form):
    x, _, experts = random_layer(bias=True)
    given, sizes = experts_in_form(experts, form), np.array([3, 0, 7, 4, 5])
    assert_close(grouped_mlp(x, given, sizes), grouped_mlp(x, experts, sizes), 1e-6)
    assert_close(quantize(given, "int8_channel"), quantize(experts, "int8_channel"), 0)


def test_a_pair_of_quantised_matrices():
    x, routing, experts = random_layer()
    joined = quantize(experts, "int4_w4a16")
    pair = tuple(jax.tree.map(lambda leaf, i=i: leaf[:, i], joined.w13) for i in (0, 1))
    got = fused_moe(x, routing, dataclasses.replace(joined, w13=pair))
    assert_close(got, fused_moe(x, routing, joined), 0)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [3, 700])
def test_mosaic_gives_a_grouped_matmul_in_float32(rows):
    lhs, rhs = normal(0, (rows, 264), "bfloat16"), normal(1, (1, 264, 328), "bfloat16")
    got = grouped_matmul(lhs, rhs, [rows], preferred_element_type="float32", backend="mosaic")
    assert_close(got, lhs.astype(float) @ rhs[0].astype(float), 2e-6)


def test_the_arrays_are_all_that_plain_experts_hold():
    assert list(vars(random_layer().experts)) == ["w13", "w2", "b13", "b2"]


x, routing, experts = random_layer(bias=True)
gate, up = experts.w13[:, 0], experts.w13[:, 1]


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"layout": "io"}, {}, "layout='io' must be 'out_in' or 'in_out'"),
        ({"layout": "in_out"}, {}, r"need \[..., 16\]. Do they lie as layout='out_in'"),
        ({"w2": experts.w2.mT}, {}, r"need \[..., 16\]. Do they lie as layout='in_out'"),
        ({"w2": experts.w2.mT, "layout": "in_out"}, {}, r"w13 has shape .*\(5, 24, 32\)"),
        ({"w13": (gate, up[:, :8])}, {}, r"gate is float32\[5, 16, 24\] and its up is .*8, 24\]"),
        ({"w13": (gate, up.astype("float16"))}, {}, "its up is float16"),
        ({"w13": (gate, up, up)}, {}, r"an array or a pair \(gate, up\) of them, not tuple"),
        ({"w13": (gate.mT, up.mT)}, {}, r"Each of w13 has shape \(5, 24, 16\)"),
        ({"w13": (gate, up)}, {"activation": Activation(gated=False)}, "is a pair.*gated=False"),
        ({"w2": (gate, up)}, {}, "w2 must be an array, not tuple"),
        ({}, {"activation": lambda h: h[..., ::2]}, r"elementwise.*makes float32\[2, 2\]"),
        ({}, {"activation": lambda h: h > 0}, r"elementwise.*makes bool"),
    ],
)
def test_a_wrong_form_is_refused(changes, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fused_moe(x, routing, dataclasses.replace(experts, **changes), **options)


def test_quantised_matrices_have_no_other_layout():
    rounded = quantize(experts, "int8_channel")
    with pytest.raises(ValueError, match="a layout of their own"):
        fused_moe(x, routing, Experts(rounded.w13, rounded.w2, layout="in_out"))


def test_an_activation_with_a_parameter_is_refused():
    def loss(slope):
        return fused_moe(x, routing, experts, activation=lambda h: slope * h).sum()

    with pytest.raises(ValueError, match="closes over a traced array"):
        jax.grad(loss)(0.5)
