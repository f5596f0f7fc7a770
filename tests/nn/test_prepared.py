"""`MoE.prepared` and `from_pretrained(param_dtype=)`: float32 parameters, 16-bit products."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from moe_jax import MoE
from moe_jax.nn.copying import with_entries
from moe_jax.nn.variables import PreparedWeights
from moe_jax.parallel import Placement
from tests.checkpoints.folders import FIXTURES
from tests.layers import assert_close
from tests.nn.layers import EVERYTHING, abstract_layer, call, make_layer
from tests.parallel.meshes import make_mesh
from tests.routing.oracle import normal

X = normal(8, 16)
MIXED = EVERYTHING | {"dtype": jnp.bfloat16}
MATRICES = ("w13", "w2", "shared_w13", "shared_w2")


def loss(layer, x):
    return (layer(x) * x).sum(dtype=jnp.float32)


def casts(layer):
    return nnx.to_pure_dict(nnx.state(layer, PreparedWeights))


@pytest.mark.parametrize("invariant", [False, True])
def test_it_computes_with_the_casts_and_trains_the_parameters(invariant):
    layer, run = make_layer(**MIXED, batch_invariant=invariant), jax.jit(nnx.value_and_grad(loss))
    expected, prepared = run(layer, X), layer.prepared()
    for name in MATRICES:
        getattr(prepared, name)[...] *= np.nan

    actual = run(prepared, X)

    assert_close(actual, expected, 1e-6)
    assert {leaf.dtype.name for leaf in jax.tree.leaves(actual)} == {"float32"}
    assert not casts(layer) and np.isfinite(layer.w2[...]).all()
    nnx.Optimizer(layer, optax.sgd(0.1), wrt=nnx.Param).update(layer, actual[1])


def test_the_parameters_reach_the_experts_call_untouched():
    layer = abstract_layer(dtype=jnp.bfloat16)
    program = jax.make_jaxpr(lambda layer: layer.prepared()(X))(layer)
    w13 = next(it for it in program.jaxpr.invars if it.aval.shape == layer.w13.shape)
    users = [eqn.primitive.name for eqn in program.eqns if any(it is w13 for it in eqn.invars)]
    assert users == ["stop_gradient", "jit"]


def test_no_copy_of_the_layer_keeps_stale_casts():
    prepared = make_layer(**MIXED).prepared()
    assert isinstance(prepared.experts.w13, jax.Array) and prepared.experts.w2.dtype == "float32"
    prepared.w2[...] += 1
    np.testing.assert_array_equal(
        casts(prepared.prepared())["w2_cast"], prepared.w2[...].astype(jnp.bfloat16)
    )
    for change in (
        lambda layer: layer.quantized("int8_channel", shared=False),
        lambda layer: layer.with_placement(Placement.initial(6, spare=2)),
        MoE.dequantized,
    ):
        assert not casts(nnx.eval_shape(change, prepared))


@pytest.mark.parametrize(
    ("options", "scheme", "expected"),
    [
        ({}, None, MATRICES),
        ({}, "int8_channel", MATRICES[2:]),
        ({"dtype": jnp.float32}, None, ()),
        ({"dtype": None, "param_dtype": jnp.bfloat16}, None, ()),
    ],
)
def test_only_float32_matrices_are_cast_to_16_bits(options, scheme, expected):
    def prepare(layer):
        return (layer.quantized(scheme, shared=False) if scheme else layer).prepared()

    found = casts(nnx.eval_shape(prepare, abstract_layer(**MIXED | options)))
    assert {name: it.dtype for name, it in found.items()} == {
        f"{name}_cast": jnp.bfloat16 for name in expected
    }


def test_without_a_dtype_it_says_what_is_missing():
    with pytest.raises(ValueError, match="Make it with one, such as dtype="):
        abstract_layer().prepared()


def test_on_a_mesh_the_casts_lie_as_the_parameters_do():
    mesh, options = make_mesh(data=2, expert=2), MIXED | {"backend": "reference"}
    layer = make_layer(**options)
    expected = jax.jit(nnx.grad(loss))(layer, X)
    layer.parallelism = abstract_layer(mesh=mesh, fsdp_axis="data").parallelism
    with jax.set_mesh(mesh):
        placed = with_entries(layer, nnx.to_pure_dict(nnx.state(layer)))
        prepared = jax.jit(MoE.prepared)(placed)
        actual = jax.jit(nnx.grad(loss))(prepared, jax.device_put(X, jax.P("data")))
    for name in MATRICES:
        cast, parameter = casts(prepared)[f"{name}_cast"], getattr(placed, name)[...]
        assert cast.sharding.is_equivalent_to(parameter.sharding, cast.ndim)
    assert not prepared.w2_cast[...].sharding.is_fully_replicated
    assert jax.tree.structure(actual) == jax.tree.structure(nnx.state(placed, nnx.Param))
    assert_close(*map(jax.tree.leaves, (actual, expected)), 1e-2)


@pytest.mark.parametrize(
    ("dtype", "param_dtype", "held"),
    [
        ("bfloat16", "float32", "float32"),
        (None, "float16", "float16"),
        ("bfloat16", None, "bfloat16"),
    ],
)
def test_a_loaded_layer_has_its_own_param_dtype_and_a_whole_router(dtype, param_dtype, held):
    stored = MoE.from_pretrained(FIXTURES / "deepseek_v3", layer=3)
    layer = MoE.from_pretrained(
        FIXTURES / "deepseek_v3", layer=3, dtype=dtype, param_dtype=param_dtype
    )

    assert layer.param_dtype == layer.w13.dtype == layer.shared_w2.dtype == held
    np.testing.assert_array_equal(layer.w2[...], stored.w2[...].astype(held))
    np.testing.assert_array_equal(np.float32(layer.router[...]), np.float32(stored.router[...]))
    x = jax.ShapeDtypeStruct((2, layer.hidden_size), "float32")
    assert jax.eval_shape(call, layer, x)[0].dtype == (dtype or "float32")


def test_a_param_dtype_must_be_a_plain_float():
    with pytest.raises(TypeError, match="param_dtype is int8"):
        MoE.from_pretrained(FIXTURES / "deepseek_v3", layer=3, param_dtype=jnp.int8)
