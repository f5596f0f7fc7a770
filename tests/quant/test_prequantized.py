import jax
import numpy as np
import pytest

from moe_jax import quantized_array
from moe_jax.quant.array import with_parts
from moe_jax.quant.packing import pack, unpack
from tests.layers import normal
from tests.quant.oracle import E2M1, FP8, two_to_a_byte

E, N, K = 2, 40, 96  # Neither half of N, nor K, fills its last tile.

halves = jax.jit(lambda array: with_parts(array, 2).to_dense())


def codes(limit, *shape):
    return np.random.default_rng(limit).integers(limit, size=shape, dtype=np.uint8)


def scales(*shape):
    return np.exp(2 * normal(1, shape))


def per_weight(grid, group_size):
    return grid.astype(np.float32).repeat(group_size, axis=-1)[..., :K]


def assert_stands_for(array, expected):
    np.testing.assert_array_equal(halves(array), expected.reshape(E, 2, -1, expected.shape[-1]))


@pytest.mark.parametrize("bits", [4, 8])
def test_each_code_lies_where_its_lane_looks_for_it(bits):
    matrix = codes(2**bits, N, K)

    words = np.asarray(jax.jit(pack, static_argnums=1)(matrix, bits))

    row, column = np.indices((48, 128))
    lane, pair = row % 8 * 4 + column % 8 // 2, row % 16 // 8 * 8 + column % 64 // 8
    word, place = np.divmod(pair, 16 // bits)
    found = words[column // 64, row // 16, lane * bits + word] >> 16 * (column % 2) + bits * place
    np.testing.assert_array_equal(found % 2**bits, np.pad(matrix, [(0, 8), (0, 32)]))
    unpacked = jax.jit(unpack, static_argnums=(1, 2))(words, bits, (N, K))
    np.testing.assert_array_equal(unpacked, matrix)


def test_int4_with_all_16_codes_and_uneven_zero_points():
    values, zeros, steps = codes(16, E, N, K), codes(15, E, N, 2), scales(E, N, 2).astype("float16")
    assert len(np.unique(values)) == 16

    data, zero_points = two_to_a_byte(values, -1), two_to_a_byte(zeros, -2)
    array = quantized_array(data, steps, "int4_w4a16", group_size=64, zero_points=zero_points)

    assert_stands_for(array, (values - per_weight(zeros, 64)) * per_weight(steps, 64))


def test_int8_is_signed_or_has_an_offset():
    values, steps = codes(256, E, N, K), scales(E, N, 3)
    signed = quantized_array(values.view(np.int8), steps[..., 0], "int8_w8a16")
    unsigned = quantized_array(values, steps, "int8_w8a16", group_size=32)
    assert_stands_for(signed, values.view(np.int8) * steps[..., :1])
    assert_stands_for(unsigned, (values - np.float32(128)) * per_weight(steps, 32))


def test_mxfp4():
    values, exponents = codes(16, E, N, K), 110 + codes(30, E, N, 3)
    array = quantized_array(two_to_a_byte(values, -1).reshape(E, N, 3, 16), exponents, "mxfp4")
    assert_stands_for(array, E2M1[values] * 2 ** (per_weight(exponents, 32) - 127))


def test_the_last_exponent_of_mxfp4_is_nan():
    ones = np.full((1, 1, 1, 16), 0x22, np.uint8)
    array = quantized_array(ones, np.full((1, 1, 1), 255, np.uint8), "mxfp4")
    assert np.isnan(array.to_dense()).all()


def test_nvfp4():
    values, steps, unit = codes(16, E, N, K), scales(E, N, 6).clip(max=448).astype(FP8), scales(E)
    array = quantized_array(two_to_a_byte(values, -1), steps, "nvfp4", matrix_scale=unit)
    assert_stands_for(array, E2M1[values] * (per_weight(steps, 16) * unit[:, None, None]))


def test_groups_in_activation_order():
    values, zeros, steps = codes(256, E, N, K), codes(255, E, N, 3), scales(E, N, 3)
    ids = codes(3, E, K).astype(np.int32)
    options = {"group_size": 32, "zero_points": zeros}

    array = quantized_array(values, steps, "int8_w8a16", group_ids=ids, **options)

    offset, step = (np.take_along_axis(a.astype("f4"), ids[:, None], -1) for a in (zeros, steps))
    assert_stands_for(array, (values - offset) * step)
    jax.tree.map(np.testing.assert_array_equal, quantized_array(**array.unpacked()), array)
    with pytest.raises(ValueError, match="from 1 to 3; the groups are 0 to 2"):
        quantized_array(values, steps, "int8_w8a16", group_ids=ids + 1, **options)


@pytest.mark.parametrize(
    ("scheme", "shape", "block"),
    [
        ("fp8_tensor", (E,), (256, 136)),
        ("fp8_channel", (E, 256), (1, 136)),
        ("fp8_block", (E, 2, 2), (128, 128)),
    ],
)
def test_fp8_with_gate_and_up_joined(scheme, shape, block):
    values, steps = normal(0, (E, 256, 136)).astype(FP8), scales(*shape)
    grid = steps.reshape(E, 256 // block[0], -1)
    spread = np.kron(grid, np.ones(block, np.float32))[..., :136]
    assert_stands_for(quantized_array(values, steps, scheme), values.astype(np.float32) * spread)


def test_a_block_that_spans_gate_and_up_is_refused():
    array = quantized_array(np.ones((E, 384, 8), FP8), scales(E, 3, 1), "fp8_block")
    with pytest.raises(ValueError, match="spans gate and up, which have 192 rows"):
        with_parts(array, 2)


@pytest.mark.parametrize(
    ("data", "steps", "scheme", "options", "complaint"),
    [
        (codes(9, E, N, K), scales(E, N), "fp8_channel", {}, "data is uint8.*float8_e4m3fn"),
        (codes(9, N, K), scales(N), "int8_w8a16", {}, r"\[E, N, K\]"),
        (codes(9, E, N, K), scales(E, 3, N), "int8_w8a16", {"group_size": 32}, r"\(2, 40, 3\)"),
        (codes(9, E, N, K), scales(E, N, 3), "int4_w4a16", {}, r"1×128 values need \(2, 40, 2\)"),
        (codes(9, E, N, 3, 16), scales(E, N, 3), "mxfp4", {}, "scales is float32.*uint8"),
        (codes(9, E, N, 48), codes(9, E, N, 3), "mxfp4", {}, "K/32, 16"),
        (codes(9, E, N, 48), scales(E, N, 6).astype(FP8), "nvfp4", {}, "needs a matrix_scale"),
        (
            codes(9, E, N, 48),
            scales(E, N),
            "int4_w4a16",
            {"zero_points": codes(9, E, N, 1)},
            r"zero_points has shape .*\(2, 20, 1\)",
        ),
    ],
)
def test_data_that_does_not_fit_is_named(data, steps, scheme, options, complaint):
    with pytest.raises((TypeError, ValueError), match=complaint):
        quantized_array(data, steps, scheme, **options)


def test_an_empty_int8_block_gets_a_tiny_scale():
    data, given = codes(100, E, 130, 200).astype(np.int8) + 1, scales(E, 2, 2)
    data[1, 128:, :128] = 0
    expected = given.copy()
    expected[1, 1, 0] = 1e-10

    array = quantized_array(data, given, "int8_block")

    np.testing.assert_array_equal(array.scales.mT, expected)
