import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from moe_jax.routing.balance import load_balance_loss, sequence_balance_loss, z_loss
from moe_jax.routing.capacity import apply_capacity
from moe_jax.runner.route import route
from tests.routing.oracle import normal, relative_error

RULE = {"score": "sigmoid", "bias": 0.2 * normal(12, seed=1), "num_groups": 4, "top_groups": 2}
LOGITS, MASK = normal(8, 6, 12), normal(8, 6, seed=2) > -1
both_meshes = pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto], ids=str)


def objective(logits, mask):
    routing = route(logits, 3, mask=mask, **RULE)
    loss = (routing.weights**2).sum() + z_loss(logits, mask=mask)
    for balance in (load_balance_loss, sequence_balance_loss):
        loss += balance(logits, routing, score="sigmoid", mask=mask)
    return loss, routing.ids


gradient_and_ids = jax.grad(objective, has_aux=True)


def sharded(kind, *arrays):
    mesh = jax.make_mesh((4, 2), ("batch", "sequence"), axis_types=(kind, kind))
    return jax.device_put(arrays, NamedSharding(mesh, P("batch", "sequence")))


def test_vmap_of_grad_equals_a_loop():
    gradients, ids = jax.jit(jax.vmap(gradient_and_ids))(LOGITS, MASK)
    one_by_one = list(map(jax.jit(gradient_and_ids), LOGITS, MASK))
    assert relative_error(gradients, [gradient for gradient, _ in one_by_one]) < 1e-5
    np.testing.assert_array_equal(ids, [ids for _, ids in one_by_one])


@both_meshes
def test_sharded_tokens_stay_where_they_are(kind):
    expected_gradient, expected_ids = jax.jit(gradient_and_ids)(LOGITS, MASK)
    logits, mask = sharded(kind, LOGITS, MASK)

    compiled = jax.jit(gradient_and_ids).lower(logits, mask).compile()
    gradient, ids = compiled(logits, mask)

    assert not re.search("all-gather|all-to-all", compiled.as_text())
    assert ids.sharding.shard_shape(ids.shape) == (2, 3, 3)
    np.testing.assert_array_equal(ids, expected_ids)
    assert relative_error(gradient, expected_gradient) < 1e-5


@both_meshes
def test_capacity_is_that_of_the_whole_batch(kind):
    capped = jax.jit(lambda z, mask: apply_capacity(route(z, 3), 12, 0.8, mask=mask))
    expected, expected_drops = capped(LOGITS, MASK)
    routing, drops = capped(*sharded(kind, LOGITS, MASK))
    np.testing.assert_array_equal(routing.ids, expected.ids)
    assert drops == expected_drops > 0


def test_inside_a_callers_shard_map():
    mesh = jax.make_mesh((8,), ("batch",))
    mapped = jax.shard_map(gradient_and_ids, mesh=mesh, in_specs=P("batch"), out_specs=P("batch"))
    gradient, ids = jax.jit(mapped)(
        *jax.device_put((LOGITS, MASK), NamedSharding(mesh, P("batch")))
    )
    expected_gradient, expected_ids = jax.jit(jax.vmap(gradient_and_ids))(LOGITS, MASK)
    np.testing.assert_array_equal(ids, expected_ids)
    assert relative_error(gradient, expected_gradient) < 1e-5


def assert_backward_uses_forward_routing(make_logits, inputs, policy):
    """Over a scan of layers, only the logits of the chosen experts may get a gradient."""

    def layer(total, layer_input):
        routing = route(make_logits(layer_input), 2, score="sigmoid", renormalize=False)
        return total + (routing.weights**2).sum(), routing.ids

    def model(inputs):
        return jax.lax.scan(jax.checkpoint(layer, policy=policy), 0.0, inputs)

    gradient, ids = jax.jit(jax.grad(model, has_aux=True))(inputs)
    chosen = (np.asarray(ids)[..., None] == np.arange(inputs.shape[-1])).any(axis=-2)
    np.testing.assert_array_equal(np.asarray(gradient) != 0, chosen)


def test_bf16_logits_route_alike_whether_or_not_they_are_fused_into_the_router():
    """`jax.checkpoint` may fuse them in one pass and not in the other."""
    inputs = (1.5 + 0.02 * normal(64, 8)).astype(jnp.bfloat16)
    make_logits = jax.jit(lambda z: z * 0.7)
    fused = jax.jit(lambda z: route(make_logits(z), 2))(inputs)
    stored = jax.jit(lambda logits: route(logits, 2))(make_logits(inputs))
    np.testing.assert_array_equal(fused.ids, stored.ids)
    np.testing.assert_allclose(fused.weights, stored.weights, rtol=1e-6)


def test_saving_the_ids_keeps_the_routing_even_if_recomputed_logits_differ():
    calls = itertools.count()

    def jittered(z):
        def fresh_noise(_):
            return normal(64, 8, seed=next(calls))

        return z + jax.pure_callback(fresh_noise, jax.typeof(z), jax.lax.stop_gradient(z))

    policy = jax.checkpoint_policies.save_only_these_names("moe_ids")
    assert_backward_uses_forward_routing(jittered, normal(3, 64, 8), policy)
    assert next(calls) == 6
