"""The kernels compile for each kind of card with no GPU, and fit it."""

import functools
import re

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import PartitionSpec as P

from moe_jax import Routing, fused_moe, grouped_matmul, quantize
from tests.adapters import random_lora
from tests.backends.triton.test_interpreted import every_operation
from tests.backends.triton.without_gpu import lowered
from tests.big_layers import QWEN, abstract_layer
from tests.cards import on_card
from tests.layers import random_layer

pytestmark = pytest.mark.triton

# Name, and KiB of shared memory for one program.
CARDS = {80: ("NVIDIA A100-SXM4-80GB", 163), 89: ("NVIDIA L40S", 99), 90: ("NVIDIA H100", 227)}


def forward(layer):
    return fused_moe(*layer, backend="triton")


def training(layer):
    def run(x, weights, experts):
        return forward((x, Routing(layer.routing.ids, weights), experts))

    y, pull_back = jax.vjp(run, layer.x, layer.routing.weights, layer.experts)
    return y, pull_back(y)


def kernels_for(capability, function, *arguments):
    name, kibibytes = CARDS[capability]
    with on_card(name):
        _, kernels = lowered(function, *arguments)
    for kernel in kernels:
        assert kernel.capability == capability
        assert kernel.shared_bytes <= kibibytes * 1024, kernel
    return kernels


@pytest.mark.parametrize("capability", CARDS)
def test_both_passes_of_a_large_batch(capability):
    sort, *products = kernels_for(capability, training, abstract_layer(8192, *QWEN))

    assert sort.name == "moe_sort"
    assert {kernel.name for kernel in products} == {
        "moe_gemm",
        "moe_dgrad_act",
        "moe_wgrad",
    }
    for kernel in products:
        # These are there only if Triton knows that rows start on multiples of 16 bytes.
        assert "cp.async.cg" in kernel.ptx
        assert "st.global.v4" in kernel.ptx
        assert ("wgmma" if capability == 90 else "mma.sync") in kernel.ptx
    report = products[0].assemble()
    spilled = int(re.search(r"(\d+) bytes spill stores", report)[1])
    # Without wgmma the widest tile takes every register, and a word or two may not fit.
    assert spilled <= (0 if capability == 90 else 16), report


def test_a_trainers_pair_is_read_and_summed_in_place():
    def step(layer):
        def run(x, experts):
            return fused_moe(x, layer.routing, experts, backend="triton")

        sums = jax.tree.map(jax.new_ref, (layer.x, layer.experts))
        y, pull_back = jax.vjp(run, layer.x, layer.experts)
        pull_back.with_refs(*sums)(y)
        return jax.tree.map(jax.freeze, sums)

    layer = abstract_layer(512, 2048, 776, 128, 8, form="in_out pair", masters=True)
    with on_card(CARDS[90][0]):
        program, (_, *products) = lowered(step, layer)

    assert not re.search(r"stablehlo\.(transpose|concatenate).*<128x\d+x", program)
    assert program.count("#stablehlo.output_operand_alias") == 3
    for kernel in products:
        assert not re.search(r"ld\.global\S*\.b16", kernel.ptx)
        assert "cp.async.cg" in kernel.ptx


def test_every_operation_of_a_formula():
    def run(layer):
        return fused_moe(*layer, backend="triton", activation=every_operation)

    assert "ex2.approx" in kernels_for(80, run, abstract_layer(1, 16, 16, 1, 1))[1].ptx


@pytest.mark.parametrize(
    ("capability", "tokens", "dtype", "scheme", "settings"),
    [
        (80, 16, "float16", None, {}),
        (89, 512, "bfloat16", None, {}),
        (89, 8192, "float32", None, {}),
        (89, 8192, "bfloat16", "fp8_block", {}),
        (90, 512, "bfloat16", "fp8_tensor", {}),
        (80, 16, "bfloat16", "int8_channel", {}),
        (89, 8192, "bfloat16", "int4_w4a16", {}),
        (80, 16, "float16", "int8_w8a16", {"group_size": 32, "zero_points": True}),
        (90, 512, "bfloat16", "mxfp4", {}),
    ],
    ids=str,
)
def test_other_heights_and_formats(capability, tokens, dtype, scheme, settings):
    layer = abstract_layer(tokens, *QWEN, dtype=dtype, bias=True)
    if scheme:
        experts = jax.eval_shape(lambda it: quantize(it, scheme, **settings), layer.experts)
        layer = layer._replace(experts=experts)
    assert len(kernels_for(capability, forward, layer)) == 3


def test_lora_is_two_more_launches():
    layer = random_layer(2, 64, 32, 2, 1, dtype="bfloat16")
    lora = random_lora(layer.experts, 8, own=True, adapters=2)
    run = functools.partial(fused_moe, lora=lora, adapter_ids=jnp.arange(2), backend="triton")
    assert len(kernels_for(90, run, *layer)) == 3 + 2


@pytest.mark.parametrize(("capability", "scheme"), [(80, "nvfp4"), (90, "fp8_block")])
def test_the_backward_pass_reads_the_codes(capability, scheme):
    layer = abstract_layer(16, 256, 128, 8, 2)
    layer = layer._replace(experts=jax.eval_shape(lambda it: quantize(it, scheme), layer.experts))

    def dx(layer):
        return jax.grad(lambda x: forward((x, *layer[1:])).sum())(layer.x)

    names = [kernel.name for kernel in kernels_for(capability, dx, layer)]
    assert names[-2:] == ["moe_dgrad_act", "moe_gemm"]


def test_one_slot_under_a_mesh():
    mesh = jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Explicit,))
    layer = abstract_layer(2, 9, 7, 1, 1)

    def sharded(layer):
        x, routing = jax.reshard(layer[:2], P("data"))
        return forward((x, routing, layer.experts))

    with jax.set_mesh(mesh):
        assert len(lowered(sharded, layer)[1]) == 3


@pytest.mark.parametrize(("precision", "passes"), [(None, 1), ("highest", 3)])
def test_float32_takes_three_passes_at_full_precision(precision, passes):
    def product(lhs, rhs):
        return grouped_matmul(lhs, rhs, jnp.array([9]), precision, backend="triton")

    (kernel,) = kernels_for(80, product, jnp.ones((9, 64)), jnp.ones((1, 64, 32)))

    assert kernel.ptx.count("mma.sync") == passes * 64 // 8
