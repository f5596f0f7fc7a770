"""The launches that are timed, and the token alignment that they start from, which is not."""

import functools
import sys
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from benchmarks.peers.harness import Batch
from benchmarks.peers.sglang.glue import activation, sum_slots
from benchmarks.peers.sglang.tilings import Config
from benchmarks.peers.sglang.weights import Layer, block_shape
from benchmarks.peers.sglang.wheel import KERNELS


class Alignment(NamedTuple):
    """What ``moe_align_block_size`` returns."""

    slots: Tensor  # Routes sorted by expert, padded to whole blocks with the route count.
    block_experts: Tensor
    used_slots: Tensor


def align(ids: Tensor, block: int, experts: int) -> Alignment:
    routes, device = ids.numel(), ids.device
    capacity = routes + min(routes, experts + 1) * (block - 1)
    sorted_ids, order = ids.flatten().long().sort(stable=True)
    counts = torch.zeros(experts, dtype=torch.long, device=device)
    counts.scatter_add_(0, sorted_ids, torch.ones_like(sorted_ids))
    padding = -counts % block
    ends = (counts + padding).cumsum(0)
    positions = torch.arange(routes, device=device) + (padding.cumsum(0) - padding)[sorted_ids]
    slots = torch.full((capacity,), routes, device=device).scatter_(0, positions, order)
    starts = torch.arange(0, capacity, block, device=device)
    block_experts = torch.searchsorted(ends, starts, right=True)
    return Alignment(slots.int(), block_experts.int(), ends[-1:].int())


def forward(layer: Layer, config: Config, batch: Batch, alignment: Alignment) -> Tensor:
    """The launches of SGLang's ``_fused_moe_kernel_sequence``."""
    x, (tokens, top_k) = batch.x, batch.ids.shape
    hidden, routes = x.shape[1], tokens * top_k
    fp8, fused = layer.scheme == "fp8_block", layer.scheme == "bf16"
    gemm = functools.partial(
        sys.modules[KERNELS].invoke_fused_moe_kernel,
        bias=None,
        B_zp=None,
        topk_weights=batch.gates,
        topk_ids=batch.ids,
        sorted_token_ids=alignment.slots,
        expert_ids=alignment.block_experts,
        num_tokens_post_padded=alignment.used_slots,
        compute_type=tl.bfloat16,
        use_fp8_w8a8=fp8,
        use_int8_w8a8=False,
        use_int8_w8a16=False,
        use_int4_w4a16=layer.scheme == "int4_w4a16",
        per_channel_quant=False,
        block_shape=block_shape(layer.scheme),
        filter_expert=False,
    )

    # To be loaded by TMA, the second GEMM's input has to be in sorted, padded order.
    in_slots = config.down.tma
    rows = len(alignment.slots) if in_slots else routes
    inner = x.new_empty(rows, layer.w1.values.shape[1] // (2 if fused else 1))
    inputs, scales = activation(x, swiglu=False, fp8=True) if fp8 else (x, None)
    gemm(
        A=inputs,
        A_scale=scales,
        B=layer.w1.values,
        B_scale=layer.w1.scales,
        C=inner,
        mul_routed_weight=False,
        top_k=top_k,
        config=config.up.to_sglang(),
        b_use_tma=config.up.tma,
        c_sorted=in_slots,
        fuse_swiglu=fused,
    )
    if not fused:
        slots = alignment.slots if in_slots else None
        inner, scales = activation(inner, swiglu=True, fp8=fp8, slots=slots, routes=routes)
    routed = x.new_empty(tokens, top_k, hidden)
    gemm(
        A=inner,
        A_scale=scales,
        B=layer.w2.values,
        B_scale=layer.w2.scales,
        C=routed,
        mul_routed_weight=True,
        top_k=1,
        config=config.down.to_sglang(),
        a_use_tma=in_slots,
        b_use_tma=in_slots,
        router_topk=top_k,
    )
    return sum_slots(routed)
