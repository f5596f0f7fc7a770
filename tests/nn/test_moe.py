import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from moe_jax.activation import Activation
from moe_jax.nn import MoE, RouterState
from moe_jax.routing.balance import load_balance_loss, sequence_balance_loss, z_loss
from moe_jax.routing.record import Routing
from tests.nn.layers import EVERYTHING, abstract_layer, call, make_layer
from tests.routing.oracle import SCORES, normal, relative_error, route_slowly

X = normal(2, 7, 16)
sigmoid = SCORES["sigmoid"]


def logits_of(layer, x):
    bias = 0 if layer.router_bias is None else np.asarray(layer.router_bias[...])
    return x @ np.asarray(layer.router[...]).T + bias


def layer_slowly(layer, x, ids=None, weights=None):
    """A gated silu layer in NumPy, one slot at a time."""
    state = jax.tree.map(np.asarray, nnx.to_pure_dict(nnx.state(layer)))
    rows = x.reshape(-1, 16)
    if ids is None:
        rule = {"score": layer.score, "bias": state.get("selection_bias")}
        ids, weights = route_slowly(logits_of(layer, rows), layer.top_k, **rule)

    def mlp(row, w13, w2, b13=0, b2=0):
        gate, up = w13 @ row + b13
        return w2 @ (gate * sigmoid(gate) * up) + b2

    y = np.zeros(rows.shape)
    for (token, _), e, weight in zip(np.ndindex(len(rows), 2), ids.flat, weights.flat, strict=True):
        expert = [state[name][e] for name in ("w13", "w2", "b13", "b2") if name in state]
        if e >= 0 and layer.weight_on_input:
            y[token] += layer.scale * mlp(weight * rows[token], *expert)
        elif e >= 0:
            y[token] += layer.scale * weight * mlp(rows[token], *expert)
    if "shared_w13" in state:
        shared = np.stack([mlp(row, state["shared_w13"], state["shared_w2"]) for row in rows])
        y += shared * (sigmoid(rows @ state["shared_gate"].T) if "shared_gate" in state else 1)
    return y.reshape(x.shape)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"scale": 2.5},
        {"scale": 2.5, "shared_size": 12, "backend": "reference"},
        {"scale": 2.5, "shared_size": 12, "weight_on_input": True},
        EVERYTHING,
    ],
    ids=lambda options: ",".join(options),
)
def test_output_matches_a_slot_by_slot_loop(options):
    layer = make_layer(**options)
    assert relative_error(call(layer, X)[0], layer_slowly(layer, X)) < 1e-5


def test_weight_on_input_applies_the_weight_once():
    x, ids = X[0], np.tile([[3, -1]], (7, 1))
    halved = call(make_layer(weight_on_input=True), x, routing=Routing(ids, np.full((7, 2), 0.5)))
    assert relative_error(halved[0], layer_slowly(make_layer(), x / 2, ids, np.ones((7, 2)))) < 1e-5


def test_aux_reports_the_routing_its_counts_and_its_losses():
    layer = make_layer(**EVERYTHING)
    logits = logits_of(layer, X)
    _, aux = call(layer, X)

    bias = np.asarray(layer.selection_bias[...])
    ids, _ = route_slowly(logits.reshape(-1, 6), 2, score="sigmoid", bias=bias)
    np.testing.assert_array_equal(aux.routing.ids, ids.reshape(2, 7, 2))
    np.testing.assert_array_equal(aux.counts, np.bincount(ids.ravel(), minlength=6))
    assert (aux.counts.dtype, aux.dropped) == (jnp.int32, 0)
    balance = (load_balance_loss, sequence_balance_loss)
    expected = [
        jax.jit(loss, static_argnames="score")(logits, aux.routing, score="sigmoid")
        for loss in balance
    ]
    np.testing.assert_allclose([aux.balance_loss, aux.sequence_balance_loss], expected, rtol=1e-5)
    np.testing.assert_allclose(aux.z_loss, jax.jit(z_loss)(logits), rtol=1e-5)


def test_padding_changes_no_output_loss_count_or_gradient():
    layer = make_layer(**EVERYTHING, capacity_factor=1.0)
    padded = np.concatenate([X[0, :5], np.full((3, 16), np.nan, np.float32)])

    def loss(layer, x, mask):
        y, aux = layer(x, mask=mask, return_aux=True)
        return (y**2).sum() + aux.balance_loss + aux.z_loss, (y, aux)

    gradient = nnx.jit(nnx.grad(loss, has_aux=True))
    grads, (y, aux) = gradient(layer, padded, np.arange(8) < 5)
    grads_alone, (y_alone, alone) = gradient(layer, X[0, :5], None)

    np.testing.assert_array_equal(y[5:], 0)
    assert relative_error(y[:5], y_alone) < 1e-5
    assert (aux.counts.tolist(), aux.dropped) == (alone.counts.tolist(), alone.dropped)
    np.testing.assert_allclose(aux.balance_loss, alone.balance_loss, rtol=1e-5)
    assert np.max(jax.tree.leaves(jax.tree.map(relative_error, grads, grads_alone))) < 1e-5


def test_capacity_drops_what_it_reports_and_its_routing_replays():
    layer = make_layer(capacity_factor=0.5)
    y, aux = call(layer, X)
    ids, weights = np.asarray(aux.routing.ids), np.asarray(aux.routing.weights)

    assert aux.counts.sum() == 28
    assert aux.dropped == np.maximum(aux.counts - 3, 0).sum() == (ids < 0).sum() > 0
    assert relative_error(y, layer_slowly(layer, X, ids, weights)) < 1e-5
    assert relative_error(call(layer, X, routing=aux.routing)[0], y) < 1e-6


def test_a_given_routing_is_used_as_it_is_but_masked():
    layer, mask = make_layer(), normal(2, 7, seed=1) > -0.5
    ids, weights = np.random.default_rng(0).integers(-1, 6, (2, 7, 2)), normal(2, 7, 2)
    y, aux = call(layer, X, routing=Routing(ids, weights), mask=mask)
    assert relative_error(y, mask[..., None] * layer_slowly(layer, X, ids, weights)) < 1e-5
    assert aux.counts.sum() == (ids[mask] >= 0).sum()


def test_hash_layer_looks_up_its_experts_and_skips_unknown_tokens():
    layer = make_layer(hash_vocab_size=50)
    table = np.asarray(layer.hash_table[...])
    _, aux = call(layer, X[0, :4], token_ids=np.array([49, 3, -1, 50]))
    assert aux.routing.ids.tolist() == [*table[[49, 3]].tolist(), [-1, -1], [-1, -1]]


@pytest.mark.parametrize("shape", [(16,), (0, 16), (2, 0, 16), (2, 3, 1, 16)])
def test_any_leading_shape(shape):
    layer, x = make_layer(**EVERYTHING), normal(*shape)
    y, aux = call(layer, x)
    assert (y.shape, aux.counts.sum()) == (shape, x.size // 16 * 2)
    assert np.isfinite([aux.balance_loss, aux.sequence_balance_loss, aux.z_loss]).all()


@pytest.mark.parametrize(
    ("dtype", "param_dtype", "x_dtype", "y_dtype"),
    [
        (None, "float32", "bfloat16", "bfloat16"),
        (None, "bfloat16", "float32", "float32"),
        ("float16", "bfloat16", "float32", "float16"),
    ],
)
def test_output_has_the_layers_dtype_or_else_that_of_x(dtype, param_dtype, x_dtype, y_dtype):
    layer = abstract_layer(**EVERYTHING, dtype=dtype, param_dtype=param_dtype)
    y, aux = jax.eval_shape(call, layer, jnp.ones((3, 16), x_dtype))
    assert (y.dtype, aux.routing.weights.dtype) == (y_dtype, jnp.float32)
    assert {leaf.dtype.name for leaf in jax.tree.leaves(nnx.state(layer, nnx.Param))} == {
        param_dtype
    }
    assert layer.selection_bias.dtype == jnp.float32


def test_the_layout_of_the_saved_state():
    def layout(kind, **options):
        state = nnx.state(abstract_layer(**options), kind)
        return jax.tree.map(lambda leaf: leaf.shape, nnx.to_pure_dict(state))

    assert layout(nnx.Param, **EVERYTHING) == {
        "router": (6, 16),
        "router_bias": (6,),
        "w13": (6, 2, 8, 16),
        "w2": (6, 16, 8),
        "b13": (6, 2, 8),
        "b2": (6, 16),
        "shared_w13": (2, 12, 16),
        "shared_w2": (16, 12),
        "shared_gate": (1, 16),
    }
    assert layout(RouterState, **EVERYTHING) == {"selection_bias": (6,)}
    assert layout(RouterState, hash_vocab_size=50) == {"hash_table": (50, 2)}
    ungated = layout(..., activation=Activation("relu2", gated=False))
    assert ungated == {"router": (6, 16), "w13": (6, 8, 16), "w2": (6, 16, 8)}


def test_each_matrix_is_drawn_with_its_own_fan_in():
    layer = MoE(256, 64, 16, 2, rngs=nnx.Rngs(0))
    for name, fan_in in {"router": 256, "w13": 256, "w2": 64}.items():
        values = np.asarray(getattr(layer, name)[...])
        assert values.std() == pytest.approx(fan_in**-0.5, rel=0.05), name
    correlation = np.corrcoef(np.asarray(layer.w13[...]).reshape(32, -1))
    assert np.abs(correlation - np.eye(32)).max() < 0.05


def test_given_initialisers_see_one_matrix_or_vector_as_in_a_linear_layer():
    def fans(key, shape, dtype):
        return jnp.full(shape, 100 * shape[0] + shape[-1], dtype)

    build = nnx.jit(
        lambda: MoE(16, 8, 6, 2, **EVERYTHING, kernel_init=fans, bias_init=fans, rngs=nnx.Rngs(0))
    )
    state = nnx.to_pure_dict(nnx.state(build()))
    assert {name: np.unique(np.asarray(value)).item() for name, value in state.items()} == {
        "router": 1606,
        "router_bias": 606,
        "selection_bias": 0,
        "w13": 1608,
        "w2": 816,
        "b13": 808,
        "b2": 1616,
        "shared_w13": 1612,
        "shared_w2": 1216,
        "shared_gate": 1601,
    }


def test_a_fresh_hash_table_gives_each_token_different_experts():
    table = jax.jit(
        lambda: MoE(16, 8, 6, 2, hash_vocab_size=50, rngs=nnx.Rngs(0)).hash_table[...]
    )()
    assert all(first != second for first, second in table.tolist())
    assert set(np.asarray(table).flat) == set(range(6))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"top_k": 7}, ValueError, "top_k=7 .* 6"),
        ({"rngs": 0}, TypeError, r"type int .* nnx.Rngs\(seed\)"),
        ({"rngs": jax.random.key(0)}, TypeError, r"nnx.Rngs\(seed\)"),
        ({"hidden_size": 0}, ValueError, "hidden_size=0"),
        ({"intermediate_size": 8.0}, TypeError, "intermediate_size=8.0"),
        ({"activation": "mish"}, ValueError, "'mish'"),
        ({"score": "tanh"}, ValueError, "'tanh'"),
        ({"backend": "cutlass"}, ValueError, "cutlass"),
        ({"num_groups": 4}, ValueError, "num_groups=4"),
        ({"capacity_factor": -1}, ValueError, "capacity_factor=-1"),
        ({"use_shared_gate": True}, ValueError, "shared_size"),
        ({"hash_vocab_size": 9, "use_selection_bias": True}, ValueError, "hash table"),
        ({"param_dtype": jnp.int8}, TypeError, "param_dtype is int8"),
        (
            {"kernel_init": nnx.with_partitioning(nnx.initializers.ones, (None, "x"))},
            TypeError,
            "plain array",
        ),
    ],
)
def test_bad_settings_are_named(options, error, message):
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_experts": 6, "top_k": 2}
    with pytest.raises(error, match=message):
        MoE(**{**sizes, "rngs": nnx.Rngs(0), **options})


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"x": X.astype(int)}, TypeError, "x is int32"),
        ({"x": X[..., :9]}, ValueError, r"\(2, 7, 9\).*16"),
        ({"mask": np.ones(7, bool)}, ValueError, r"mask has shape \(7,\)"),
        ({}, ValueError, "pass token_ids"),
        ({"token_ids": np.ones(7, int)}, ValueError, r"token_ids have shape \(7,\)"),
        ({"token_ids": np.ones((2, 7))}, TypeError, "token_ids are float32"),
        ({"routing": Routing(np.ones((7, 2), int), np.ones((7, 2)))}, ValueError, r"\(7, 2\)"),
    ],
)
def test_bad_input_is_named(arguments, error, message):
    with pytest.raises(error, match=message):
        call(make_layer(hash_vocab_size=50, dtype=jnp.bfloat16), **{"x": X, **arguments})
