"""Small cases in Pallas's interpreter, which runs the barriers, TMA and wgmma on a CPU."""

import contextlib

import jax
import numpy as np
import pytest

from moe_jax import Experts, Tiling, fused_moe, grouped_matmul, quantize
from tests.adapters import by_merging, random_lora, with_lora_gradients
from tests.backends.mosaic.outer import assert_is_outer, uneven_outer
from tests.cards import on_card
from tests.layers import (
    ACTIVATIONS,
    assert_close,
    experts_in_form,
    in_float32,
    in_form,
    normal,
    random_layer,
    summed_gradients,
    with_frozen_experts,
    with_gradients,
)


@contextlib.contextmanager
def interpreted(sms=2):
    """With few SMs each CTA takes several tiles, so that rings and mailboxes wrap round."""
    from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks
    from jax.experimental.pallas import mosaic_gpu as plgpu

    with (
        jax.default_device(jax.devices("cpu")[0]),
        on_card("NVIDIA H100", sms),
        plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams(detect_races=True)),
    ):
        yield
    assert not gpu_callbacks.get_races().races_found


def test_forward_and_backward_with_ragged_sizes():
    layer = random_layer(23, 72, 40, 3, 2, dtype="bfloat16", bias=True)
    layer.routing.ids[:] = np.where(layer.routing.ids == 1, -1, layer.routing.ids)
    with interpreted():
        got = jax.device_get(with_gradients(layer, backend="mosaic"))
    assert_close(got, with_gradients(in_float32(layer), backend="reference"), 1e-2)
    assert not got["w13"][1].any()


@pytest.mark.parametrize("form", ["pair", "in_out pair"])
def test_a_trainers_weights_and_activation_with_float32_sums(form):
    layer = random_layer(11, 72, 40, 2, 1, dtype="bfloat16")
    layer = layer._replace(experts=in_float32(layer.experts))
    expected = with_gradients(in_float32(layer), activation=jax.nn.mish, backend="reference")
    experts = experts_in_form(layer.experts, form)

    with interpreted(sms=1):  # The twin of an adding store rewrites all of its array.
        sums = summed_gradients(
            layer._replace(experts=experts), 1, jax.nn.mish, "mosaic", start=1.0
        )

    expected = in_form(jax.device_get(expected), form)
    assert_close(
        jax.tree.map(lambda a: a - 1, (sums.w13, sums.w2)), (expected["w13"], expected["w2"]), 1e-2
    )


def test_a_group_of_several_tiles_with_the_weight_on_the_input():
    layer = random_layer(40, 136, 72, 12, 1, dtype="float16", gated=False)
    layer = layer.with_ids(np.where(np.arange(40) < 37, 5, 11)[:, None])
    options = {"activation": ACTIVATIONS["plain_relu2"], "weight_on_input": True}
    with interpreted(sms=1):
        got = jax.device_get(fused_moe(*layer, **options, backend="mosaic"))
    assert_close(got, fused_moe(*in_float32(layer), **options, backend="reference"), 2e-3)


def test_the_backward_pass_of_a_tall_tile():
    layer = random_layer(75, 24, 16, 1, 1, dtype="bfloat16")
    with interpreted(sms=1):
        got = jax.device_get(with_gradients(layer, backend="mosaic", tiles=Tiling(rows=160)))
    assert_close(got, with_gradients(in_float32(layer), backend="reference"), 1e-2)


def test_one_token_with_a_skipped_slot_and_a_repeated_expert():
    layer = random_layer(1, 72, 40, 3, 3, dtype="bfloat16", bias=True).with_ids([[2, -1, 2]])
    with interpreted():
        got = jax.device_get(fused_moe(*layer, backend="mosaic"))
    assert_close(got, fused_moe(*in_float32(layer), backend="reference"), 1e-2)


def test_grouped_matmul_zeroes_the_rows_of_no_group():
    lhs, rhs = normal(0, (20, 72), "bfloat16"), normal(1, (2, 72, 40), "bfloat16")
    with interpreted():
        got = np.array(grouped_matmul(lhs, rhs, [3, 9, 0], group_offset=1, backend="mosaic"))
    assert_close(got[3:12], in_float32(lhs[3:12]) @ in_float32(rhs[0]), 4e-3)
    assert not np.delete(got, range(3, 12), axis=0).any()


@pytest.mark.parametrize(
    ("scheme", "settings", "tolerance"),
    [
        ("int8_channel", {}, 2e-2),
        ("fp8_block", {}, 3e-2),
        ("int8_block", {}, 2e-2),
        ("nvfp4", {}, 1e-2),
        ("mxfp4_w4a8", {}, 3e-2),
        ("int4_w4a8", {"group_size": 64}, 3e-2),
        ("int4_w4a16", {"group_size": 32, "zero_points": True}, 1e-2),
    ],
)
def test_each_way_of_reading_quantised_weights(scheme, settings, tolerance):
    x, routing, experts = random_layer(9, 264, 136, 2, 1, dtype="bfloat16", bias=True)
    experts = jax.device_get(quantize(experts, scheme, **settings))

    with interpreted():
        got = jax.device_get(with_frozen_experts(x, routing, experts, backend="mosaic"))
    expected = with_frozen_experts(in_float32(x), routing, experts, backend="reference")
    assert_close(got, expected, tolerance)


@pytest.mark.parametrize(
    ("scheme", "settings", "inputs"),
    [
        ("int4_w4a16", {"group_size": 256, "zero_points": True}, 4096),
        ("int4_w4a8", {"group_size": 64}, 744),
    ],
)
def test_short_tiles_take_deep_steps_through_packed_weights(scheme, settings, inputs):
    from moe_jax.backends.mosaic.steps import matmul

    by_group = np.exp(normal(1, (72, inputs // 8), scale=0.5)).repeat(8, -1)
    floats = (normal(0, (1, 72, inputs)) * by_group).astype("bfloat16")
    matrices = jax.device_get(quantize(Experts(floats, floats.mT), scheme, **settings).w13)
    rows = np.random.default_rng(2).choice([-1, 0.5, 0, 1], (3, inputs))  # Exact in fp8.
    options = {"transpose_rhs": True, "dtype": np.dtype("bfloat16"), "precision": None}

    with interpreted():
        got = jax.device_get(matmul(rows.astype("bfloat16"), matrices, np.int32([0, 3]), **options))

    assert_close(got, rows @ np.asarray(matrices.to_dense())[0].T, 5e-3)


def test_one_token_shrinks_its_own_rows_for_its_adapter():
    layer = random_layer(1, 136, 40, 3, 2, dtype="bfloat16").with_ids([[2, -1]])
    lora = random_lora(layer.experts, (32, 3), own=True, adapters=2, dtype="bfloat16")
    with interpreted():
        got = jax.device_get(fused_moe(*layer, lora=lora, adapter_ids=[1], backend="mosaic"))
    assert_close(got, by_merging(*in_float32(layer), lora=lora, adapter_ids=np.array([1])), 1e-2)


@pytest.mark.parametrize(
    ("scheme", "adapters", "tolerance"), [(None, 3, 1e-2), ("fp8_block", None, 3e-2)]
)
def test_lora_and_its_gradients(scheme, adapters, tolerance):
    layer = random_layer(9, 72, 40, 2, 1, dtype="bfloat16")
    lora = random_lora(layer.experts, (3, 20), own=True, adapters=adapters, dtype="bfloat16")
    ids = np.arange(9) % 4 - 1 if adapters else None
    if scheme:
        layer = layer._replace(experts=jax.device_get(quantize(layer.experts, scheme)))
    with interpreted():
        got = jax.device_get(with_lora_gradients(fused_moe, layer, lora, ids, backend="mosaic"))
    wide = layer._replace(x=in_float32(layer.x)), in_float32(lora), ids
    assert_close(got, with_lora_gradients(fused_moe, *wide, backend="reference"), tolerance)


@pytest.mark.parametrize(
    ("scheme", "sizes", "options", "tolerance"),
    [
        ("fp8_block", (9, 136, 200, 2, 1), {}, 5e-2),
        ("fp8_channel", (70, 72, 40, 1, 1), {"weight_on_input": True}, 5e-2),
        ("int4_w4a16", (9, 72, 40, 2, 1), {}, 1e-2),
    ],
    ids=["fp8_block", "fp8_channel", "int4_w4a16"],
)
def test_training_through_the_rounding(scheme, sizes, options, tolerance):
    layer = random_layer(*sizes, dtype="bfloat16", bias=True)
    layer = layer._replace(experts=in_float32(layer.experts))
    layer.routing.ids[0] = -1
    options, dy = options | {"scheme": scheme}, normal(7, layer.x.shape, "bfloat16", 2.0**-70)
    with interpreted():
        got = jax.device_get(with_gradients(layer, dy, **options, backend="mosaic"))
    expected = with_gradients(in_float32(layer), dy, **options, backend="reference")
    assert_close(got, expected, tolerance)


def test_fp8_wgrad_sums_blocks_of_any_size_and_keeps_a_nan_in_its_group():
    rows, source, order, expected = uneven_outer([130, 0, 3, 5], 72, 136)
    from moe_jax.backends.mosaic import fp8_training

    outs = [jax.ShapeDtypeStruct((4, 136, 72), "float32")]
    with interpreted():
        (got,) = jax.device_get(
            jax.jit(lambda: fp8_training.wgrad(rows, source, order, True, outs))()
        )

    assert_is_outer(got.swapaxes(1, 2), expected)
