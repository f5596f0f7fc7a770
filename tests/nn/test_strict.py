"""The layer under JAX's strict modes and `jax.export`, and with ids too wide for JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from moe_jax import Routing
from tests.nn.layers import AND_THE_REST, EVERYTHING, abstract_layer, call, make_layer
from tests.routing.oracle import normal

X = normal(2, 7, 16)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    "options",
    [
        EVERYTHING | {"num_groups": 3, "top_groups": 2, "capacity_factor": 1.1},
        EVERYTHING | AND_THE_REST | {"weight_on_input": True, "param_dtype": "float16"},
        {"hash_vocab_size": 9, "sparsemixer": 0.01, "scale": np.float16(2)},
    ],
    ids=["groups", "structures", "hash"],
)
def test_nothing_is_promoted_implicitly(options, dtype):
    def loss(layer, x):
        y, aux = layer(x, mask=X[..., 0] > 0, token_ids=np.ones((2, 7), np.uint8), return_aux=True)
        losses = aux.balance_loss + aux.sequence_balance_loss + aux.z_loss
        return y.sum(dtype=jnp.float32) + losses

    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        layer = abstract_layer(**options)
        _, dx = nnx.eval_shape(nnx.grad(loss, argnums=(0, 1)), layer, X.astype(jnp.dtype(dtype)))
    assert (dx.shape, dx.dtype) == (X.shape, dtype)


def test_a_routing_and_aux_cross_a_serialised_function():
    layer = make_layer(**EVERYTHING)
    routing = Routing(np.tile(np.int32([4, 1]), (2, 7, 1)), normal(2, 7, 2))
    function = jax.jit(lambda x, routing: call(layer, x, routing=routing))
    stored = jax.export.export(function)(X, routing).serialize()
    actual, expected = jax.export.deserialize(stored).call(X, routing), function(X, routing)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6), actual, expected)


def test_a_symbolic_batch_is_refused_with_the_way_out():
    layer = make_layer(**EVERYTHING | AND_THE_REST, capacity_factor=1.0)
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 16"), jnp.float32)
    with pytest.raises(ValueError, match=r"symbolic shape .* each batch size"):
        jax.export.export(jax.jit(lambda x: layer(x)))(x)


@pytest.mark.parametrize("form", [np.array, list])
def test_ids_beyond_32_bits_are_skipped(form):
    layer, x = make_layer(hash_vocab_size=9), X[0, :2]
    given = Routing(form([[2**32, 2**32 + 1], [-(2**32), 3]]), np.ones((2, 2)))
    by_hash, by_routing = jax.jit(
        lambda: (layer(x, token_ids=form([2**32, 3])), layer(x, routing=given))
    )()
    for y in (by_hash, by_routing):
        assert y.any(axis=-1).tolist() == [False, True]
