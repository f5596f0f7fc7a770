"""Quantised experts on every backend, against a reference that applies the same quantisation."""

import dataclasses
import functools

import jax
import numpy as np
import pytest

from moe_jax import (
    Experts,
    Routing,
    dequantize,
    fused_moe,
    grouped_matmul,
    grouped_mlp,
    quantize,
    quantized_array,
)
from tests.backends.triton.marks import on_triton, skip_without_fp8
from tests.layers import (
    ACTIVATIONS,
    TOLERANCE,
    Layer,
    assert_close,
    in_float32,
    normal,
    on_gpu,
    random_layer,
    with_frozen_experts,
)
from tests.stand_in import STAND_IN

W8A8 = {
    "fp8_tensor": {},
    "fp8_tensor static": {"input_scales": (0.004, 0.01)},  # Small enough to clip some values.
    "fp8_channel": {},
    "fp8_block": {},
    "int8_channel": {},
    "int8_block": {},
}
W4A8 = {"int4_w4a8": {}, "mxfp4_w4a8": {}}
WEIGHT_ONLY = {
    "int8_w8a16": {},
    "int8_w8a16 g64 zeros": {"group_size": 64, "zero_points": True},
    "int4_w4a16": {},
    "int4_w4a16 g32 zeros": {"group_size": 32, "zero_points": True},
    "int4_w4a16 g256": {"group_size": 256},
    "int4_w4a16 row zeros": {"group_size": -1, "zero_points": True},
    "mxfp4": {},
    "nvfp4": {},
}
ROUNDING = W8A8 | W4A8
FORMATS = ROUNDING | WEIGHT_ONLY
# One of each way that a kernel can read weights.
KINDS = ["fp8_channel", "fp8_block", "int4_w4a16 g32 zeros"]
backends = pytest.mark.parametrize(
    ("backend", "dtype"),
    [("xla", "float32"), on_gpu("mosaic", "bfloat16"), on_triton("triton", "bfloat16")],
)


def quantized(layer, name):
    experts = quantize(layer.experts, name.split()[0], **FORMATS[name])
    return layer._replace(experts=experts)


def uneven_layer(*shape, **options):
    """Gate is 100 times smaller than up, and scales differ by expert, row and group of columns."""
    x, routing, experts = random_layer(*shape, **options)

    def vary(seed, matrices):
        by_row = np.exp(normal(seed, (*matrices.shape[:-1], 1), scale=0.5))
        by_column = np.exp(normal(seed + 1, matrices.shape[-1] // 8, scale=0.5)).repeat(8)
        return (matrices * by_row * by_column).astype(matrices.dtype)

    w13, w2 = vary(10, experts.w13), vary(12, experts.w2)
    w13[0] *= 100
    w2[0] /= 10_000 if w13.ndim == 4 else 100
    if w13.ndim == 4:
        w13[1, 0] /= 100
        w2[1] *= 100
    by_token = np.exp(normal(14, (len(x), 1), scale=0.3))
    experts = dataclasses.replace(experts, w13=w13, w2=w2)
    return Layer((x * by_token).astype(x.dtype), routing, experts)


def assert_matches_reference(layer, name, backend, **options):
    skip_without_fp8(backend, name)
    layer = quantized(layer, name)
    got = fused_moe(*layer, backend=backend, **options)
    options |= {"backend": "reference", "fuse": True}
    expected = fused_moe(*in_float32(layer[:2]), layer.experts, **options)
    assert got.dtype == layer.x.dtype
    assert_close(got, expected, 3e-2 if name in ROUNDING else 1e-2)
    return got


def round_by_hand(rows, name, static):
    is_fp8, span = not name.startswith("int8"), name.split()[0].split("_")[1]
    width = 128 if span == "block" else rows.shape[1]
    out = np.empty_like(rows)
    for start in range(0, rows.shape[1], width):
        part = rows[:, start : start + width]
        peak = np.abs(part).max(axis=None if span == "tensor" else 1, keepdims=True)
        scale = static or peak / (448 if is_fp8 else 127)
        codes = (part / scale).clip(-448, 448).astype(jax.numpy.float8_e4m3fn)
        out[:, start : start + width] = scale * (
            codes.astype(float) if is_fp8 else np.rint(part / scale)
        )
    return out


@pytest.mark.parametrize("name", FORMATS)
def test_the_reference_applies_the_scheme(name):
    x, routing, experts = quantized(random_layer(9, 136, 200, 3, 2, bias=True), name)
    dense = jax.device_get(dequantize(experts))
    statics = FORMATS[name].get("input_scales", (None, None))
    rounded = [
        functools.partial(round_by_hand, name=name, static=static)
        if name in ROUNDING
        else np.asarray
        for static in statics
    ]
    ids = routing.ids.ravel()
    rows = rounded[0](x.astype(float)).repeat(2, axis=0)
    h = np.einsum("sh,spih->psi", rows, dense.w13[ids]) + dense.b13[ids].transpose(1, 0, 2)
    a = rounded[1](h[0] / (1 + np.exp(-h[0])) * h[1])
    answers = np.einsum("si,shi->sh", a, dense.w2[ids]) + dense.b2[ids]

    got = fused_moe(x, routing, experts, backend="reference")

    assert_close(got, (answers.reshape(9, 2, -1) * routing.weights[..., None]).sum(1), 1e-4)


@backends
@pytest.mark.parametrize("name", FORMATS)
def test_every_format_with_biases_skipped_slots_and_partial_blocks(backend, dtype, name):
    layer = random_layer(70, 328, 200, dtype=dtype, bias=True)
    layer.routing.ids[:2] = [[-1, 5, -1], [2, 2, 0]]
    layer.x[0], layer.x[2] = np.nan, 0
    assert not assert_matches_reference(layer, name, backend)[0].any()


@backends
@pytest.mark.parametrize("name", ["fp8_channel", "fp8_block", "int4_w4a16 g32 zeros", "mxfp4"])
def test_each_expert_part_and_group_keeps_its_own_scale(backend, dtype, name):
    assert_matches_reference(
        uneven_layer(500, 384, 256, 3, 2, dtype=dtype), name, backend, combine=False
    )


@backends
@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize(
    ("activation", "options"),
    [
        ("gpt_oss", {"weight_on_input": True, "combine": False}),
        ("plain_relu2", {}),
        ("gelu", {"fuse": False}),
    ],
    ids=["on-input", "ungated", "staged"],
)
def test_runner_options(backend, dtype, name, activation, options):
    activation = ACTIVATIONS[activation]
    layer = random_layer(21, 72, 264, dtype=dtype, gated=activation.gated, bias=True)
    assert_matches_reference(layer, name, backend, activation=activation, **options)


@pytest.mark.parametrize(
    ("backend", "dtype"),
    [on_gpu("mosaic", "float16"), on_triton("triton", "float16"), on_triton("triton", "float32")],
)
@pytest.mark.parametrize("name", [*KINDS, "int8_w8a16", "mxfp4"])
def test_tokens_of_other_dtypes(backend, dtype, name):
    assert_matches_reference(random_layer(1, 256, 128, dtype=dtype), name, backend)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["nvfp4", "mxfp4_w4a8", "int4_w4a16 row zeros"])
def test_rows_of_a_single_group(name):
    assert_matches_reference(random_layer(9, 16, 8, dtype="bfloat16"), name, "mosaic")


@backends
@pytest.mark.parametrize("name", ["fp8_tensor", "int8_channel", "int4_w4a16"])
def test_grouped_mlp(backend, dtype, name):
    skip_without_fp8(backend, name)
    x, _, experts = quantized(random_layer(7, 72, 40, 3, dtype=dtype), name)
    x[5:] = np.nan
    routing = Routing(np.array([[0], [0], [2], [2], [2], [-1], [-1]]), np.ones((7, 1), np.float32))

    got = grouped_mlp(x, experts, [2, 0, 3], backend=backend)

    expected = fused_moe(in_float32(x), routing, experts, backend="reference")
    assert_close(got, expected, 3e-2 if name in W8A8 else 1e-2)


@backends
@pytest.mark.parametrize("name", ["fp8_block", "int8_channel"])
def test_zero_weights_and_tokens_give_zeros(backend, dtype, name):
    layer = random_layer(21, 72, 40, 2, 1, dtype=dtype).with_ids(np.arange(21)[:, None] % 2)
    layer.experts.w13[0] = layer.x[1] = 0
    got = assert_matches_reference(layer, name, backend)
    assert not got[::2].any()
    assert not got[1].any()


@pytest.mark.parametrize("backend", ["xla", "reference"])
@pytest.mark.parametrize("name", [*W8A8, "int4_w4a8"])
def test_a_token_that_is_not_finite_gives_nan_in_its_own_row(backend, name):
    """The batch is large because only then does a CPU's `max` drop NaNs."""
    layer = quantized(random_layer(256, 256, 128, 2, 1), name)
    layer.x[[3, 200]] = 0
    expected = np.delete(fused_moe(*layer, backend=backend), [3, 200], axis=0)
    layer.x[3, 5], layer.x[200, 130] = np.nan, np.inf

    got = np.asarray(fused_moe(*layer, backend=backend))

    assert np.isnan(got[[3, 200]]).all()
    np.testing.assert_array_equal(np.delete(got, [3, 200], axis=0), expected)


@pytest.mark.parametrize("backend", ["xla", "reference"])
@pytest.mark.parametrize("name", [None, "fp8_tensor", "int8_block", *list(WEIGHT_ONLY)[-3:]])
def test_no_rank_or_dtype_is_promoted(backend, name):
    def output_and_gradient(layer):
        x, routing, experts = quantized(layer, name) if name else layer
        options = {"routing": routing, "experts": experts, "weight_on_input": name is None}
        y, pull_back = jax.vjp(functools.partial(fused_moe, backend=backend, **options), x)
        return pull_back(y), dequantize(experts)

    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        (dx,), _ = jax.eval_shape(output_and_gradient, random_layer(dtype="bfloat16", bias=True))

    assert dx.dtype == "bfloat16"


@pytest.mark.parametrize("backend", ["xla", "reference"])
@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2"])
def test_grouped_matmul_takes_bare_fp8_as_ragged_dot_does(backend, dtype):
    lhs, rhs, sizes = normal(0, (9, 16), dtype), normal(1, (3, 16, 8), dtype), np.array([4, 0, 3])

    def with_gradients(matmul, *operands):
        product = functools.partial(matmul, group_sizes=sizes, preferred_element_type="float32")
        y, pull_back = jax.vjp(product, *operands)
        return y, pull_back(normal(2, y.shape))

    y, gradients = with_gradients(functools.partial(grouped_matmul, backend=backend), lhs, rhs)

    expected, exact = with_gradients(jax.lax.ragged_dot, *in_float32((lhs, rhs)))
    assert_close(y, expected, 1e-6)
    assert_close(gradients, exact, 0.1)  # They are fp8 too.


@backends
def test_block_scales_that_are_zero_negative_or_far_apart(backend, dtype):
    skip_without_fp8(backend, "fp8_block")
    x, routing, experts = quantized(random_layer(150, 640, 128, 2, 1, dtype=dtype), "fp8_block")
    x[:, 128:256] = 0
    scales = experts.w13.scales * np.array([3, 0, -1, 1e-6, 1], np.float32)[:, None]
    experts = dataclasses.replace(experts, w13=dataclasses.replace(experts.w13, scales=scales))

    got = fused_moe(x, routing, experts, backend=backend)

    assert_close(got, fused_moe(in_float32(x), routing, experts, backend="reference"), 3e-2)


@backends
@pytest.mark.parametrize("fuse", [True, False])
@pytest.mark.parametrize("name", ["int8_channel", "int4_w4a16"])
def test_gradients_reach_tokens_routing_weights_and_biases(backend, dtype, fuse, name):
    x, routing, experts = quantized(random_layer(21, 72, 40, dtype=dtype, bias=True), name)

    def gradients(experts, x, **options):
        def loss(x, weights, b2):
            mine = Routing(routing.ids, weights), dataclasses.replace(experts, b2=b2)
            return (fused_moe(x, *mine, **options) * normal(8, x.shape)).sum()

        return jax.jit(jax.grad(loss, (0, 1, 2)))(x, routing.weights, experts.b2)

    expected = gradients(dequantize(experts), in_float32(x), backend="reference")
    assert_close(gradients(experts, x, backend=backend, fuse=fuse), expected, 2e-2)


@pytest.mark.parametrize(
    ("backend", "dtype"), [on_gpu("mosaic", "bfloat16"), on_triton("triton", "bfloat16")]
)
@pytest.mark.parametrize("name", FORMATS)
def test_the_backward_pass_reads_every_format(backend, dtype, name):
    make = random_layer if "tensor" in name else uneven_layer  # One scale cannot span that range.
    assert_dx_matches_reference(make(300, 328, 200, 3, 2, dtype=dtype), name, backend)


@pytest.mark.parametrize("backend", [on_gpu("mosaic"), on_triton("triton")])
@pytest.mark.parametrize(
    ("name", "sizes", "dtype", "activation"),
    [
        ("fp8_block", (9000, 1160, 1032, 4, 2), "bfloat16", "silu"),
        ("int4_w4a16 g32 zeros", (9000, 1160, 1032, 4, 2), "bfloat16", "silu"),
        ("fp8_block", (1, 264, 392), "float16", "plain_relu2"),
        ("nvfp4", (1, 264, 392), "float16", "silu"),
    ],
)
def test_the_backward_pass_of_large_batches_and_of_one_token(
    backend, name, sizes, dtype, activation
):
    activation = ACTIVATIONS[activation]
    layer = random_layer(*sizes, dtype=dtype, gated=activation.gated)
    layer.routing.ids[0, 0] = -1
    assert_dx_matches_reference(layer, name, backend, activation=activation)


def assert_dx_matches_reference(layer, name, backend, **options):
    skip_without_fp8(backend, name)
    x, routing, experts = quantized(layer, name)

    y, dx, dweights = with_frozen_experts(x, routing, experts, backend=backend, **options)

    expected = with_frozen_experts(in_float32(x), routing, experts, backend="reference", **options)
    assert_close((y, dweights), expected[::2], 3e-2 if name in ROUNDING else 1e-2)
    assert_close(dx, expected[1], 2e-2)


@pytest.mark.parametrize("backend", ["reference", "xla"])
@pytest.mark.parametrize("name", ["fp8_tensor", "int4_w4a16"])
def test_no_backend_expands_all_the_experts(backend, name):
    layer = quantized(random_layer(4, 256, 128, 64, 2), name)
    compiled = jax.jit(functools.partial(fused_moe, backend=backend)).lower(*layer).compile()
    assert (
        compiled.memory_analysis().temp_size_in_bytes < 1.5 * 64 * 3 * 256 * 128
    )  # bytes a weight


@backends
@pytest.mark.parametrize(
    ("first", "second"), [("int4_w4a16", "int8_w8a16"), (None, "mxfp4"), ("int8_channel", None)]
)
def test_w13_and_w2_may_differ_in_scheme(backend, dtype, first, second):
    x, routing, plain = layer = random_layer(21, 72, 40, dtype=dtype)
    w13, w2 = (quantized(layer, name).experts if name else plain for name in (first, second))
    experts = Experts(w13.w13, w2.w2)

    got = fused_moe(x, routing, experts, backend=backend)

    expected = fused_moe(in_float32(x), routing, dequantize(experts), backend="reference")
    assert_close(got, expected, 3e-2 if first in W8A8 else TOLERANCE[dtype])


def test_a_backend_is_not_given_matrices_that_it_would_misread():
    x, routing, plain = layer = random_layer()
    int4 = quantized(layer, "int4_w4a16").experts
    ordered = quantized_array(**int4.w2.unpacked(), group_ids=np.zeros((5, 16), np.int32))
    for experts, backend, complaint in [
        (quantized(layer, "fp8_block").experts, STAND_IN, "fp8_block weights"),
        (Experts(plain.w13, int4.w2), STAND_IN, "int4_w4a16 weights"),
        (Experts(int4.w13, ordered), "triton", "groups in activation order"),
    ]:
        with pytest.raises(ValueError, match=f"it takes no {complaint}"):
            fused_moe(x, routing, experts, backend=backend)
