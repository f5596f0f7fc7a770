"""The router's norm, cap and scales, identity and latent experts, and the shared one's options."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from moe_jax import Activation, MoE
from tests.nn.layers import AND_THE_REST, EVERYTHING, abstract_layer, call, make_layer
from tests.routing.oracle import SCORES, normal, relative_error, route_slowly, sparsemixer_slowly

X = normal(2, 8, 16)
ALL = EVERYTHING | AND_THE_REST
sigmoid = SCORES["sigmoid"]


def varied_layer(options):
    """Its router's weights outweigh the biases, or every token would choose alike."""
    layer = make_layer(**options)
    layer.router[...] *= 4
    if layer.selection_bias is not None:
        layer.selection_bias[...] /= 10
    return layer


def state_of(layer):
    def dense(variable):
        value = variable.get_value()
        return np.asarray(value.to_dense() if hasattr(value, "scheme") else value, np.float64)

    return {name: dense(variable) for name, variable in nnx.state(layer).items()}


def mlp(row, w13, w2, b13, b2, limit=np.inf):
    if w13.ndim == 2:  # The only ungated activation here is relu2.
        return w2 @ np.maximum(w13 @ row + b13, 0) ** 2 + b2
    gate, up = w13 @ row + b13
    return w2 @ (np.minimum(gate * sigmoid(gate), limit) * up.clip(-limit, limit)) + b2


def slowly(state, options, x, router_input=None):
    """The output and the slots dropped, in float64, one slot at a time."""
    option, rows = options.get, x.reshape(-1, 16).astype(np.float64)

    def norm(values, gain):
        return gain * values / np.sqrt((values**2).mean(-1)[..., None] + option("norm_eps", 1e-6))

    seen = rows if router_input is None else router_input.reshape(-1, 16)
    seen = norm(seen, state["router_norm"]) / 4 if option("use_router_norm") else seen
    logits = seen @ state["router"].T + state.get("router_bias", 0)
    if cap := option("logit_cap"):
        logits = cap * np.tanh(logits / cap)
    if option("sparsemixer"):
        ids, weights = sparsemixer_slowly(logits, 2, option("sparsemixer"))
    else:
        rule = {"score": option("score", "softmax"), "bias": state.get("selection_bias")}
        ids, weights = route_slowly(logits, 2, **rule)
    if option("use_expert_scale"):
        weights = weights * state["expert_scale"][ids]

    room = np.full(6, math.ceil(option("capacity_factor", 99) * ids.size / logits.shape[1]))
    outputs = []
    for row, its_ids, its_weights in zip(rows, ids, weights, strict=True):
        z = state["latent_in"] @ row if option("latent_size") else row
        y = np.zeros_like(z)
        for e, weight in zip(its_ids, its_weights, strict=True):
            if e >= 6:
                y += weight * z
                continue
            room[e] -= 1
            expert = [state[name][e] if name in state else 0 for name in ("w13", "w2", "b13", "b2")]
            if room[e] >= 0:
                on_input = option("weight_on_input")
                y += mlp(weight * z, *expert) if on_input else weight * mlp(z, *expert)
        y *= option("scale", 1)
        y = norm(y, state["latent_norm"]) if option("use_latent_norm") else y
        y = state["latent_out"] @ y if option("latent_size") else y
        if option("shared_size"):
            shared = [state.get(f"shared_{name}", 0) for name in ("w13", "w2", "b13", "b2")]
            limit = option("shared_activation", Activation()).limit or np.inf
            gate = sigmoid(state["shared_gate"] @ row) if option("use_shared_gate") else 1
            y += option("shared_scale", 1) * gate * mlp(row, *shared, limit)
        outputs.append(y)
    return np.reshape(outputs, x.shape), -room.clip(max=0).sum()


@pytest.mark.parametrize(
    "options",
    [
        {"use_router_norm": True, "use_expert_scale": True},
        {"sparsemixer": 0.2, "renormalize": False, "logit_cap": 2.0},
        {"identity_experts": 3, "scale": 2.5, "weight_on_input": True},
        {
            "latent_size": 10,
            "shared_size": 12,
            "shared_activation": Activation("relu2", gated=False),
        },
        ALL,
        ALL | {"capacity_factor": 0.5},
    ],
    ids=lambda options: ",".join(options)[-40:],
)
def test_output_matches_a_slot_by_slot_loop(options):
    layer = varied_layer(options)
    expected, dropped = slowly(state_of(layer), options, X)
    y, aux = call(layer, X)
    assert relative_error(y, expected) < 1e-5
    assert aux.dropped == dropped
    assert (dropped > 0) == ("capacity_factor" in options)
    assert (aux.counts.shape, aux.counts.sum()) == ((6 + layer.identity_experts,), 32)
    assert aux.counts[6:].any() == ("identity_experts" in options)


def test_the_router_may_read_other_tokens_and_its_routing_replays():
    layer, other = varied_layer(ALL), normal(*X.shape, seed=1)
    y, aux = call(layer, X, router_input=other)
    assert relative_error(y, slowly(state_of(layer), ALL, X, other)[0]) < 1e-5
    assert relative_error(call(layer, X, routing=aux.routing)[0], y) < 1e-6
    with pytest.raises(ValueError, match=r"router_input has shape \(8, 16\)"):
        layer(X, router_input=other[0])


def test_quantised_experts_keep_their_biases_and_projections():
    layer = varied_layer(ALL).quantized("int8_w8a16")
    assert relative_error(call(layer, X)[0], slowly(state_of(layer), ALL, X)[0]) < 1e-5


@pytest.mark.parametrize("name", ["shared_w13", "shared_w2"])
def test_one_matrix_of_the_shared_expert_may_be_quantised_alone(name):
    layer = make_layer(shared_size=12)
    setattr(layer, name, getattr(layer.quantized("int8_w8a16"), name))
    expected, _ = slowly(state_of(layer), {"shared_size": 12}, X)
    assert relative_error(jax.jit(lambda layer: layer(X))(layer), expected) < 1e-5


@nnx.jit
def output_and_gradients(layer, x, mask):
    def loss(layer):
        y = layer(x, mask=mask, router_input=x)
        return (y * X[::-1]).sum(), y

    grads, y = nnx.grad(loss, has_aux=True)(layer)
    return y, nnx.to_pure_dict(grads)


def test_gradients_match_the_loops_finite_differences_and_padding_adds_nothing():
    layer, mask = varied_layer(ALL), normal(2, 8, seed=2) > -0.5
    y, grads = output_and_gradients(layer, np.where(mask[..., None], X, np.nan), mask)
    np.testing.assert_array_equal(y[~mask], 0)
    state = state_of(layer)
    assert grads.keys() == state.keys() - {"selection_bias"}
    for name, gradient in grads.items():
        step = 1e-7 * normal(*gradient.shape, seed=3).astype(np.float64)
        ahead, behind = (slowly(state | {name: state[name] + s}, ALL, X)[0] for s in (step, -step))
        expected = ((ahead - behind) * X[::-1])[mask].sum() / 2
        assert (np.asarray(gradient) * step).sum() == pytest.approx(expected, rel=1e-3, abs=0), name


@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto], ids=str)
def test_a_mesh_gives_the_output_and_gradients_of_one_device(kind):
    plain, mask = varied_layer(ALL), normal(2, 8, seed=2) > -0.5
    expected = output_and_gradients(plain, X, mask)
    mesh = jax.make_mesh((2,), ("expert",), axis_types=(kind,))
    with jax.set_mesh(mesh):
        layer = abstract_layer(**ALL, mesh=mesh)
        for name, variable in nnx.state(plain).items():
            spec = P("expert") if name in ("w13", "w2", "b13", "b2") else P()
            getattr(layer, name).set_value(jax.device_put(variable.get_value(), spec))
        x, mask = jax.device_put((X, mask), P("expert"))
        actual = output_and_gradients(layer, x, mask)
    assert max(jax.tree.leaves(jax.tree.map(relative_error, actual, expected))) < 1e-5


def test_the_layout_of_the_saved_state():
    state = nnx.to_pure_dict(nnx.state(abstract_layer(**ALL)))
    assert {name: leaf.shape for name, leaf in state.items()} == {
        "router": (9, 16),
        "router_bias": (9,),
        "router_norm": (16,),
        "expert_scale": (9,),
        "selection_bias": (9,),
        "w13": (6, 2, 8, 10),
        "w2": (6, 10, 8),
        "b13": (6, 2, 8),
        "b2": (6, 10),
        "latent_in": (10, 16),
        "latent_norm": (10,),
        "latent_out": (16, 10),
        "shared_w13": (2, 12, 16),
        "shared_w2": (16, 12),
        "shared_b13": (2, 12),
        "shared_b2": (16,),
        "shared_gate": (1, 16),
    }


def test_gains_start_at_one():
    layer = MoE(16, 8, 6, 2, **ALL, kernel_init=nnx.initializers.zeros, rngs=nnx.Rngs(0))
    for gain in (layer.router_norm, layer.expert_scale, layer.latent_norm):
        np.testing.assert_array_equal(gain[...], 1)


def test_assigned_attributes_take_effect():
    layer, options = make_layer(shared_size=12), {"scale": 3.0, "score": "sigmoid"}
    layer.scale, layer.score, layer.shared_w13 = 3.0, "sigmoid", None
    layer.w2 = nnx.Param(jnp.asarray(normal(6, 16, 8)))
    assert relative_error(call(layer, X)[0], slowly(state_of(layer), options, X)[0]) < 1e-5
    layer.top_k = 3
    assert jax.eval_shape(call, layer, X)[1].routing.ids.shape == (2, 8, 3)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"use_latent_norm": True}, ValueError, "give a latent_size"),
        ({"use_shared_bias": True}, ValueError, "use_shared_bias.*give a shared_size"),
        ({"latent_size": -1}, ValueError, "latent_size=-1"),
        ({"identity_experts": 1.5}, TypeError, "identity_experts=1.5"),
        ({"logit_cap": 0}, ValueError, "logit_cap=0"),
        ({"norm_eps": "1e-6"}, TypeError, "norm_eps='1e-6'"),
        ({"norm_eps": None}, TypeError, "norm_eps=None"),
        ({"shared_scale": None}, TypeError, "shared_scale=None"),
        ({"sparsemixer": 0.01, "score": "sigmoid"}, ValueError, 'score="softmax"'),
    ],
)
def test_bad_settings_are_named(options, error, message):
    with pytest.raises(error, match=message):
        abstract_layer(**options)
