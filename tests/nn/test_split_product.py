"""The router's product from bfloat16 terms, against NumPy's in float64."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from moe_jax.nn.dense import project
from moe_jax.nn.split_product import split_product
from tests.layers import assert_close, relative_error
from tests.nn.layers import abstract_layer, call, make_layer
from tests.routing.oracle import normal

X, WEIGHT, COTANGENT = normal(4, 6, 40).astype(jnp.bfloat16), normal(11, 40), normal(4, 6, 11)


def with_gradients(x, weight, cotangent):
    y, backward = jax.vjp(split_product, x, weight)
    return y, *backward(cotangent)


def exactly(x, weight, cotangent):
    x, weight, cotangent = (a.astype(np.float64) for a in (x, weight, cotangent))
    return x @ weight.T, cotangent @ weight, np.einsum("bsn,bsk->nk", cotangent, x)


@pytest.mark.parametrize("weight_dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_each_result_is_as_precise_as_its_dtype(dtype, weight_dtype):
    operands = normal(4, 6, 40).astype(dtype), WEIGHT.astype(weight_dtype), COTANGENT
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        results = jax.jit(with_gradients)(*operands)
    assert [a.dtype for a in results] == ["float32", dtype, weight_dtype]
    for actual, expected in zip(results, exactly(*operands), strict=True):
        best = relative_error(expected.astype(actual.dtype), expected)
        assert relative_error(actual, expected) < 1.02 * best + 2e-7


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_x_is_rounded_though_its_cast_is_in_the_same_program(dtype):
    x = normal(4, 6, 40)
    y = jax.jit(lambda x: split_product(x.astype(dtype), WEIGHT))(x)
    assert relative_error(y, exactly(x.astype(dtype), WEIGHT, COTANGENT)[0]) < 3e-7


def test_infinities_and_nans_give_what_float32_gives():
    x, weight = X.copy(), WEIGHT.copy()
    x[0, 0, 0], x[0, 1, 1], x[0, 2, 2] = np.inf, -np.inf, np.nan
    weight[3, 5], weight[4, 6], weight[5, 0] = np.inf, np.nan, 1
    actual, expected = jax.jit(lambda *a: (split_product(*a), project(*a)))(x, weight)
    assert np.isinf(expected).any()
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_forward_mode_second_derivatives_and_vmap():
    def transforms(product):
        def loss(x, weight):
            return jnp.sin(product(x, weight)).sum()

        weights = jnp.stack([WEIGHT, -2 * WEIGHT], axis=1)
        return (
            jax.jvp(product, (X, WEIGHT), (X[::-1], WEIGHT[::-1])),
            jax.hessian(loss, 1)(X, WEIGHT[:2]),
            jax.vmap(jax.grad(loss, 1), (1, None))(X, WEIGHT),
            jax.vmap(jax.vmap(product, (None, 1)), (0, None))(X, weights),
            jax.vmap(jax.grad(loss, 1), (0, 1))(X[:2], weights),
        )

    assert_close(*jax.jit(lambda: (transforms(split_product), transforms(project)))(), 2e-5)


@pytest.mark.parametrize("kind", ["auto", "explicit", "manual"])
def test_on_a_mesh(kind):
    axis_type = AxisType.Explicit if kind == "explicit" else AxisType.Auto
    mesh = jax.make_mesh((2, 2), ("a", "b"), (axis_type,) * 2)
    specs = (P("a", "b"), P() if kind == "manual" else P(None, "a"), P("a", "b"))
    operands = X, WEIGHT, COTANGENT
    placed = jax.device_put(operands, tuple(NamedSharding(mesh, spec) for spec in specs))
    run = with_gradients
    if kind == "manual":
        run = jax.shard_map(run, in_specs=specs, out_specs=(specs[0], *specs[:2]))
    with jax.set_mesh(mesh):
        y, dx, dweight = jax.jit(run)(*placed)
    expected = exactly(*operands)
    assert_close((y, dweight), expected[::2], 3e-7)
    assert relative_error(dx, expected[1]) < 3e-3


@pytest.mark.parametrize("param_dtype", ["float32", "bfloat16"])
def test_a_training_step_has_three_gemms_of_bfloat16_for_its_router(param_dtype):
    def loss(layer, x):
        return layer(x, return_aux=True)[1].z_loss

    arguments = abstract_layer(param_dtype=param_dtype), jax.ShapeDtypeStruct((256, 16), X.dtype)
    traced = jax.jit(jax.grad(loss, (0, 1), allow_int=True)).trace(*arguments)
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    operands = re.findall(r"dot_general.*\(tensor<\S+x(\w+)>, tensor<\S+x(\w+)>\)", text)
    assert operands == [("bf16", "bf16")] * 3


def test_it_runs_outside_jit():
    with jax.disable_jit():
        assert relative_error(split_product(X, WEIGHT), exactly(X, WEIGHT, COTANGENT)[0]) < 3e-7


def test_few_tokens_take_a_single_gemm():
    assert "split_product" not in str(jax.make_jaxpr(call)(abstract_layer(), X[..., :16]))


def test_the_routers_norm_goes_around_the_product():
    def losses(layer, x):
        def loss(layer, x):
            return layer(x, return_aux=True)[1].z_loss

        return nnx.value_and_grad(loss, argnums=(0, 1))(layer, x)

    layer = make_layer(use_router_norm=True, use_router_bias=True, norm_eps=0.1)
    x, run = (3 * normal(256, 16)).astype(jnp.bfloat16), jax.jit(losses)
    (value, (gradients, dx)), expected = run(layer, x), run(layer, x.astype(np.float32))
    assert "split_product" in str(run.trace(layer, x).jaxpr)
    assert_close((value, gradients), (expected[0], expected[1][0]), 2e-6)
    assert relative_error(dx, expected[1][1]) < 4e-3
