"""`MoE(scheme=)`: the quantised layer's output, from parameters that are still trained."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType

from moe_jax import MoE
from moe_jax.nn.adapters import adapters_of, with_adapters
from tests.layers import assert_close
from tests.nn.layers import abstract_layer, make_layer
from tests.nn.test_lora import QUICK, X, arrays, trained
from tests.parallel.meshes import make_mesh
from tests.parallel.test_flax import twin_on


@jax.jit
def with_gradients(layer, x):
    def loss(layer):
        y = layer(x)
        return (y * x).sum(), y

    grads, y = nnx.grad(loss, has_aux=True)(layer)
    return y, nnx.to_pure_dict(grads)


def test_it_is_the_quantised_layer_with_the_gradients_of_the_rounded_one():
    layer = trained(make_layer(**QUICK, scheme="nvfp4"))
    frozen = jax.jit(lambda layer: layer.quantized("nvfp4"))(layer)
    prepared = jax.jit(MoE.prepared)(layer)
    prepared.w13[...] *= np.nan  # Only the codes may be read.

    y, grads = with_gradients(prepared, X)

    assert frozen.scheme is None
    assert_close((y, grads), with_gradients(jax.jit(MoE.dequantized)(frozen), X), 1e-5)
    assert {*grads} == {*arrays(layer)}


def test_prepared_fp8_holds_the_transposes_that_dgrad_reads():
    layer = make_layer(backend="xla", scheme="fp8_channel")
    prepared = jax.jit(MoE.prepared)(layer)
    y, grads = with_gradients(prepared, X)
    assert_close((y, grads), with_gradients(layer, X), 1e-6)

    codes = prepared.w2_cast.get_value()
    doubled = dataclasses.replace(codes.transposed, scales=2 * codes.transposed.scales)
    prepared.w2_cast.set_value(dataclasses.replace(codes, transposed=doubled))

    again, other = with_gradients(prepared, X)
    assert_close((again, other["w2"], other["w13"]), (y, grads["w2"], 2 * grads["w13"]), 1e-6)


def test_on_a_mesh_with_lora_the_gradients_and_the_merge_are_those_of_one_device():
    options = {"backend": "reference", "scheme": "int8_w8a16"}
    layer = trained(base := make_layer(**options))
    expected = with_gradients(layer, X), arrays(jax.jit(MoE.merged)(layer))
    with jax.set_mesh(mesh := make_mesh(AxisType.Explicit, data=2, expert=2, tensor=2)):
        spread = with_adapters(twin_on(mesh, base, **options, fsdp_axis="data"), adapters_of(layer))
        got = with_gradients(jax.jit(MoE.prepared)(spread), X), arrays(jax.jit(MoE.merged)(spread))
        described = nnx.get_named_sharding(nnx.state(spread), mesh)["lora_up_b"].get_value()

    assert_close(got, expected, 1e-5)
    assert described == spread.lora_up_b[...].sharding and described.spec[0] == "expert"


def test_what_cannot_be_trained_so_is_refused():
    with pytest.raises(ValueError, match="Unknown scheme 'int4'"):
        abstract_layer(scheme="int4")
    with pytest.raises(ValueError, match="scale from the whole batch"):
        jax.eval_shape(lambda it: it(X), abstract_layer(scheme="fp8_tensor", batch_invariant=True))
    layer = nnx.eval_shape(lambda it: it.quantized("mxfp4"), abstract_layer(dtype=jnp.bfloat16))
    layer.scheme = "mxfp4"
    with pytest.raises(ValueError, match="these are mxfp4 already"):
        jax.eval_shape(lambda it: it(X), layer)
