import re

import flax.linen
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from moe_jax.nn import MoE, RouterState
from moe_jax.routing.balance import update_selection_bias
from tests.nn.layers import EVERYTHING, abstract_layer, call, make_layer
from tests.nn.storage import bits, through_orbax
from tests.routing.oracle import normal, relative_error

X = normal(8, 6, 16)


def objective(layer, x):
    y, aux = layer(x, return_aux=True)
    losses = aux.balance_loss + aux.sequence_balance_loss + aux.z_loss
    return (y.astype(jnp.float32) ** 2).mean() + 0.1 * losses


gradients = nnx.jit(nnx.grad(objective))


def worst_error(tree, expected):
    return np.max(list(map(relative_error, jax.tree.leaves(tree), jax.tree.leaves(expected))))


def test_every_parameters_gradient_matches_finite_differences():
    layer = make_layer(**EVERYTHING)
    value = jax.jit(objective)
    for name, gradient in nnx.to_pure_dict(gradients(layer, X)).items():
        variable, norm = getattr(layer, name), np.linalg.norm(gradient)
        start, step, values = variable[...], 2e-3 * np.asarray(gradient) / norm, []
        for sign in (1, -1, 0):
            variable.set_value(start + sign * step)
            values.append(value(layer, X))
        assert (values[0] - values[1]) / 4e-3 == pytest.approx(norm, rel=1e-2), name


def test_float32_parameters_with_bf16_compute():
    x = X.astype(jnp.bfloat16).astype(np.float32)
    mixed = gradients(make_layer(**EVERYTHING, dtype=jnp.bfloat16), x)
    assert {leaf.dtype.name for leaf in jax.tree.leaves(mixed)} == {"float32"}
    assert 1e-4 < worst_error(mixed, gradients(make_layer(**EVERYTHING), x)) < 2e-2


def test_it_trains_and_only_the_update_rule_moves_the_selection_bias():
    layer, target = make_layer(**EVERYTHING, dtype=jnp.bfloat16), np.tanh(X[..., ::-1])
    optimizer = nnx.Optimizer(layer, optax.adamw(2e-2, weight_decay=0.1), wrt=nnx.Param)
    expected_bias = np.array(layer.selection_bias[...])

    @nnx.jit
    def step(layer, optimizer):
        def loss(layer):
            y, aux = layer(X, return_aux=True)
            return ((y - target) ** 2).mean() + 0.01 * aux.balance_loss, aux.counts

        (value, counts), grads = nnx.value_and_grad(loss, has_aux=True)(layer)
        optimizer.update(layer, grads)
        layer.selection_bias[...] = update_selection_bias(layer.selection_bias[...], counts)
        return value, counts

    values, counts = zip(*(step(layer, optimizer) for _ in range(40)), strict=True)

    assert values[-1] < 0.1 * values[0]
    expected_bias += 1e-3 * np.sign(16 - np.array(counts)).sum(axis=0)
    np.testing.assert_allclose(layer.selection_bias[...], expected_bias, atol=1e-6)


@pytest.mark.parametrize(
    "options", [{**EVERYTHING, "param_dtype": jnp.bfloat16}, {"hash_vocab_size": 50}]
)
def test_state_survives_orbax_bit_for_bit(options, tmp_path):
    layer = make_layer(seed=1, **options)
    restored = through_orbax(layer, abstract_layer(**options), tmp_path / "layer")

    assert bits(restored) == bits(layer)
    token_ids = np.arange(48).reshape(8, 6)
    outputs = (call(each, X, token_ids=token_ids)[0] for each in (restored, layer))
    np.testing.assert_array_equal(*outputs)


def test_it_works_inside_a_linen_model():
    class Block(flax.linen.Module):
        @flax.linen.compact
        def __call__(self, x):
            return objective(nnx.bridge.to_linen(MoE, 16, 8, 6, 2, **EVERYTHING, name="moe"), x)

    layer = make_layer(**EVERYTHING)
    kinds = {"params": nnx.Param, "router_state": RouterState}
    variables = {
        name: {"moe": nnx.to_pure_dict(nnx.state(layer, kind))} for name, kind in kinds.items()
    }
    initial = jax.eval_shape(Block().init, jax.random.key(0), X)
    assert jax.tree.map(jnp.shape, initial) == jax.tree.map(jnp.shape, variables)

    grads = jax.jit(jax.grad(Block().apply))(variables, X)["params"]["moe"]
    assert worst_error(grads, nnx.to_pure_dict(gradients(layer, X))) < 1e-5


def test_scan_over_stacked_layers_under_remat_equals_a_loop():
    layers = [make_layer(seed, shared_size=12) for seed in range(3)]
    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *layers)

    def block(x, layer):
        return (x + layer(x), None)

    def scanned(x):
        return (jax.lax.scan(jax.checkpoint(block), x, stacked)[0] ** 2).mean()

    def looped(x):
        for layer in layers:
            x, _ = block(x, layer)
        return (x**2).mean()

    assert relative_error(jax.jit(jax.grad(scanned))(X), jax.jit(jax.grad(looped))(X)) < 1e-5


@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto], ids=str)
def test_data_parallel_gradients_gather_no_tokens(kind):
    expected = gradients(make_layer(**EVERYTHING), X)
    mesh = jax.make_mesh((4, 2), ("data", "model"), axis_types=(kind, kind))
    x = jax.device_put(X, NamedSharding(mesh, P("data")))
    with jax.set_mesh(mesh):
        layer = make_layer(**EVERYTHING, token_spec=P("data") if kind == AxisType.Auto else None)
        compiled = gradients.lower(layer, x).compile()
        grads = compiled(layer, x)
    assert not re.search("all-gather|all-to-all", compiled.as_text())
    assert worst_error(grads, expected) < 1e-5


def test_fsdp_weights_on_an_explicit_mesh():
    layer = make_layer(shared_size=16, use_shared_gate=True, hash_vocab_size=48)
    token_ids = np.arange(48).reshape(8, 6)

    def loss(layer, x, token_ids):
        return (layer(x, token_ids=token_ids) ** 2).mean()

    expected = nnx.jit(nnx.grad(loss))(layer, X, token_ids)

    with jax.set_mesh(jax.make_mesh((2,), ("data",))):

        def split_last(a):
            return jax.device_put(a, P(*[None] * (a.ndim - 1), "data"))

        tokens = jax.device_put((X, token_ids), P("data"))
        grads = nnx.jit(nnx.grad(loss))(jax.tree.map(split_last, layer), *tokens)
    assert worst_error(grads, expected) < 1e-5
