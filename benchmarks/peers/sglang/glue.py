"""Triton kernels in place of the steps that SGLang runs as CUDA extensions."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from benchmarks.peers.sglang.weights import FP8_MAX, GROUP


@triton.jit
def _activation_kernel(
    source,
    target,
    scales,
    slots,
    rows,
    routes,
    WIDTH: tl.constexpr,
    SWIGLU: tl.constexpr,
    GROUP: tl.constexpr,
    FP8_MAX: tl.constexpr,
    GROUPS: tl.constexpr,
    PDL: tl.constexpr,
):
    if PDL:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
    group = tl.program_id(0) * GROUPS + tl.arange(0, GROUPS)
    row = group // (WIDTH // GROUP)
    live = row < rows
    if slots is not None:
        live = tl.load(slots + row, mask=live, other=routes) < routes
    offsets = group.to(tl.int64)[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    if SWIGLU:
        gates = source + offsets + row.to(tl.int64)[:, None] * WIDTH
        gate = tl.load(gates, mask=live[:, None], other=0.0).to(tl.float32)
        up = tl.load(gates + WIDTH, mask=live[:, None], other=0.0).to(tl.float32)
        value = gate * tl.sigmoid(gate) * up
    else:
        value = tl.load(source + offsets, mask=live[:, None], other=0.0).to(tl.float32)
    if scales is not None:
        scale = tl.maximum(tl.max(tl.abs(value), axis=1), 1e-10) / FP8_MAX
        tl.store(scales + group, scale, mask=live)
        value *= (1.0 / scale)[:, None]
    tl.store(target + offsets, value.to(target.dtype.element_ty), mask=live[:, None])


@triton.jit
def _sum_kernel(
    source, target, WIDTH: tl.constexpr, TOP_K: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr
):
    if PDL:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
    blocks: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    token = (tl.program_id(0) // blocks).to(tl.int64)
    columns = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    live = columns < WIDTH
    total = tl.zeros((BLOCK,), tl.float32)
    for slot in tl.static_range(TOP_K):
        row = source + (token * TOP_K + slot) * WIDTH
        total += tl.load(row + columns, mask=live, other=0.0).to(tl.float32)
    tl.store(target + token * WIDTH + columns, total.to(target.dtype.element_ty), mask=live)


def _pdl_options(tensor: Tensor) -> dict[str, bool]:
    return {"PDL": False} if tensor.is_cpu else {"PDL": True, "launch_pdl": True}


def activation(
    source: Tensor, *, swiglu: bool, fp8: bool, slots: Tensor | None = None, routes: int = 0
) -> tuple[Tensor, Tensor | None]:
    """SwiGLU and/or per-group fp8 quantization; given ``slots``, padding rows are skipped."""
    rows, width = source.shape[0], source.shape[1] // (2 if swiglu else 1)
    target = source.new_empty(rows, width, dtype=torch.float8_e4m3fn if fp8 else source.dtype)
    scales = source.new_empty(rows, width // GROUP, dtype=torch.float32) if fp8 else None
    groups = 16 if rows > 1024 else 8
    grid = (triton.cdiv(rows * width // GROUP, groups),)
    constants = (width, swiglu, GROUP, FP8_MAX, groups)
    _activation_kernel[grid](
        source, target, scales, slots, rows, routes, *constants, **_pdl_options(source)
    )
    return target, scales


def sum_slots(routed: Tensor) -> Tensor:
    """[tokens, top_k, hidden] -> [tokens, hidden]."""
    tokens, top_k, hidden = routed.shape
    out, block = routed.new_empty(tokens, hidden), 1024
    grid = (tokens * triton.cdiv(hidden, block),)
    _sum_kernel[grid](routed, out, hidden, top_k, block, **_pdl_options(routed))
    return out
