"""The per-thread kernels that move rows, which only a GPU can run."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from moe_jax import (
    quantize,
)
from moe_jax.backends.operands import as_weights
from moe_jax.quant.activations import quantize_rows
from tests.layers import assert_close, normal, random_layer

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("slots", "experts", "height"),
    [
        (1, 1, 16),
        (33, 5, 16),
        (1000, 31, 64),
        (5000, 32, 192),
        (9000, 4096, 16),
        (40000, 7, 128),
        (300001, 256, 160),
    ],
)
def test_the_sort_kernel_gives_the_plan(slots, experts, height):
    from moe_jax.backends.mosaic.fallbacks import sort_with_xla
    from moe_jax.backends.mosaic.permute.sort import sort_slots

    rng = np.random.default_rng(slots)
    by_kernel = jax.jit(lambda ids: sort_slots(ids, experts, height, 132))
    by_xla = jax.jit(lambda ids: sort_with_xla(ids, experts, height))
    for ids in (
        rng.integers(0, experts, slots),
        rng.integers(-2, experts + 2, slots),
        rng.integers(-(2**31), 2**31, slots),
        np.full(slots, experts - 1),
    ):
        got, expected = (sort(ids.astype(np.int32)[:, None]) for sort in (by_kernel, by_xla))
        used = int(expected.schedule.used[0])
        jax.tree.map(np.testing.assert_array_equal, got[:3], expected[:3])
        np.testing.assert_array_equal(got.schedule.used, [used])
        np.testing.assert_array_equal(got.schedule.table[:used], expected.schedule.table[:used])


@pytest.mark.parametrize(
    ("scheme", "dtype", "shape"),
    [
        ("fp8_block", "bfloat16", (70, 328)),
        ("int8_block", "float16", (5, 2880)),
        ("fp8_channel", "float16", (3, 1096)),
        ("int8_channel", "bfloat16", (9, 14336)),
        ("int8_channel", "bfloat16", (131, 72)),
    ],
)
def test_the_quantising_kernel_gives_the_schemes_codes(scheme, dtype, shape):
    from moe_jax.backends.mosaic.permute import quantize_rows as kernel

    x = (normal(0, shape) * np.exp(normal(1, (shape[0], 1)))).astype(jnp.dtype(dtype))
    x[1] = 0
    weights = jax.eval_shape(
        lambda: quantize(random_layer(1, shape[1], 8, 1, 1).experts, scheme).w13
    )

    got = jax.jit(lambda x: kernel.quantize_rows(x, as_weights(weights, transpose=True)))(x)

    with jax.default_device(jax.devices("cpu")[0]):
        codes, scales = quantize_rows(jnp.asarray(x), weights)
    assert_close(got.scales, scales, 1e-6)
    assert_close(got.values[:, : shape[1]], codes, 4e-3)  # Only exact ties may round apart.
    assert not np.asarray(got.values[:, shape[1] :]).any()


@pytest.mark.parametrize(
    ("tokens", "top_k", "dtype"), [(1, 10, "float16"), (37, 16, "bfloat16"), (5, 1, "float16")]
)
def test_the_weighted_sum_leaves_out_skipped_slots(tokens, top_k, dtype):
    from moe_jax.backends.mosaic.fallbacks import sort_with_xla
    from moe_jax.backends.mosaic.permute.combine import weighted_sum
    from moe_jax.backends.mosaic.permute.sort import leave_unsorted

    ids = np.random.default_rng(0).integers(-1, 5, (tokens, top_k), np.int32)
    is_routed = (ids >= 0) & (ids < 4)
    order = leave_unsorted(ids, 4) if tokens == 1 else sort_with_xla(ids, 4, 16)
    by_slot, weights = normal(1, (tokens, top_k, 200), dtype), normal(2, ids.shape)
    answers = np.full((ids.size, 200), np.nan, by_slot.dtype)
    answers[np.asarray(order.slot_rows)[is_routed]] = by_slot[is_routed]

    got = jax.jit(weighted_sum)(answers, order, np.where(is_routed, weights, np.nan))

    expected = np.einsum("tkh,tk->th", by_slot.astype(np.float32), weights * is_routed)
    assert_close(got, expected, 3e-3 if dtype == "bfloat16" else 4e-4)


@pytest.mark.parametrize(("top_k", "width", "dtype"), [(16, 2048, "bfloat16"), (1, 200, "float16")])
def test_the_sparse_sum_has_the_bits_of_the_weighted_sum(top_k, width, dtype):
    from moe_jax.backends.mosaic.fallbacks import sort_with_xla
    from moe_jax.backends.mosaic.permute.combine import sparse_sum, weighted_sum

    ids = np.random.default_rng(0).integers(-28, 4, (77, top_k), np.int32)
    order, weights = sort_with_xla(ids, 4, 16), np.where(ids < 0, np.nan, normal(2, ids.shape))
    answers = normal(1, ((ids >= 0).sum(), width), dtype)

    got = jax.jit(sparse_sum, static_argnums=3)(answers, order, weights, True)

    np.testing.assert_array_equal(got, jax.jit(weighted_sum)(answers, order, weights))
