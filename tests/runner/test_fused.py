"""`fused_moe`'s checks, and the choice of backend."""

import dataclasses
import functools
import subprocess
import sys
import types
import warnings

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec

from moe_jax import (
    Activation,
    Backend,
    Routing,
    choose_backend,
    fused_moe,
    grouped_matmul,
    register_backend,
)
from moe_jax.backends.triton.extra import trouble
from moe_jax.device import device_of
from tests import stand_in
from tests.cards import on_card
from tests.layers import (
    assert_close,
    assert_conforms,
    in_float32,
    on_gpu,
    random_layer,
    with_gradients,
)
from tests.parallel.meshes import needs_mosaic

x, routing, experts = LAYER = random_layer(bias=True)
SECOND_BEST = "xla" if trouble() else "triton"


def changed(**arrays):
    return x, routing, dataclasses.replace(experts, **arrays)


def choice_for(layer):
    found = []
    jax.eval_shape(lambda layer: found.append(choose_backend(layer.x, layer.experts)), layer)
    return found[0]


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((x.astype(np.int32), routing, experts), {}, "x is int32; it must be a float"),
        ((x[:, :8], routing, experts), {}, r"\(19, 8\), but the experts need \[..., 24\]"),
        ((x[:5], routing, experts), {}, r"needs both to be \[5, k\]"),
        ((x, Routing(routing.weights, routing.ids), experts), {}, r"Routing\(ids, weights\)"),
        ((x, Routing(routing.ids, routing.weights[:, :2]), experts), {}, r"weights \(19, 2\)"),
        ((x, (routing.ids, routing.weights), experts), {}, "not tuple"),
        ((x, routing, (experts.w13, experts.w2)), {}, "not tuple"),
        (changed(w2=experts.w2.transpose(0, 2, 1)), {}, "lie as layout='in_out' says"),
        (changed(w2=experts.w2.tolist()), {}, "w2 must be an array, not list"),
        (changed(w13=None), {}, "w13 must be an array or a pair .*, not NoneType"),
        (changed(w2=experts.w2[0]), {}, r"must be a non-empty \[E, H, I\]"),
        (changed(b2=experts.b2[0]), {}, r"b2 has shape \(24,\).*\(5, 24\)"),
        (changed(b13=experts.b13[:, 0]), {}, r"b13 has shape \(5, 16\)"),
        (changed(w2=experts.w2.astype("float8_e4m3fn")), {}, "w2 is float8_e4m3fn"),
        (LAYER, {"activation": Activation(gated=False)}, "gated=False"),
        (LAYER, {"activation": "swish"}, "Unknown activation 'swish'. Known: silu"),
        (LAYER, {"backend": "cuda"}, "Unknown backend 'cuda'. Known backends: auto, mosaic, xla"),
        (LAYER, {"backend": "mosaic"}, "The mosaic backend cannot do this call: it needs"),
        (LAYER, {"token_spec": PartitionSpec("data")}, "needs a mesh"),
    ],
)
def test_bad_input_is_named(arguments, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fused_moe(*arguments, **options)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"alpha": 1.702}, "alpha=1.702 needs a limit"),
        ({"clamp": "before"}, "clamp='before' needs a limit"),
        ({"clamp": "during", "limit": 7}, "'after' or 'before'"),
        ({"name": "gelu", "limit": 7}, "needs gated silu"),
        ({"gated": False, "limit": 7}, "needs gated silu"),
        ({"limit": -1}, "must be positive"),
        ({"softcaps": (4, 0)}, "two positive finite numbers"),
        ({"softcaps": (4, 25), "limit": 7}, "gated silu with no limit"),
    ],
)
def test_an_activation_refuses_settings_that_it_would_ignore(settings, message):
    with pytest.raises(ValueError, match=message):
        Activation(**settings)


def test_an_activation_passes_through_jit_as_an_argument():
    gelu = Activation("gelu")
    got = jax.jit(lambda activation: fused_moe(*LAYER, activation=activation))(gelu)
    assert_close(got, fused_moe(*LAYER, activation="gelu", backend="reference"), 1e-5)


def test_tokens_and_routing_may_be_lists():
    listed = Routing(routing.ids.tolist(), routing.weights.tolist())
    np.testing.assert_array_equal(fused_moe(x.tolist(), listed, experts), fused_moe(*LAYER))
    assert choose_backend(x.tolist(), experts) == choose_backend(x, experts)


def test_choosing_a_backend_for_a_layer_points_to_its_experts():
    with pytest.raises(TypeError, match=r"must be an Experts.* as `\.experts`"):
        choose_backend(x, types.SimpleNamespace(experts=experts))


def test_one_token_needs_no_leading_axis():
    got = fused_moe(x[0], Routing(routing.ids[0].astype(np.uint8), routing.weights[0]), experts)
    assert_close(got, fused_moe(*LAYER, backend="reference")[0], 1e-5)


def test_a_registered_backend_needs_only_a_matmul():
    calls = []

    def matmul(lhs, rhs, bounds, *, transpose_rhs, dtype, precision):
        calls.append(rhs.shape)
        matrices = rhs.mT if transpose_rhs else rhs
        return jax.lax.ragged_dot(lhs, matrices, jax.numpy.diff(bounds), precision, dtype)

    register_backend(Backend("ragged", matmul))

    assert_conforms(LAYER, backend="ragged")
    assert set(calls) == {(5, 32, 24), (5, 24, 16)}
    with pytest.raises(ValueError, match=r"'ragged' is taken\. Known backends: auto, mosaic"):
        register_backend(Backend("ragged", stand_in.matmul))


@needs_mosaic
@pytest.mark.parametrize(
    ("kind", "layer", "name", "reason"),
    [
        ("NVIDIA H100 80GB HBM3", {}, "mosaic", "fastest"),
        ("NVIDIA H200", {"dtype": "float16"}, "mosaic", "fastest"),
        ("NVIDIA H200", {"dtype": "float32"}, SECOND_BEST, "not float32"),
        ("NVIDIA H200", {"inner": 12}, SECOND_BEST, r"multiples of 8, not (24, 12)"),
        ("NVIDIA H200", {"experts": 4097}, "xla", "at most 4096 experts"),
        ("NVIDIA A100-SXM4-80GB", {}, SECOND_BEST, "needs a Hopper GPU"),
    ],
)
def test_auto_says_what_it_takes_and_why(kind, layer, name, reason):
    with on_card(kind):
        choice = choice_for(random_layer(**{"dtype": "bfloat16"} | layer))
    assert choice.name == name
    assert reason in choice.reason


@pytest.mark.parametrize(
    ("kind", "capability"),
    [
        ("NVIDIA GeForce RTX 2080 Ti", 75),
        ("NVIDIA RTX 2000 Ada Generation", 89),
        ("NVIDIA GeForce RTX 5090", 120),
        ("Quadro RTX 5000", None),
        ("NVIDIA B300 SXM6 AC", 103),
        ("NVIDIA GB300", 103),
        ("NVIDIA GB10", 121),
        ("NVIDIA A16", 86),
    ],
)
def test_a_card_is_known_by_its_name_and_not_by_its_number_alone(kind, capability):
    with on_card(kind):
        assert device_of(x).capability == capability


@pytest.mark.parametrize("kind", ["NVIDIA A100-SXM4-80GB", "NVIDIA B200", "AMD Instinct MI300X"])
def test_mosaic_by_name_refuses_another_gpu(kind):
    layer = random_layer(dtype="bfloat16")
    matmul = functools.partial(grouped_matmul, group_sizes=[19], backend="mosaic")
    with on_card(kind):
        with pytest.raises(ValueError, match=f"needs a Hopper GPU, and the device is {kind}"):
            jax.eval_shape(functools.partial(fused_moe, backend="mosaic"), *layer)
        with pytest.raises(ValueError, match="needs a Hopper GPU"):
            jax.eval_shape(matmul, layer.x, layer.experts.w2[:1])


@pytest.mark.parametrize(
    "call",
    [
        lambda x: fused_moe(x, routing, experts),
        jax.grad(lambda x: jax.vmap(lambda x: fused_moe(x, routing, experts))(x[None]).sum()),
        lambda x: grouped_matmul(x, experts.w2[:1], [19]),
    ],
    ids=["fused_moe", "its gradient", "grouped_matmul"],
)
def test_an_export_for_a_gpu_warns_if_it_holds_no_kernels(call):
    with jax.default_device(jax.devices("cpu")[0]):
        with warnings.catch_warnings(action="error"):
            jax.export.export(jax.jit(call), platforms=["cpu"])(x)
        with pytest.warns(UserWarning, match="slow xla backend.*compiled for a GPU"):
            jax.export.export(jax.jit(call), platforms=["cuda"])(x)


def test_a_symbolic_batch_is_refused_with_the_way_out():
    shapes = jax.export.symbolic_args_specs((x, routing), "batch, _")
    with pytest.raises(ValueError, match=r"symbolic shape.*once for each batch size"):
        jax.export.export(jax.jit(functools.partial(fused_moe, experts=experts)))(*shapes)


@pytest.mark.parametrize("backend", ["xla", on_gpu("mosaic")])
@pytest.mark.parametrize(("x_gain", "w_gain"), [(1e4, 10), (1, 3e4)])
def test_float16_does_not_overflow_before_the_weight_on_its_input(backend, x_gain, w_gain):
    x, routing, experts = random_layer(dtype="float16", bias=True)
    weights = routing.weights / np.float32(x_gain * w_gain)
    weights[0] = 0
    experts = dataclasses.replace(experts, w13=experts.w13 * np.float16(w_gain))
    layer = x * np.float16(x_gain), Routing(routing.ids, weights), experts

    got = fused_moe(*layer, weight_on_input=True, fuse=False, backend=backend)

    expected = fused_moe(*in_float32(layer), weight_on_input=True, backend="reference")
    assert_close(got, expected, 4e-3)


def test_auto_warns_once_when_a_gpu_gets_plain_xla():
    with on_card("Tesla T4"), pytest.warns(UserWarning, match="slow xla.*T4") as caught:
        for tokens in (3, 4):
            jax.eval_shape(fused_moe, *random_layer(tokens))
    assert len(caught) == 1


@needs_mosaic
@pytest.mark.parametrize("fuse", [True, False])
def test_a_call_traced_for_hopper_still_runs_on_the_cpu(fuse):
    layer = jax.device_put(random_layer(dtype="bfloat16", bias=True), jax.devices("cpu")[0])
    with on_card("NVIDIA H100 80GB HBM3"):
        assert "moe_wgrad" in str(jax.make_jaxpr(lambda it: with_gradients(it, fuse=fuse))(layer))
        assert_conforms(layer, fuse=fuse)


@needs_mosaic
def test_fp8_training_traced_for_hopper_still_runs_on_the_cpu():
    layer = jax.device_put(random_layer(dtype="bfloat16", bias=True), jax.devices("cpu")[0])
    step = functools.partial(with_gradients, scheme="fp8_block")
    with on_card("NVIDIA H100 80GB HBM3"):
        assert "moe_dgrad_act_blockwise" in str(jax.make_jaxpr(step)(layer))
        got = step(layer)
    assert_close(got, step(layer, backend="reference"), 5e-2)


def test_importing_starts_no_device_and_no_other_framework():
    script = """
import sys, moe_jax
from jax._src import xla_bridge
assert not xla_bridge.backends_are_initialized()
assert not {"flax", "torch", "triton", "jax.experimental.pallas"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
