import jax
import numpy as np
import pytest

from moe_jax import quantized_array
from moe_jax.quant.activations import quantize_rows, round_rows
from tests.layers import normal, relative_error
from tests.quant import oracle

K = 200


def weights(scheme, **options):
    data = np.ones((1, 1, K), oracle.FP8 if scheme.startswith("fp8") else np.int8)
    scales = np.ones((1, 1, 2 if scheme.endswith("block") else 1), np.float32)
    return quantized_array(data, scales, scheme, **options)


def row_of(*values):
    return np.pad(np.array([values], np.float32), [(0, 0), (0, K - len(values))])


@pytest.mark.parametrize(
    ("scheme", "block", "rule"),
    [
        ("fp8_tensor", (9, K), oracle.fp8),
        ("fp8_channel", (1, K), oracle.fp8),
        ("fp8_block", (1, 128), oracle.fp8),
        ("int8_channel", (1, K), oracle.symmetric(127)),
        ("int8_block", (1, 128), oracle.symmetric(127)),
    ],
)
def test_rows_are_rounded_by_the_schemes_rule_and_zeros_stay_zero(scheme, block, rule):
    x, rounded, matrix = normal(0, (9, K)), jax.jit(round_rows), weights(scheme)
    x[:, 128:] *= 3

    assert relative_error(rounded(x, matrix), oracle.by_blocks(rule, x, block)) < 1e-6
    np.testing.assert_array_equal(rounded(0 * x, matrix), 0)


def test_a_static_scale_clips_where_a_cast_would_give_nan():
    matrix = weights("fp8_tensor", input_scale=1.0)
    codes, scales = jax.jit(quantize_rows)(row_of(1000, -1e30, -np.inf, 3), matrix)
    np.testing.assert_array_equal(np.asarray(codes, np.float32), row_of(448, -448, np.nan, 3))
    np.testing.assert_array_equal(scales, [[1]])


def test_int8_rounds_to_the_nearest_and_ties_to_even():
    codes, _ = jax.jit(quantize_rows)(row_of(127, 0.9, -0.9, 0.5, 1.5), weights("int8_channel"))
    np.testing.assert_array_equal(codes, row_of(127, 1, -1, 0, 2))


def test_the_gradient_passes_straight_through():
    x, dy, matrix = normal(0, (9, K)), normal(1, (9, K)), weights("fp8_block")
    dx = jax.jit(jax.grad(lambda x: (round_rows(x, matrix) * dy).sum()))(x)
    np.testing.assert_array_equal(dx, dy)


def test_weight_only_schemes_leave_activations_alone():
    x, matrix = normal(0, (9, K)), weights("int8_w8a16")
    np.testing.assert_array_equal(round_rows(x, matrix), x)
    with pytest.raises(ValueError, match="int8_w8a16 is weight-only"):
        quantize_rows(x, matrix)
