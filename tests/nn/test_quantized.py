import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P

from moe_jax import Activation
from moe_jax.nn import QuantizedWeights
from tests.nn.layers import EVERYTHING, abstract_layer, call, make_layer
from tests.nn.storage import bits, through_orbax
from tests.routing.oracle import normal, relative_error

X = normal(8, 6, 16)
MATRICES = ("w13", "w2", "shared_w13", "shared_w2")


def frozen_names(layer):
    return set(nnx.state(layer, QuantizedWeights))


def float_twin(quantized, **options):
    """A plain layer that holds the values which the codes stand for."""
    layer = make_layer(**options)
    for name in MATRICES:
        getattr(layer, name).set_value(getattr(quantized, name).get_value().to_dense())
    return layer


@nnx.jit
def output_and_gradients(layer, x):
    def loss(layer, x):
        y = layer(x)
        return (y * X[::-1]).sum(), y

    (grads, dx), y = nnx.grad(loss, argnums=(0, 1), has_aux=True)(layer, x)
    return {"y": y, "x": dx, **nnx.to_pure_dict(grads)}


def test_quantising_makes_a_copy_and_may_spare_the_shared_expert():
    layer = make_layer(**EVERYTHING)
    assert frozen_names(layer.quantized("int4_w4a16")) == set(MATRICES)
    assert frozen_names(layer.quantized("int4_w4a16", shared=False)) == {"w13", "w2"}
    assert not frozen_names(layer)
    with pytest.raises(TypeError, match="quantised already"):
        layer.quantized("int4_w4a16").quantized("mxfp4")


@pytest.mark.parametrize(("scheme", "tolerance"), [("int4_w4a16", 1e-5), ("int8_channel", 3e-2)])
def test_gradients_reach_x_and_the_router_through_frozen_experts(scheme, tolerance):
    layer = make_layer(**EVERYTHING).quantized(scheme)
    actual = output_and_gradients(layer, X)
    expected = output_and_gradients(float_twin(layer, **EVERYTHING), X)

    assert actual.keys() == expected.keys() - set(MATRICES)
    for name, value in actual.items():
        assert relative_error(value, expected[name]) < tolerance, name


def test_the_optimizer_trains_the_router_and_leaves_the_experts_alone():
    layer = make_layer(shared_size=12).quantized("int4_w4a16")
    optimizer = nnx.Optimizer(layer, optax.adamw(1e-2, weight_decay=0.1), wrt=nnx.Param)
    router, experts = layer.router[...], jax.tree.leaves(nnx.state(layer, QuantizedWeights))

    @nnx.jit
    def step(layer, optimizer):
        optimizer.update(layer, nnx.grad(lambda layer: (layer(X) ** 2).mean())(layer))

    step(layer, optimizer)

    assert (layer.router[...] != router).all()
    np.testing.assert_equal(
        *jax.device_get([jax.tree.leaves(nnx.state(layer, QuantizedWeights)), experts])
    )


@pytest.mark.parametrize(
    ("scheme", "options"),
    [("fp8_tensor", {"input_scales": (0.01, 0.02)}), ("int4_w4a16", {"zero_points": True})],
)
def test_state_survives_orbax_bit_for_bit(scheme, options, tmp_path):
    layer = make_layer(**EVERYTHING).quantized(scheme, **options)
    empty = nnx.eval_shape(lambda e: e.quantized(scheme, **options), abstract_layer(**EVERYTHING))
    restored = through_orbax(layer, empty, tmp_path / "layer")

    assert jax.tree.structure(restored.experts) == jax.tree.structure(layer.experts)
    assert bits(restored) == bits(layer)
    assert jax.eval_shape(restored, X).shape == X.shape


def test_an_ungated_layer_with_its_tokens_split_over_an_explicit_mesh():
    options = {"shared_size": 12, "activation": Activation("relu2", gated=False)}
    layer = make_layer(**options).quantized("int4_w4a16")
    expected, _ = call(float_twin(layer, **options), X)
    with jax.set_mesh(jax.make_mesh((2,), ("data",))):
        y, _ = call(jax.device_put(layer, P()), jax.device_put(jnp.asarray(X), P("data")))
    assert relative_error(y, expected) < 1e-5
