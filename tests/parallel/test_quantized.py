"""Quantised experts, split over the expert and the tensor axis."""

import functools

import jax
import pytest

from moe_jax import fused_moe, quantize
from moe_jax.parallel import expert_parallel
from tests.layers import relative_error
from tests.parallel.meshes import EXACT, assert_matches_one_device, awkward_layer, make_mesh


def quantized_layer(scheme, inner=256, **options):
    layer = awkward_layer(96, hidden=64, inner=inner)
    convert = jax.jit(functools.partial(quantize, scheme=scheme, **options))
    return layer._replace(experts=jax.device_get(convert(layer.experts)))


def both_outputs(layer, mesh, dispatch):
    return expert_parallel(*layer, mesh=mesh, dispatch=dispatch), fused_moe(*layer, backend="xla")


@pytest.mark.parametrize(
    ("dispatch", "scheme", "options"),
    [
        ("standard", "int8_w8a16", {}),
        ("normal", "fp8_block", {}),
        ("prefill", "mxfp4", {}),
        ("low_latency", "fp8_tensor", {"input_scales": (0.01, 0.02)}),
    ],
)
def test_a_split_along_i_changes_nothing(dispatch, scheme, options):
    layer = quantized_layer(scheme, **options)
    outputs = jax.device_get(both_outputs(layer, make_mesh(expert=2, tensor=2), dispatch))

    errors = sorted(map(relative_error, *outputs))
    # In w8a8 the order of a float32 sum can tip an activation over to the next fp8 value.
    tipped = 2 if layer.experts.w2.rounds_activations else 0
    assert errors[-1 - tipped] <= EXACT and errors[-1] < 1e-2


def test_gradients_pass_through_frozen_weights_in_every_round():
    layer = quantized_layer("int4_w4a16", 128, group_size=32, zero_points=True)
    assert_matches_one_device(layer, make_mesh(expert=4, tensor=2), backend="reference")


def test_a_batch_wide_scale_never_sees_the_unused_rows():
    actual, expected = both_outputs(
        quantized_layer("fp8_tensor", 32), make_mesh(expert=2), "prefill"
    )
    assert relative_error(actual, expected) < 0.1  # Two roundings to fp8, at different scales.


@pytest.mark.parametrize(("scheme", "unit"), [("fp8_block", 128), ("mxfp4", 64)])
def test_a_split_that_cuts_a_block_or_a_tile_is_refused(scheme, unit):
    layer = awkward_layer(8, inner=192)
    experts = jax.eval_shape(functools.partial(quantize, scheme=scheme), layer.experts)
    run = functools.partial(expert_parallel, mesh=make_mesh(expert=2, tensor=2))
    with pytest.raises(ValueError, match=f"multiples of {unit} along I"):
        jax.eval_shape(run, layer.x, layer.routing, experts)
