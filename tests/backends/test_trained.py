"""`scheme=` on float experts: the served forward pass, and gradients that pass through it."""

import functools

import jax
import numpy as np
import pytest

from moe_jax import dequantize, fused_moe, quantize
from tests.backends.test_lora import REFERENCE, XLA, backends
from tests.backends.triton.marks import skip_without_fp8
from tests.layers import (
    TOLERANCE,
    assert_close,
    experts_in_form,
    in_float32,
    in_form,
    normal,
    random_layer,
    with_gradients,
)

served = jax.jit(fused_moe, static_argnames="backend")


def uneven_layer(dtype):
    """Float32 experts with partial blocks and rows of many sizes. Expert 3 is idle."""
    layer = random_layer(40, 144, 160, 4, 2, bias=True)
    for seed, matrices in enumerate((layer.experts.w13, layer.experts.w2)):
        matrices *= np.exp(normal(seed, (*matrices.shape[:-1], 1), scale=0.5))
    layer.routing.ids[layer.routing.ids == 3] = -1
    return layer._replace(x=layer.x.astype(jax.numpy.dtype(dtype)))


def assert_is_served(y, layer, scheme, backend):
    np.testing.assert_array_equal(
        y, served(*layer[:2], quantize(layer.experts, scheme), backend=backend)
    )


@backends(REFERENCE)
def test_4_bit_weights_get_the_gradient_of_their_rounded_values(backend, dtype):
    layer, form = uneven_layer(dtype), "in_out pair"
    given = layer._replace(experts=experts_in_form(layer.experts, form))

    got = with_gradients(given, scheme="int4_w4a16", backend=backend)

    assert_is_served(got["y"], layer, "int4_w4a16", backend)
    rounded = layer._replace(experts=dequantize(quantize(layer.experts, "int4_w4a16")))
    expected = with_gradients(in_float32(rounded), backend="reference")
    assert_close(got, in_form(jax.device_get(expected), form), TOLERANCE[dtype])
    assert got["w2"].dtype == np.float32


@backends(XLA)
@pytest.mark.parametrize("scheme", ["fp8_block", "fp8_channel"])
def test_fp8_gradients_are_rounded_as_the_reference_rounds_them(backend, dtype, scheme):
    skip_without_fp8(backend, scheme)
    layer, options = uneven_layer(dtype), {"scheme": scheme, "backend": backend}
    dy = normal(7, layer.x.shape, "bfloat16")

    got = with_gradients(layer, dy, **options)

    assert_is_served(got["y"], layer, scheme, backend)
    expected = with_gradients(in_float32(layer), dy, scheme=scheme, backend="reference")
    assert_close(got, expected, 5e-3 if dtype == "float32" else 5e-2)
    assert_close(got, with_gradients(in_float32(layer), dy, backend="reference"), 0.1)
    assert not got["w13"][3].any() and not got["w2"][3].any()

    for factor in (2.0**-70, 2.0**60, 0):
        scaled = with_gradients(layer, (dy * factor).astype(dy.dtype), **options)
        for name in ("x", "w13", "w2"):
            assert_close(scaled[name], np.asarray(got[name], np.float64) * factor, 1e-6)

    layer.x[0] = dy[1] = np.nan
    spoiled = with_gradients(layer, dy, **options)
    assert_close([spoiled["y"][1:], spoiled["x"][2:]], [got["y"][1:], got["x"][2:]], 0)


@pytest.mark.parametrize(
    ("quantized", "scheme", "message"),
    [(True, "fp8_block", "these are mxfp4 already"), (False, "fp8", "Unknown scheme 'fp8'")],
)
def test_bad_schemes_are_refused(quantized, scheme, message):
    def call(x, routing, experts):
        fused_moe(x, routing, quantize(experts, "mxfp4") if quantized else experts, scheme=scheme)

    with pytest.raises(ValueError, match=message):
        jax.eval_shape(call, *random_layer())


@pytest.mark.parametrize("backend", ["xla", "reference"])
def test_forward_mode_in_fp8_is_refused_with_a_way_out(backend):
    x, routing, floats = random_layer(4, 16, 8, 2, 1)

    def tangent(run):
        return jax.jvp(lambda experts: run(experts, backend=backend), (floats,), (floats,))[1]

    layer = functools.partial(fused_moe, x, routing)
    with pytest.raises(NotImplementedError, match=r"no forward-mode.*dequantize\(quantize"):
        tangent(functools.partial(layer, scheme="fp8_block"))
    way_out = tangent(lambda it, **named: layer(dequantize(quantize(it, "fp8_block")), **named))
    assert_close(way_out, tangent(layer), 0.1)
