import jax
import jax.numpy as jnp
import numpy as np
import pytest

from moe_jax import Experts, dequantize, quantize, quantized_array
from tests.layers import normal, random_layer, relative_error
from tests.quant import oracle

H, I = 136, 192  # noqa: E741  Both end in a partial block, and gate ends within one.

# The scheme, its options, the values that share a scale, and how they are rounded.
CASES = [
    ("fp8_tensor", {}, (999, 999), oracle.fp8),
    ("fp8_channel", {}, (1, 999), oracle.fp8),
    ("fp8_block", {}, (128, 128), oracle.fp8),
    ("int8_channel", {}, (1, 999), oracle.symmetric(127)),
    ("int8_block", {}, (128, 128), oracle.symmetric(127)),
    ("int8_w8a16", {}, (1, 999), oracle.symmetric(127)),
    ("int4_w4a16", {}, (1, 128), oracle.symmetric(7)),
    ("int4_w4a16", {"group_size": 64, "zero_points": True}, (1, 64), oracle.asymmetric_int4),
    ("mxfp4", {}, (1, 32), oracle.mxfp4),
    ("nvfp4", {}, (999, 999), oracle.nvfp4),
    ("int4_w4a8", {}, (1, 128), oracle.symmetric(7)),
    ("mxfp4_w4a8", {}, (1, 32), oracle.mxfp4),
]
every_case = pytest.mark.parametrize(("scheme", "options", "block", "rule"), CASES)


def make_experts(dtype="float32"):
    return Experts(normal(0, (2, 2, I, H), dtype), normal(1, (2, H, I), dtype))


def round_trip(experts, scheme, **options):
    return jax.device_get(dequantize(quantize(experts, scheme, **options)))


@every_case
def test_each_block_is_rounded_by_its_own_scale(scheme, options, block, rule):
    """Experts are 100 times apart, as are gate and up, and the whole and the partial blocks."""
    experts = make_experts()
    experts.w13[1] *= 100
    experts.w13[:, 1] /= 100
    experts.w13[:, :, 128:] /= 100
    experts.w2[..., 128:] *= 100

    rounded = round_trip(experts, scheme, **options)

    for actual, exact in (rounded.w13, experts.w13), (rounded.w2, experts.w2):
        expected = oracle.by_blocks(rule, exact, block)
        # A division's last bit may tip the odd value over to the next code.
        assert np.isclose(actual, expected, rtol=1e-5, atol=0).mean() > 0.9995


@every_case
def test_all_zero_blocks_channels_and_matrices_stay_zero(scheme, options, block, rule):
    experts = make_experts()
    experts.w13[0, 0] = experts.w13[1, 1, 5] = experts.w2[1, :128, :128] = 0

    quantized = quantize(experts, scheme, **options)

    rounded = jax.device_get(dequantize(quantized))
    for name in "w13", "w2":
        scales, exact = np.asarray(getattr(quantized, name).scales, "f4"), getattr(experts, name)
        assert np.isfinite(scales).all() and (scales > 0).all()
        assert not getattr(rounded, name)[exact == 0].any()


@every_case
@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_a_weight_that_is_not_finite_is_nan_in_its_own_row(scheme, options, block, rule, value):
    experts = make_experts()
    experts.w2[1, 130, 7] = 0
    expected = round_trip(experts, scheme, **options).w2
    experts.w2[1, 130, 7] = value

    rounded = round_trip(experts, scheme, **options).w2

    assert np.isnan(rounded[1, 130, 7])
    spoilt = slice(128, None) if scheme == "int8_block" else 130  # There only a scale can be NaN.
    rounded, expected = (np.delete(w2, spoilt, axis=1) for w2 in (rounded, expected))
    np.testing.assert_array_equal(rounded, expected)


@every_case
def test_unpacking_gives_the_arguments_that_make_the_same_array(scheme, options, block, rule):
    w2 = quantize(make_experts(), scheme, **options).w2  # With fp8_block its grid is square.
    jax.tree.map(np.testing.assert_array_equal, quantized_array(**w2.unpacked()), w2)


def test_the_released_schemes_have_the_released_leaves():
    """Orbax saves even a leaf that is None under its name."""
    w2 = jax.eval_shape(lambda: quantize(make_experts(), "int4_w4a16")).w2
    paths = jax.tree.leaves_with_path(w2, is_leaf=lambda leaf: leaf is None)
    assert [path[0].name for path, _ in paths] == ["data", "scales", "zero_points", "input_scale"]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_codes_are_the_nearest_under_the_scale_as_it_is_stored(dtype):
    experts = Experts(normal(0, (1, 8, 64), dtype), normal(1, (1, 64, 8), dtype))
    experts.w13[0, 3] = 0

    w13 = quantize(experts, "int8_w8a16").w13

    assert w13.scales.dtype == dtype
    gaps = np.abs(np.asarray(w13.to_dense()) - experts.w13.astype(np.float32))
    assert (gaps <= 0.5001 * np.asarray(w13.scales, np.float32).mT).all()


def test_mxfp4_breaks_ties_towards_the_even_code():
    row = np.array([6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, -5], np.float32)
    experts = Experts(row.reshape(1, 1, 8), row.reshape(1, 8, 1))
    np.testing.assert_array_equal(round_trip(experts, "mxfp4").w13[0, 0], [6, 0, 1, 1, 2, 2, 4, -4])


def test_joined_gate_and_up_are_split_before_they_are_rounded():
    experts, b13 = make_experts(), normal(2, (2, 2 * I))
    joined = Experts(experts.w13.reshape(2, 2 * I, H), experts.w2, b13)

    quantized = quantize(joined, "fp8_block")

    assert quantized.w13.shape == (2, 2, I, H)
    np.testing.assert_array_equal(quantized.b13, b13.reshape(2, 2, I))
    np.testing.assert_array_equal(dequantize(quantized).w13, round_trip(experts, "fp8_block").w13)


def test_an_experts_slice_of_every_leaf_is_that_experts_array():
    experts = make_experts()
    w13 = quantize(experts, "fp8_tensor", input_scales=([0.5, 2.0], 3.0)).w13

    second = jax.tree.map(lambda leaf: leaf[1], w13)

    assert (len(w13), second.shape, second.ndim) == (2, (2, I, H), 3)
    np.testing.assert_array_equal(second.input_scale, [2, 2])
    assert relative_error(second.to_dense(), experts.w13[1]) < 0.03


def test_quantising_holds_no_float32_copy_of_all_the_experts():
    shapes = (64, 2, 256, 256), (64, 256, 256)
    experts = Experts(*(jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes))
    program = jax.jit(lambda experts: quantize(experts, "int4_w4a16")).lower(experts).compile()
    assert program.memory_analysis().temp_size_in_bytes < 4 * experts.w13.size / 8


@pytest.mark.parametrize(
    ("scheme", "options", "complaint"),
    [
        ("int3", {}, "Unknown scheme 'int3'.*fp8_tensor"),
        ("int4_w4a16", {"group_size": 48}, "not 48"),
        ("mxfp4", {"group_size": 64}, r"\[32\], not 64"),
        ("fp8_block", {"group_size": 128}, "takes no group_size"),
        ("mxfp4", {"zero_points": True}, "zero points, not mxfp4"),
        ("fp8_block", {"input_scales": (1, 1)}, "static activation scales, not fp8_block"),
        ("fp8_tensor", {"input_scales": 1.0}, "must be a pair"),
        ("fp8_tensor", {"input_scales": (1.0, 0.0)}, "positive and finite"),
        ("fp8_tensor", {"input_scales": (1.0, np.r_[np.nan, np.ones(99_999)])}, "not nan"),
        ("int4_w4a8", {"zero_points": True}, "zero points, not int4_w4a8"),
    ],
)
def test_a_bad_option_is_named(scheme, options, complaint):
    with pytest.raises(ValueError, match=complaint):
        quantize(make_experts(), scheme, **options)


def test_experts_that_cannot_be_quantised_are_named():
    experts = make_experts()
    with pytest.raises(TypeError, match="quantised already"):
        quantize(quantize(experts, "fp8_block"), "mxfp4")
    with pytest.raises(TypeError, match="w2 is int8"):
        quantize(Experts(experts.w13, experts.w2.astype(np.int8)), "mxfp4")
    with pytest.raises(ValueError, match="w13 has shape"):
        quantize(Experts(experts.w13[:, :, 1:], experts.w2), "mxfp4")
    with pytest.raises(TypeError, match="dtype is int8"):
        dequantize(experts, jnp.int8)


@pytest.mark.parametrize(("stored", "w4a8"), [("mxfp4", "mxfp4_w4a8"), ("int4_w4a16", "int4_w4a8")])
def test_4_bit_codes_pass_to_w4a8_and_back_as_they_are(stored, w4a8):
    floats = random_layer(bias=True).experts
    experts = quantize(floats, stored)

    changed = quantize(experts, w4a8)

    assert changed.scheme == w4a8 and changed.w2.data is experts.w2.data
    jax.tree.map(np.testing.assert_array_equal, changed, quantize(floats, w4a8))
    jax.tree.map(np.testing.assert_array_equal, quantize(changed, stored), experts)
    offset = quantize(floats, "int4_w4a16", zero_points=True)
    for given, scheme, options in [
        (experts, "nvfp4", {}),
        (experts, w4a8, {"group_size": 32}),
        (offset, w4a8, {}),
        (Experts(experts.w13, floats.w2), w4a8, {}),
    ]:
        with pytest.raises(TypeError, match="quantised already"):
            quantize(given, scheme, **options)
