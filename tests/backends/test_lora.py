"""LoRA on every backend, against the float32 reference on merged weights."""

import dataclasses

import jax
import numpy as np
import pytest

from moe_jax import fused_moe, quantize
from moe_jax.lora import FACTORS
from tests.adapters import by_merging, random_lora, with_lora_gradients
from tests.backends.triton.marks import on_triton, skip_without_fp8
from tests.layers import (
    ACTIVATIONS,
    TOLERANCE,
    assert_close,
    experts_in_form,
    in_float32,
    on_gpu,
    random_layer,
)
from tests.stand_in import STAND_IN

GPUS = [on_gpu("mosaic", "bfloat16"), on_triton("triton", "bfloat16")]
XLA, REFERENCE, OUTSIDE = [(name, "float32") for name in ("xla", "reference", STAND_IN)]


def backends(*on_cpu):
    return pytest.mark.parametrize(("backend", "dtype"), [*on_cpu, *GPUS])


def assert_conforms(layer, lora, adapter_ids=None, *, backend, form=None, fuse=True, **options):
    given = layer._replace(experts=experts_in_form(layer.experts, form)) if form else layer
    got = with_lora_gradients(
        fused_moe, given, lora, adapter_ids, backend=backend, fuse=fuse, **options
    )
    wide = layer._replace(x=in_float32(layer.x))
    expected = with_lora_gradients(by_merging, wide, in_float32(lora), adapter_ids, **options)
    assert_close(got, expected, TOLERANCE[layer.x.dtype.name])
    assert got["y"].dtype == layer.x.dtype
    assert {got[name].dtype for name in FACTORS} == {lora.up_a.dtype}
    return got


@backends(OUTSIDE, REFERENCE)
def test_uneven_groups_and_idle_experts(backend, dtype):
    layer = random_layer(257, 72, 40, 4, 1, dtype=dtype)
    lora = random_lora(layer.experts, 16, dtype=dtype)
    for sizes in ([64, 64, 64, 65], [0, 5, 0, 3], [0, 0, 0, 0], [1, 127, 129, 0], [0, 0, 257, 0]):
        ids = np.repeat([0, 1, 2, 3, -1], [*sizes, 257 - sum(sizes)])
        ids = np.random.default_rng(0).permutation(ids)[:, None]

        got = assert_conforms(layer.with_ids(ids), lora, backend=backend)

        for name in FACTORS:
            assert not np.asarray(got[name])[np.equal(sizes, 0)].any()


@backends(("xla", "bfloat16"))
def test_float32_factors_of_odd_ranks_on_a_trainers_experts(backend, dtype):
    layer = random_layer(150, 136, 264, dtype=dtype)
    layer = layer._replace(experts=in_float32(layer.experts))
    lora = random_lora(layer.experts, (3, 1), own=True)
    assert_conforms(layer, lora, backend=backend, form="in_out pair")


@backends(OUTSIDE)
def test_a_high_rank_without_a_gate(backend, dtype):
    layer = random_layer(40, 128, 64, dtype=dtype, gated=False, bias=True)
    lora = random_lora(layer.experts, 72, gated=False, dtype=dtype)
    assert_conforms(layer, lora, backend=backend, activation=ACTIVATIONS["plain_gelu"])


@backends()
@pytest.mark.parametrize(("tokens", "fuse"), [(1, True), (300, False)])
def test_one_token_and_the_unfused_path(backend, dtype, tokens, fuse):
    layer = random_layer(tokens, 128, 64, 8, 2, dtype=dtype)
    lora = random_lora(layer.experts, 4, dtype=dtype)
    assert_conforms(layer, lora, backend=backend, fuse=fuse)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("rank", "own", "adapters"), [(16, False, None), ((32, 3), True, 3), (40, False, None)], ids=str
)
def test_on_mosaic_a_token_gets_the_same_bits_in_any_batch(rank, own, adapters):
    """In the small batches the GEMMs compute LoRA's first product themselves."""
    x, routing, experts = random_layer(400, 520, 328, 8, 2, dtype="bfloat16")
    routing.ids[0, 1] = -1
    lora = random_lora(experts, rank, own=own, adapters=adapters, dtype="bfloat16")
    ids = np.arange(400, dtype=np.int32) % 4 - 1 if adapters else None

    def run(tokens, function=fused_moe):
        x_, routing_, ids_ = jax.tree.map(lambda array: array[tokens], (x, routing, ids))
        return function(x_, routing_, experts, lora=lora, adapter_ids=ids_, backend="mosaic")

    whole = run(slice(None))
    assert_close(whole, run(slice(None), by_merging), 1e-2)
    for tokens in (slice(0, 1), slice(3, 4), slice(0, 9)):
        assert_close(run(tokens), whole[tokens], 0)


def many_adapters(dtype):
    """Expert 4 and adapter 2 are idle, and the last tokens are routed nowhere."""
    layer = random_layer((2, 31), 72, 40, dtype=dtype, bias=True)
    layer.routing.ids[layer.routing.ids == 4] = -1
    layer.routing.ids[0, :2] = [[3, 3, 1], [2**31 - 1, -(2**31), 0]]
    layer.routing.ids[1, 25:] = -1
    adapter_ids = np.random.default_rng(0).choice([0, 1, 3, -1, 4, -(2**31)], (2, 31))
    lora = random_lora(layer.experts, 5, own=True, adapters=4, dtype=dtype)
    return layer, lora, adapter_ids.astype(np.int32)


RARE_OPTIONS = {"weight_on_input": True, "combine": False}


@backends(XLA, REFERENCE)
def test_each_token_takes_its_own_adapter(backend, dtype):
    got = assert_conforms(*many_adapters(dtype), backend=backend, **RARE_OPTIONS)

    for name in FACTORS:
        assert not got[name][2].any()


@backends(XLA, REFERENCE)
@pytest.mark.parametrize("fuse", [True, False])
def test_nans_that_no_slot_uses_have_no_effect(backend, dtype, fuse):
    clean = many_adapters(dtype)
    layer, lora, adapter_ids = jax.tree.map(np.copy, clean)
    layer.x[1, 25:] = np.nan
    for factor in jax.tree.leaves(lora):
        factor[:, 4] = np.nan
        if not fuse or backend in ("xla", "reference"):  # Kernels multiply its b by zero.
            factor[2] = np.nan
    options = {"backend": backend, "fuse": fuse, **RARE_OPTIONS}

    got = with_lora_gradients(fused_moe, layer, lora, adapter_ids, **options)

    assert_close(got, with_lora_gradients(fused_moe, *clean, **options), 0)


@backends()
def test_many_adapters_on_many_tokens_give_the_same_bits_each_time(backend, dtype):
    layer = random_layer(700, 264, 200, 6, 2, dtype=dtype)
    lora = random_lora(layer.experts, 16, adapters=7, dtype=dtype)
    adapter_ids = np.arange(700, dtype=np.int32) // 90 - 1
    first = assert_conforms(layer, lora, adapter_ids, backend=backend)
    for _ in range(10):
        again = with_lora_gradients(fused_moe, layer, lora, adapter_ids, backend=backend, fuse=True)
        assert_close(again, first, 0)


@backends()
@pytest.mark.parametrize("scheme", ["int4_w4a16", "mxfp4"])
def test_frozen_4_bit_experts(backend, dtype, scheme):
    layer = random_layer(90, 256, 128, dtype=dtype)
    lora = random_lora(layer.experts, 16)
    assert_conforms(layer._replace(experts=quantize(layer.experts, scheme)), lora, backend=backend)


@backends(REFERENCE)
def test_the_factors_read_activations_that_are_not_rounded_to_8_bits(backend, dtype):
    """With experts of zeros, all that is left is the factors' own layer."""
    skip_without_fp8(backend, "fp8_block")
    layer = random_layer(90, 256, 128, dtype=dtype)
    zeros = quantize(jax.tree.map(np.zeros_like, layer.experts), "fp8_block")
    lora = random_lora(layer.experts, 16)
    got = with_lora_gradients(fused_moe, layer._replace(experts=zeros), lora, backend=backend)

    wide = layer._replace(x=in_float32(layer.x), experts=zeros)
    expected = with_lora_gradients(by_merging, wide, lora)
    if backend == "mosaic":  # It takes this one with the activations that the experts read.
        assert_close(got.pop("weights"), expected.pop("weights"), 3e-2)
    assert_close(got, expected, TOLERANCE[dtype])


@backends(XLA)
def test_frozen_8_bit_experts(backend, dtype):
    """Rounded activations have no merged form, so here the reference adds the updates itself."""
    skip_without_fp8(backend, "fp8_block")
    layer = random_layer(90, 256, 128, dtype=dtype)
    lora = random_lora(layer.experts, 16)
    layer = layer._replace(experts=quantize(layer.experts, "fp8_block"))

    got = with_lora_gradients(fused_moe, layer, lora, backend=backend, fuse=True)

    wide = layer._replace(x=in_float32(layer.x))
    expected = with_lora_gradients(fused_moe, wide, lora, backend="reference")
    assert_close(got, expected, 2e-3 if dtype == "float32" else 3e-2)


@backends(OUTSIDE)
def test_the_experts_may_be_trained_beside_the_factors(backend, dtype):
    x, routing, experts = random_layer(40, 72, 40, dtype=dtype)
    lora = dataclasses.replace(random_lora(experts, 8, dtype=dtype), scale=-0.5)

    def gradients(function, x, *trained):
        def loss(experts, lora):
            y = function(x, routing, experts, lora=lora, backend=backend)
            return (y.astype("float32") ** 2).sum()

        return jax.jit(jax.grad(loss, (0, 1)))(*trained)

    expected = gradients(by_merging, *in_float32((x, experts, lora)))
    assert_close(gradients(fused_moe, x, experts, lora), expected, TOLERANCE[dtype])
