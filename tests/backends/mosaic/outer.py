"""Operands for wgrad alone, and its result by NumPy."""

import jax.numpy as jnp
import numpy as np

from moe_jax.backends.base import Order
from tests.layers import normal, relative_error


def uneven_outer(sizes, features, width):
    """Features and groups differ vastly in size. The last group and the spare rows have NaNs."""
    bounds, count = np.cumsum([0, *sizes], dtype=np.int32), sum(sizes) + 6
    slots = np.random.default_rng(0).permutation(count).astype(np.int32)
    by_group = np.repeat(2.0 ** (-30 * (np.arange(len(sizes) + 1) % 3)), [*sizes, 6])
    by_feature = 2.0 ** (np.arange(features) % 40)
    rows = (normal(0, (count, features)) * by_group[:, None] * by_feature).astype(jnp.bfloat16)
    source = normal(1, (count, width), "bfloat16").copy()
    rows[bounds[-1] - 1 :, 0] = source[slots[bounds[-1] :]] = np.nan
    wide, gathered = rows.astype(np.float64), source[slots].astype(np.float64)
    groups = map(slice, bounds[:-1], bounds[1:])
    expected = np.stack([wide[group].T @ gathered[group] for group in groups])
    order = Order(*map(jnp.asarray, (slots, np.argsort(slots)[:, None], bounds)), None)
    return jnp.asarray(rows), jnp.asarray(source), order, expected


def assert_is_outer(got, expected):
    """Each feature of each group on its own is as close as two roundings to fp8 allow."""
    np.testing.assert_array_equal(np.isnan(got), np.isnan(expected))
    pairs = (np.nan_to_num(it).reshape(-1, it.shape[-1]) for it in (got, expected))
    errors = list(map(relative_error, *pairs))
    assert max(errors) < 0.08 and np.mean(errors) < 0.04
