"""`layer(x, ids=)`: the caller's experts, weighed by the router."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from moe_jax import Routing, fused_moe
from tests.layers import assert_close
from tests.nn.layers import AND_THE_REST, EVERYTHING, abstract_layer, call, make_layer
from tests.routing.oracle import normal

X, MASK = normal(3, 5, 16), normal(3, 5, seed=1) > -0.8
IDS = np.argsort(normal(3, 5, 6, seed=2))[..., :2].astype(np.int32)
TOKEN_IDS = np.arange(15).reshape(3, 5) % 10  # The tables have 9 rows.


@jax.jit
def trained(layer, x, **arguments):
    def loss(layer, x):
        y, aux = layer(x, return_aux=True, **arguments)
        return (y * X).sum() + aux.balance_loss + aux.sequence_balance_loss, (y, aux)

    return nnx.grad(loss, argnums=(0, 1), has_aux=True)(layer, x)


def test_the_router_weighs_the_given_experts_and_learns_from_them():
    layer = make_layer(backend="reference")

    def by_hand(router):
        odds = jnp.exp(jnp.take_along_axis(X @ router.T, IDS, -1))
        routing = Routing(IDS, odds / odds.sum(-1, keepdims=True))
        return (fused_moe(X, routing, layer.experts, backend="reference") * X).sum()

    def gradient(**arguments):
        loss = nnx.value_and_grad(lambda layer: (layer(X, **arguments) * X).sum())
        value, gradients = nnx.jit(loss)(layer)
        return value, gradients["router"][...]

    assert_close(gradient(ids=IDS), jax.jit(jax.value_and_grad(by_hand))(layer.router[...]), 1e-5)
    assert not gradient(routing=Routing(IDS, np.ones(IDS.shape)))[1].any()


@pytest.mark.parametrize(
    "options",
    [
        EVERYTHING | AND_THE_REST | {"num_groups": 3, "top_groups": 2},
        {"hash_vocab_size": 9, "sparsemixer": 0.1, "renormalize": False},
    ],
    ids=["structures", "hash"],
)
def test_replaying_its_own_choice_for_some_tokens_changes_nothing(options):
    layer = make_layer(**options, backend="reference")
    arguments = {"mask": MASK, "token_ids": TOKEN_IDS}
    expected = trained(layer, X, **arguments)
    ids = np.array(expected[1][1].routing.ids)
    ids[:, ::2] = -1, -7

    assert_close(trained(layer, X, ids=ids, **arguments), expected, 1e-6)


def test_only_a_token_of_negative_ids_is_routed_and_padding_never():
    layer = make_layer(identity_experts=2)
    ids = np.int16([[-1, -1], [7, -1], [8, 99], [3, 1], [-1, -1]])
    mask = np.array([True, True, True, False, False])

    y, aux = call(layer, X[0], ids=ids, mask=mask)

    usual = call(layer, X[0])[1].routing.ids[0].tolist()
    assert aux.routing.ids.tolist() == [usual, [7, -1], *[[-1, -1]] * 3]
    assert aux.counts.tolist() == np.bincount([*usual, 7], minlength=8).tolist()
    np.testing.assert_allclose(y[1], X[0, 1], rtol=1e-6)  # The identity, at a weight of 1.
    assert not y[2:].any()


def test_the_capacity_applies_to_given_ids():
    _, aux = call(make_layer(capacity_factor=1.0), X[0], ids=np.uint8([[4, 2]] * 5))
    assert aux.routing.ids.tolist() == [[4, 2]] * 2 + [[-1, -1]] * 3
    assert (aux.dropped, aux.counts[4]) == (6, 5)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"ids": IDS, "routing": Routing(IDS, 1.0 * IDS)}, ValueError, "ids or routing, not both"),
        ({"ids": IDS[..., :1]}, ValueError, "1 choices per token, but top_k=2"),
        ({"ids": IDS[0]}, ValueError, r"must be the tokens' shape \(3, 5\)"),
        ({"ids": 1.0 * IDS}, TypeError, "must be integers"),
    ],
)
def test_bad_ids_are_refused(arguments, error, message):
    with pytest.raises(error, match=message):
        nnx.eval_shape(lambda layer: layer(X, **arguments), abstract_layer())
