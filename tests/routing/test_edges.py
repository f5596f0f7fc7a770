"""Exact capacities, ids too wide for JAX, JAX's strict modes, and symbolic batches."""

import math
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import moe_jax
from moe_jax import Routing, apply_capacity, load_balance_loss, route, sequence_balance_loss
from moe_jax.routing.capacity import _ceil_product
from tests.routing.oracle import normal

LOGITS = normal(2, 5, 8)


@pytest.mark.parametrize(
    ("tokens", "factor", "kept"),
    [
        (7999, 1.333, 7998),
        (4000, np.float32(1.333), 3999),
        (4, 5 / 3, 5),
        (9, 1e-9, 1),
        (9, 1e30, 54),
    ],
)
def test_capacity_is_exact(tokens, factor, kept):
    routing = Routing(np.zeros((8000, 6), np.int32), np.ones((8000, 6), np.float32))
    capped = jax.jit(lambda routing, mask: apply_capacity(routing, 8, factor, mask=mask))
    granted, dropped = capped(routing, np.arange(8000) < tokens)
    assert (np.count_nonzero(granted.weights), dropped) == (kept, 6 * tokens - kept)


@pytest.mark.parametrize("ratio", ["3999/4000", "1/3", "7", "314159265/89600000000"])
def test_capacity_is_exact_for_batches_of_any_size(ratio):
    ratio, rng = Fraction(ratio), np.random.default_rng(0)
    counts = rng.integers((2**31 - 2) // math.ceil(ratio), size=500)
    whole = counts - counts % ratio.denominator  # Their products are whole numbers.
    counts = np.concatenate([counts, whole, whole + 1])
    actual = jax.jit(lambda counts: _ceil_product(counts, ratio, 31))(counts.astype(np.int32))
    assert actual.tolist() == [math.ceil(count * ratio) for count in counts.tolist()]


@pytest.mark.parametrize("form", [np.array, lambda ids: np.array(ids, np.uint64), list])
def test_ids_beyond_32_bits_are_skipped(form):
    def results(ids):
        routing, logits = Routing(ids, np.ones((2, 2))), LOGITS[0, :2]
        losses = load_balance_loss(logits, routing), sequence_balance_loss(logits, routing)
        return route(logits, 2, ids=ids), apply_capacity(routing, 8, 4.0), losses

    wide, skipped = form([[2**32, 5], [2**40 + 1, 2]]), np.int32([[-1, 5], [-1, 2]])
    actual, expected = jax.jit(lambda: (results(wide), results(skipped)))()
    jax.tree.map(np.testing.assert_array_equal, actual, expected)


def everything(logits, **rule):
    mask = logits[..., 0] > 0
    routing = route(logits, 2, mask=mask, **rule)
    granted, _ = apply_capacity(routing, 8, 1.1, mask=mask)
    losses = [
        loss(logits, routing, mask=mask) for loss in (load_balance_loss, sequence_balance_loss)
    ]
    return (granted.weights**2).sum() + sum(losses) + moe_jax.z_loss(logits, mask=mask)


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize(
    "rule",
    [
        {"score": "sigmoid", "bias": normal(8), "num_groups": 4, "top_groups": 2},
        {"score": "sqrtsoftplus", "renormalize": False, "scale": np.float64(2.5)},
        {"sparsemixer": np.float64(0.1), "scale": np.int32(2)},
    ],
    ids=["groups", "sqrtsoftplus", "sparsemixer"],
)
def test_nothing_is_promoted_implicitly(rule, x64):
    with (
        jax.numpy_rank_promotion("raise"),
        jax.numpy_dtype_promotion("strict"),
        jax.enable_x64(x64),
    ):
        both = jax.value_and_grad(lambda logits: everything(logits, **rule))
        value, gradient = jax.eval_shape(both, LOGITS.astype(jnp.bfloat16))
        bias = moe_jax.update_selection_bias(np.zeros(2), [1, 3], rate=np.float16(0.5))
    assert (value.dtype, gradient.dtype, bias.tolist()) == (jnp.float32, jnp.bfloat16, [0.5, -0.5])


def test_routing_its_losses_and_capacity_take_a_symbolic_batch():
    function = jax.jit(lambda logits: everything(logits, num_groups=4, top_groups=2))
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, s, 8"), jnp.float32)
    exported = jax.export.export(function)(shape)
    np.testing.assert_allclose(exported.call(LOGITS), function(LOGITS), rtol=1e-6)
