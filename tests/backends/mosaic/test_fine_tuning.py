"""What a fine-tuning step lowers to for sm_90: its kernels, and the arrays that it holds."""

import functools
import math
import re

import jax
import pytest

from moe_jax import LoRA, fused_moe, quantize
from tests.backends.mosaic.test_lowering import program_of
from tests.big_layers import QWEN, abstract_layer

HIDDEN, INNER, EXPERTS, TOP_K = QWEN


def abstract_lora(rank, *adapters):
    sides = (2, rank, HIDDEN), (2, INNER, rank), (rank, INNER), (HIDDEN, rank)
    return LoRA(*(jax.ShapeDtypeStruct((*adapters, EXPERTS, *it), "bfloat16") for it in sides))


def forward(x, lora, routing, experts, adapter_ids=None):
    return fused_moe(x, routing, experts, lora=lora, adapter_ids=adapter_ids, backend="mosaic")


def training(x, lora, *frozen):
    y, pull_back = jax.vjp(lambda *trained: forward(*trained, *frozen), x, lora)
    return y, pull_back(y)


def kernels_in(program):
    return set(re.findall(r"moe_([a-z_]+)_mosaic_gpu", program))


@pytest.mark.parametrize(
    ("scheme", "tokens", "lora"),
    [
        ("fp8_block", 8192, abstract_lora(16)),
        ("int8_channel", 40, None),
        ("nvfp4", 40, abstract_lora(3)),
    ],
    ids=["fp8_block", "int8_channel", "nvfp4"],
)
def test_gradients_pass_through_codes_on_the_kernels_alone(scheme, tokens, lora):
    x, routing, experts = abstract_layer(tokens, *QWEN)
    experts = jax.eval_shape(functools.partial(quantize, scheme=scheme), experts)

    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        program = program_of(training, x, lora, routing, experts)

    for_lora = {"shrink", "wgrad"}
    assert {"dgrad_act", "gemm"} <= kernels_in(program)
    assert for_lora & kernels_in(program) == (for_lora if lora else set())
    # Nothing that XLA computes comes near the size of w2. The other operations move no data.
    free = "reshape|broadcast_in_dim|custom_call|optimization_barrier"
    results = re.findall(rf"= stablehlo\.(?!{free})\w+ .*tensor<([\dx]+)x", program)
    largest = max(math.prod(map(int, shape.split("x"))) for shape in results)
    assert largest < EXPERTS * HIDDEN * INNER // 4


@pytest.mark.parametrize(("tokens", "launches"), [(1, False), (2, True)])
def test_only_several_adapters_at_once_cost_a_small_batch_a_launch(tokens, launches):
    x, routing, experts = abstract_layer(tokens, *QWEN)
    ids = jax.ShapeDtypeStruct((tokens,), "int32")
    program = program_of(forward, x, abstract_lora(16, 8), routing, experts, ids)
    assert ("shrink" in kernels_in(program)) == launches
