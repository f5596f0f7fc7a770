"""Quantised experts, split over the expert and the tensor axis."""

import dataclasses
import functools

import jax
import numpy as np
import pytest

from moe_jax import fused_moe, quantize, quantized_array
from moe_jax.parallel import expert_parallel
from tests.layers import random_layer, relative_error
from tests.parallel.meshes import (
    EXACT,
    assert_matches_one_device,
    awkward_layer,
    collectives,
    lay_out,
    make_mesh,
    share_held,
)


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


def in_activation_order(experts):
    """The same codes, with each column given to a group at random."""

    def shuffled(matrices):
        groups = np.arange(matrices.shape[-1], dtype=np.int32) // matrices.block[1]
        ids = np.random.default_rng(0).permutation(groups)
        ids = np.broadcast_to(ids, (*matrices.shape[:-2], len(ids)))
        return quantized_array(**matrices.unpacked() | {"group_ids": ids})

    return dataclasses.replace(experts, w2=shuffled(experts.w2))


@pytest.mark.parametrize(
    ("scheme", "inner", "sizes", "options", "moves_codes"),
    [
        ("fp8_block", 768, {"tensor": 4}, {}, False),
        ("int8_block", 768, {"tensor": 8}, {}, False),
        ("int4_w4a16", 768, {"tensor": 4}, {"zero_points": True}, False),
        ("int4_w4a16", 384, {"tensor": 2}, {"then": in_activation_order}, False),
        ("int4_w4a8", 384, {"tensor": 2}, {}, False),
        ("mxfp4", 2880, {"tensor": 8}, {}, True),
        ("nvfp4", 352, {"tensor": 2, "fsdp": 4}, {}, True),
        ("fp8_block", 200, {"tensor": 4}, {}, True),
    ],
)
def test_widths_that_a_split_cuts_within_blocks_or_tiles(
    scheme, inner, sizes, options, moves_codes
):
    options, mesh = dict(options), make_mesh(**sizes)
    layer, then = random_layer(8, 128, inner, 2, 2, bias=True), options.pop("then", lambda a: a)
    experts = jax.jit(lambda experts: then(quantize(experts, scheme, **options)))(layer.experts)
    layer = layer._replace(experts=jax.device_get(experts))
    axes = {"axis": None, "fsdp_axis": "fsdp" if "fsdp" in sizes else None}
    placed = lay_out(layer, mesh, **axes)
    run = functools.partial(expert_parallel, mesh=mesh, backend="reference", **axes)

    compiled = jax.jit(run).lower(*placed).compile()

    # A device scales the activations that it holds of a block, and so rounds them differently.
    rounds_apart = experts.w2.rounds_activations and not moves_codes
    error = relative_error(compiled(*placed), fused_moe(*layer, backend="reference"))
    assert error < (0.03 if rounds_apart else EXACT)
    assert share_held([placed.experts.w13.data, placed.experts.w2.data]) == 1 / mesh.size
    kinds = {collective.kind for collective in collectives(compiled)} - {"all-reduce"}
    assert ("all-to-all" in kinds, "all-gather" in kinds) == (moves_codes, "fsdp" in sizes)
