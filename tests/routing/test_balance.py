import functools
import math
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from moe_jax.routing.balance import (
    count_slots,
    load_balance_loss,
    sequence_balance_loss,
    update_selection_bias,
    z_loss,
)
from moe_jax.routing.capacity import apply_capacity
from moe_jax.routing.record import Routing
from moe_jax.runner.route import route
from tests.routing.oracle import SCORES, normal, relative_error, route_slowly

SKEW = np.linspace(-1, 1, 6, dtype=np.float32)


def switch_loss_slowly(logits, score):
    ids, _ = route_slowly(logits, 2, score=score)
    scores = SCORES[score](logits.astype(np.float64))
    mean_share = (scores / scores.sum(axis=1, keepdims=True)).mean(axis=0)
    return 6 * sum((ids == e).mean() * mean_share[e] for e in range(6))


@functools.partial(jax.jit, static_argnames="score")
def losses(logits, mask=None, score="softmax"):
    routing = route(logits, 2, score=score)
    return (
        load_balance_loss(logits, routing, score=score, mask=mask),
        sequence_balance_loss(logits, routing, score=score, mask=mask),
        z_loss(logits, mask=mask),
    )


@pytest.mark.parametrize("score", SCORES)
def test_losses_match_their_formulas_on_the_real_tokens(score):
    logits = normal(2, 2, 8, 6) + SKEW
    mask = np.arange(8) < np.array([[8, 5], [0, 1]])[..., None]
    sequences = [logits[at][mask[at]] for at in np.ndindex(2, 2) if mask[at].any()]
    logits[~mask] = np.nan

    expected = (
        switch_loss_slowly(logits[mask], score),
        np.mean([switch_loss_slowly(sequence, score) for sequence in sequences]),
        np.mean(np.log(np.exp(logits[mask]).sum(axis=1)) ** 2),
    )
    np.testing.assert_allclose(losses(logits, mask, score), expected, rtol=1e-5)


def test_five_real_and_three_masked_tokens_equal_the_five_alone():
    logits, mask = normal(8, 6), np.arange(8) < 5
    logits[5:] = np.nan
    gradient = jax.jit(jax.grad(lambda *args: sum(losses(*args))))
    counts = jax.jit(lambda z, mask=None: count_slots(route(z, 2, mask=mask).ids, 6))

    np.testing.assert_allclose(losses(logits, mask), losses(logits[:5]), rtol=1e-6)
    np.testing.assert_array_equal(counts(logits, mask), counts(logits[:5]))
    assert (
        relative_error(gradient(logits, mask), np.pad(gradient(logits[:5]), [(0, 3), (0, 0)]))
        < 1e-5
    )


def test_perfect_balance_gives_one_and_collapse_gives_e_over_k():
    rotations = np.stack([np.roll(normal(6), shift) for shift in range(6)])
    collapsed = np.tile(np.float32([50, 50, 0, 0, 0, 0]), (6, 1))
    np.testing.assert_allclose(losses(rotations)[:2], 1, rtol=1e-6)
    np.testing.assert_allclose(losses(collapsed)[:2], 3, rtol=1e-6)


@pytest.mark.parametrize("tokens", [0, 4])
def test_no_real_tokens_give_zero(tokens):
    np.testing.assert_array_equal(losses(normal(tokens, 6), np.zeros(tokens, bool)), 0)


def test_balance_gradient_is_linear_in_its_coefficient_and_favours_idle_experts():
    logits = normal(64, 6) + SKEW
    gradient = jax.jit(jax.grad(lambda z, coefficient: coefficient * losses(z)[0]))
    once = gradient(logits, 1.0)
    assert once[:, 0].sum() < 0 < once[:, -1].sum()
    assert relative_error(gradient(logits, 0.01), 0.01 * once) < 1e-5


def test_counts_leave_out_skipped_slots_and_do_not_wrap():
    assert count_slots(jnp.array([[0, -1], [-1, 4], [3, 1]]), 4).tolist() == [1, 1, 0, 1]
    assert count_slots(jnp.ones((300, 2), jnp.uint8), 2).tolist() == [0, 600]


def test_bias_moves_towards_the_mean_load_in_float32():
    counts = np.array([[9, 3, 0], [7, 7, 7], [2, 3, 1]])
    bias = jax.jit(update_selection_bias)(jnp.ones((3, 3), jnp.bfloat16), counts)
    expected = 1 + 1e-3 * np.array([[-1, 1, 1], [0, 0, 0], [0, -1, 1]])
    np.testing.assert_allclose(bias, expected, rtol=1e-7)


def test_bias_updates_even_out_the_load():
    logits = normal(600, 6) + SKEW

    def step(bias, _):
        counts = count_slots(route(logits, 2, score="sigmoid", bias=bias).ids, 6)
        return update_selection_bias(bias, counts, rate=3e-3), counts.max() / 200

    _, overload = jax.lax.scan(step, jnp.zeros(6), length=100)
    assert overload[0] > 1.8
    assert overload[-1] < 1.05


@pytest.mark.parametrize("factor", [0.3, 1, 1.25, 6.0])
def test_capacity_keeps_each_experts_earliest_slots(factor):
    rng = np.random.default_rng(0)
    ids, weights = rng.integers(-1, 5, (3, 11, 2)), normal(3, 11, 2)
    mask = rng.random((3, 11)) < 0.8
    room = [math.ceil(Fraction(str(factor)) * 2 * int(mask.sum()) / 6)] * 6
    expected, lost = np.full_like(ids, -1), 0
    for slot in np.ndindex(ids.shape):
        if mask[slot[:2]] and ids[slot] >= 0:
            room[ids[slot]] -= 1
            if room[ids[slot]] >= 0:
                expected[slot] = ids[slot]
            else:
                lost += 1

    cap = jax.jit(lambda routing: apply_capacity(routing, 6, factor, mask=mask))
    kept, dropped = cap(Routing(ids, weights))

    np.testing.assert_array_equal(kept.ids, expected)
    np.testing.assert_array_equal(kept.weights, np.where(expected >= 0, weights, 0))
    assert dropped == lost
    assert cap(kept)[1] == 0


@pytest.mark.parametrize(("tokens", "capacity"), [(100, 11), (101, 12), (0, 0)])
def test_capacity_rounds_up_only_true_fractions(tokens, capacity):
    routing = Routing(np.zeros((tokens, 1), np.int32), np.ones((tokens, 1), np.float32))
    assert jax.jit(lambda r: apply_capacity(r, 10, 1.1)[1])(routing) == tokens - capacity


def test_capacity_memory_does_not_grow_with_the_experts():
    routing = Routing(np.zeros((4096, 4), np.int32), np.ones((4096, 4), np.float32))

    def scratch(experts):
        compiled = jax.jit(lambda r: apply_capacity(r, experts, 1.0)).lower(routing).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert scratch(512) < 1.5 * scratch(8)


ROUTING = Routing(np.zeros((4, 2), np.int32), np.ones((4, 2), np.float32))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: load_balance_loss(normal(5, 6), ROUTING), ValueError, r"\(4, 2\).*\(5,\)"),
        (lambda: load_balance_loss(normal(4, 6), ROUTING.ids), TypeError, "must be a Routing"),
        (lambda: load_balance_loss(normal(4, 6), ROUTING, score="max"), ValueError, "'max'"),
        (lambda: z_loss(normal(4, 6), mask=np.ones(6, bool)), ValueError, r"\(6,\).*\(4,\)"),
        (lambda: update_selection_bias(np.zeros(6), np.zeros(5)), ValueError, r"\(6,\).*\(5,\)"),
        (lambda: apply_capacity(ROUTING, 6, 0), ValueError, "capacity_factor=0"),
        (lambda: apply_capacity(ROUTING, 6, "1"), TypeError, "capacity_factor='1'"),
        (lambda: apply_capacity(ROUTING, 0, 1), ValueError, "num_experts=0"),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
