import jax
import numpy as np
import pytest

from moe_jax import route
from tests.routing.oracle import normal, relative_error, sparsemixer_slowly

LOGITS = normal(200, 13) + normal(200, 1, seed=1)  # In some rows the best logits are negative.


def mix(logits, top_k=2, eps=0.1, **options):
    options = {"renormalize": False} | options
    return jax.jit(lambda logits: route(logits, top_k, sparsemixer=eps, **options))(logits)


@pytest.mark.parametrize(("top_k", "eps"), [(2, 0.01), (5, 0.3), (13, 0.1)])
def test_each_slot_is_weighed_among_its_rivals(top_k, eps):
    ids, weights = sparsemixer_slowly(LOGITS, top_k, eps)
    assert 0 < (weights < 1).mean() < 1
    # The kernel lacks this rule, so XLA must route even when the kernel is asked for.
    routing = mix(LOGITS, top_k, eps, scale=2.0, backend="mosaic")
    np.testing.assert_array_equal(routing.ids, ids)
    np.testing.assert_allclose(routing.weights, 2 * weights, rtol=1e-5)


def test_given_ids_are_weighed_and_renormalised_without_the_skipped_ones():
    ids, weights = sparsemixer_slowly(LOGITS, 2, 0.1)
    routing = mix(LOGITS, 3, ids=np.insert(ids, 1, -1, axis=1), renormalize=True)
    expected = np.insert(weights / weights.sum(1, keepdims=True), 1, 0, axis=1)
    np.testing.assert_allclose(routing.weights, expected, rtol=1e-5)


def test_the_gradient_matches_finite_differences_and_spares_padding():
    mask, cotangent = np.arange(200) < 150, normal(200, 2, seed=2)
    padded = np.where(mask[:, None], LOGITS, np.nan)
    gradient = jax.jit(jax.grad(lambda z: (mix(z, mask=mask).weights * cotangent).sum()))(padded)
    step = 1e-7 * normal(200, 13, seed=3).astype(np.float64)
    ahead, behind = (sparsemixer_slowly(LOGITS + s, 2, 0.1)[1] for s in (step, -step))
    expected = mask * ((ahead - behind) * cotangent).sum(1) / 2
    assert relative_error((np.asarray(gradient) * step).sum(1), expected) < 1e-5


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"eps": True}, TypeError, "sparsemixer=True must be a number"),
        ({"eps": -0.1}, ValueError, "sparsemixer=-0.1"),
        ({"score": "sigmoid"}, ValueError, 'score="softmax"'),
    ],
)
def test_bad_settings_are_named(options, error, message):
    with pytest.raises(error, match=message):
        mix(LOGITS, **options)
