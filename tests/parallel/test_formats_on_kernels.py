"""Each dispatcher lowers together with the kernels for a quantised format, or for LoRA."""

import functools

import jax
import pytest

from moe_jax import expert_parallel, quantize
from tests.adapters import random_lora
from tests.layers import in_float32, random_layer
from tests.parallel.meshes import make_mesh, needs_mosaic

pytestmark = needs_mosaic


@pytest.mark.parametrize(
    ("dispatch", "scheme", "kernel"),
    [
        ("standard", "mxfp4", "moe_gemm_act"),
        ("normal", "fp8_block", "moe_gemm_act_blockwise"),
        ("prefill", "int8_channel", "moe_quantize_rows"),
        ("low_latency", "int4_w4a16", "moe_gemm_act"),
    ],
)
def test_quantised_kernels_lower_between_dispatch_and_combine(dispatch, scheme, kernel):
    x, routing, experts = random_layer(8, 128, 128, 8, 2, dtype="bfloat16")
    experts = jax.eval_shape(functools.partial(quantize, scheme=scheme), experts)
    run = functools.partial(
        expert_parallel, mesh=make_mesh(expert=2), dispatch=dispatch, backend="mosaic"
    )
    lowered = jax.jit(run).trace(x, routing, experts).lower(lowering_platforms=("cuda",))
    assert f"{kernel}_mosaic_gpu" in lowered.as_text()


@pytest.mark.parametrize(
    ("dispatch", "options"),
    [("standard", {"fsdp_axis": "data"}), ("normal", {}), ("prefill", {}), ("low_latency", {})],
)
def test_fp8_training_lowers_between_dispatch_and_combine(dispatch, options):
    x, routing, experts = random_layer(8, 256, 256, 8, 2, dtype="bfloat16")
    mesh = make_mesh(expert=2, data=2)

    def loss(x, experts):
        settings = {"dispatch": dispatch, "backend": "mosaic", "scheme": "fp8_block"} | options
        return expert_parallel(x, routing, experts, mesh=mesh, **settings).astype("float32").sum()

    step = jax.jit(jax.grad(loss, (0, 1))).trace(x, in_float32(experts))
    program = step.lower(lowering_platforms=("cuda",)).as_text()
    assert "moe_dgrad_act_blockwise_mosaic_gpu" in program


def test_lora_trains_on_the_kernels_between_dispatch_and_combine():
    x, routing, experts = random_layer(8, 128, 128, 8, 2, dtype="bfloat16")
    lora, mesh = random_lora(experts, 3, adapters=2), make_mesh(expert=2, data=2)

    def loss(lora):
        settings = {"lora": lora, "adapter_ids": routing.ids[:, 0], "backend": "mosaic"}
        return expert_parallel(x, routing, experts, mesh=mesh, **settings).astype("float32").sum()

    program = jax.jit(jax.grad(loss)).trace(lora).lower(lowering_platforms=("cuda",)).as_text()
    assert "moe_shrink_mosaic_gpu" in program and "moe_wgrad_mosaic_gpu" in program
