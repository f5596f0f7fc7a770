import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from moe_jax.runner.route import route
from tests.routing.oracle import SCORES, normal, relative_error, route_slowly

BIAS = 0.2 * normal(12, seed=1)
GROUPS = {"num_groups": 4, "top_groups": 2}
RULES = {
    "softmax": {"renormalize": False},
    "top-k then softmax": {},
    "biased softmax": {"bias": BIAS},
    "sigmoid": {"score": "sigmoid"},
    "biased sigmoid": {"score": "sigmoid", "bias": BIAS, "renormalize": False, "scale": 2.5},
    "grouped": {**GROUPS, "renormalize": False},
    "grouped by top two": {**GROUPS, "group_score": "top2"},
    "biased grouped": {**GROUPS, "score": "sigmoid", "bias": BIAS, "scale": 2.5},
    "biased grouped by max": {**GROUPS, "score": "sigmoid", "bias": BIAS, "group_score": "max"},
    "groups of one": {"num_groups": 12, "top_groups": 5, "bias": BIAS},
    "llama4": {"score": "sigmoid", "renormalize": False},
    "sqrtsoftplus": {"score": "sqrtsoftplus", "bias": BIAS, "scale": 1.5},
    "raw sqrtsoftplus": {"score": "sqrtsoftplus", "renormalize": False},
}
every_rule = pytest.mark.parametrize("rule", RULES.values(), ids=RULES.keys())


def jit_route(logits, top_k, **options):
    return jax.jit(functools.partial(route, top_k=top_k, **options))(logits)


@every_rule
def test_rule_matches_a_token_by_token_loop(rule):
    logits = 2 * normal(5, 21, 12)
    ids, weights = route_slowly(logits.reshape(-1, 12), 3, **rule)

    routing = jit_route(logits, 3, **rule)

    assert (routing.ids.dtype, routing.weights.dtype) == (jnp.int32, jnp.float32)
    np.testing.assert_array_equal(routing.ids, ids.reshape(5, 21, 3))
    np.testing.assert_allclose(routing.weights, weights.reshape(5, 21, 3), rtol=1e-5)


@every_rule
def test_gradient_matches_finite_differences(rule):
    logits, direction, cotangent = normal(9, 12), normal(9, 12, seed=2), normal(9, 3, seed=3)
    step = 1e-6 * direction.astype(np.float64)
    ahead, behind = (route_slowly(logits + sign * step, 3, **rule)[1] for sign in (1, -1))

    def loss(z):
        return (route(z, 3, **rule).weights * cotangent).sum()

    slope = (jax.jit(jax.grad(loss))(logits) * direction).sum()

    assert relative_error(slope, ((ahead - behind) * cotangent).sum() / 2e-6) < 1e-4


@pytest.mark.parametrize(("tokens", "experts", "top_k"), [(1, 1, 1), (1, 5, 5), (7, 60, 3)])
def test_awkward_sizes(tokens, experts, top_k):
    logits = normal(tokens, experts)
    ids, weights = route_slowly(logits, top_k)
    routing = jit_route(logits, top_k)
    np.testing.assert_array_equal(routing.ids, ids)
    np.testing.assert_allclose(routing.weights, weights, rtol=1e-5)


@pytest.mark.parametrize("leading", [(0,), (2, 0), ()])
def test_no_tokens_or_no_token_axis(leading):
    routing = jit_route(normal(*leading, 12), 3, **RULES["biased grouped"])
    assert routing.ids.shape == routing.weights.shape == (*leading, 3)


def test_dropped_groups_lose_even_to_negative_scores():
    options = {"score": "sigmoid", "num_groups": 2, "top_groups": 1, "renormalize": False}
    routing = jit_route(jnp.zeros((1, 4)), 2, bias=jnp.array([-1.0, -1, -2, -2]), **options)
    assert routing.ids.tolist() == [[0, 1]]
    assert routing.weights.tolist() == [[0.5, 0.5]]


def test_biased_groups_rank_by_their_top_two():
    bias = jnp.array([0.9, 0.1, 0.6, 0.6]) - 0.5
    routing = jit_route(jnp.zeros((1, 4)), 2, score="sigmoid", bias=bias, num_groups=2)
    assert routing.ids.tolist() == [[2, 3]]


def test_dropped_groups_lose_even_to_minus_infinity():
    routing = jit_route(jnp.array([[0, 0, -jnp.inf, 1]]), 2, score="sigmoid", num_groups=2)
    assert routing.ids.tolist() == [[3, 2]]
    assert routing.weights.tolist() == [[1, 0]]


@pytest.mark.parametrize(
    "name", ["top-k then softmax", "grouped", "biased grouped", "sqrtsoftplus"]
)
def test_rows_that_are_not_finite_get_distinct_ids_and_harm_no_others(name):
    clean = normal(9, 12)
    logits = clean.copy()
    logits[:4] = np.array([np.nan, -np.nan, np.inf, -np.inf])[:, None]
    logits[4, ::3] = np.nan, -np.nan, np.inf, -np.inf
    ids, weights = route_slowly(clean[5:], 3, **RULES[name])

    routing = jit_route(logits, 3, **RULES[name])

    assert all(len(set(row) & set(range(12))) == 3 for row in routing.ids.tolist())
    np.testing.assert_array_equal(routing.ids[5:], ids)
    np.testing.assert_allclose(routing.weights[5:], weights, rtol=1e-5)


def test_one_nan_logit_shows_in_the_weights():
    assert np.isnan(jit_route(jnp.array([[3, 2, -np.nan, 1]]), 2).weights).all()


@pytest.mark.parametrize("backend", ["auto", "xla", "reference"])
@pytest.mark.parametrize("groups", [{}, GROUPS])
def test_ties_go_to_the_lower_expert(backend, groups):
    logits = jnp.array([[1.0] * 8, [-0.0, -0.0, 0, 0, 0, 0, 0, 0]])
    assert jit_route(logits, 2, backend=backend, **groups).ids.tolist() == [[0, 1], [0, 1]]


@pytest.mark.parametrize(
    "logits", [np.array([7, 8, 9, 10], jnp.bfloat16), np.array([70, 80, 90, 100], np.float32)]
)
@pytest.mark.parametrize("groups", [{}, {"num_groups": 2}])
def test_saturated_scores_still_rank(logits, groups):
    assert jit_route(logits, 2, score="sigmoid", **groups).ids.tolist() == [3, 2]


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_half_precision_logits_are_scored_in_float32(dtype):
    logits = normal(50, 12).astype(dtype)
    _, weights = route_slowly(logits, 3)
    np.testing.assert_allclose(jit_route(logits, 3).weights, weights, rtol=1e-5)


@pytest.mark.parametrize("score", SCORES)
@pytest.mark.parametrize("level", [-100.0, -1000.0])
def test_tiny_scores_renormalise_with_finite_gradients(score, level):
    def first_weight(logits):
        weights = route(logits, 2, score=score, scale=2.5).weights
        return weights[0], weights

    gradient, weights = jax.jit(jax.grad(first_weight, has_aux=True))(jnp.full(4, level))

    slope = 2.5 / 4 * (0.5 if score == "sqrtsoftplus" else 1)
    np.testing.assert_allclose(weights, [1.25, 1.25], rtol=1e-6)
    np.testing.assert_allclose(gradient, [slope, -slope, 0, 0], rtol=1e-5)


@pytest.mark.parametrize("renormalize", [True, False])
def test_padding_is_skipped_and_its_nans_reach_no_gradient(renormalize):
    logits, mask = normal(8, 12), np.array([1, 0, 1, 1, 0, 1, 0, 1], bool)
    ids, weights = route_slowly(logits[mask], 3, renormalize=renormalize)
    logits[~mask] = np.nan

    def loss(logits):
        routing = route(logits, 3, renormalize=renormalize, mask=mask)
        return (routing.weights**2).sum(), routing

    gradient, routing = jax.jit(jax.grad(loss, has_aux=True))(logits)

    np.testing.assert_array_equal(routing.ids[mask], ids)
    np.testing.assert_allclose(routing.weights[mask], weights, rtol=1e-5)
    np.testing.assert_array_equal(routing.ids[~mask], -1)
    np.testing.assert_array_equal(routing.weights[~mask], 0)
    np.testing.assert_array_equal(gradient[~mask], 0)
    assert np.isfinite(gradient).all()


@pytest.mark.parametrize("score", SCORES)
@pytest.mark.parametrize("renormalize", [True, False])
def test_given_ids_are_only_weighed(score, renormalize):
    logits = normal(4, 6)
    ids = np.array([[5, 0, 2], [1, 1, 4], [-1, 3, 6], [-7, 99, -1]])
    routed = (ids >= 0) & (ids < 6)
    weights = routed * np.take_along_axis(SCORES[score](logits), ids % 6, axis=1)
    if renormalize:
        weights[:3] /= weights[:3].sum(axis=1, keepdims=True)

    routing = jit_route(logits, 3, ids=ids, score=score, renormalize=renormalize, scale=1.5)

    np.testing.assert_array_equal(routing.ids, np.where(routed, ids, -1))
    np.testing.assert_allclose(routing.weights, 1.5 * weights, rtol=1e-5)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"top_k": 13}, ValueError, "top_k=13 .* 12"),
        ({"top_k": 0}, ValueError, "top_k=0"),
        ({"top_k": 2.0}, TypeError, "top_k=2.0 must be an int"),
        ({"score": "tanh"}, ValueError, "'tanh'.*softmax, sigmoid"),
        ({"backend": "cutlass"}, ValueError, "cutlass"),
        ({"num_groups": 5}, ValueError, "num_groups=5 must divide the 12"),
        ({"top_groups": 2}, ValueError, "top_groups=2 .* num_groups=1"),
        ({"num_groups": 6}, ValueError, "top_k=3 is more than the 2 experts"),
        ({"group_score": "mean"}, ValueError, "'mean'"),
        ({"bias": np.zeros(11)}, ValueError, r"\(11,\).*\(12,\)"),
        ({"mask": np.ones(5, bool)}, ValueError, r"\(5,\).*\(4,\)"),
        ({"mask": np.zeros(4)}, TypeError, "mask is float32"),
        ({"ids": np.zeros((4, 2), int)}, ValueError, "2 choices .* top_k=3"),
        ({"ids": np.zeros((5, 3), int)}, ValueError, r"\(5, 3\).*\(4,\)"),
        ({"ids": np.zeros((4, 3))}, TypeError, "ids are float32"),
        ({"logits": np.zeros((4, 12), int)}, TypeError, "logits are int32"),
        ({"logits": 1.0}, ValueError, r"shape \(\)"),
    ],
)
def test_bad_input_is_named(options, error, message):
    with pytest.raises(error, match=message):
        route(**{"logits": normal(4, 12), "top_k": 3, **options})
