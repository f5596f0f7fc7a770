"""Inputs, float32 reference and timer shared by the peers.

The layer under test is the routed-expert part of a SwiGLU MoE, without the router::

    out[t] = sum_j gates[t, j] * w2[e] @ (silu(g) * u),  [g, u] = w1[e] @ x[t],  e = ids[t, j]

with ``w1`` of shape [experts, 2 * intermediate, hidden] (gate rows first) and ``w2`` of
shape [experts, hidden, intermediate].
"""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_jax.bench.cases import Case, Shape
from moe_jax.bench.choices import choices

# Largest accepted relative L2 error. The reference uses the dequantized weights, so this
# covers the kernels' own rounding and any rounding of the activations to fp8.
TOLERANCE = {"bf16": 0.02, "int4_w4a16": 0.02, "nvfp4": 0.02, "fp8_block": 0.08, "mxfp4_w4a8": 0.08}


class Batch(NamedTuple):
    x: Tensor  # [tokens, hidden] bfloat16
    ids: Tensor  # [tokens, top_k] int32
    gates: Tensor  # [tokens, top_k] float32


class TorchContender:
    """What every peer that runs on torch has in common."""

    packages: tuple[str, ...] = ("torch",)

    def __init__(self, device: str) -> None:
        self.device = device

    def device_name(self) -> str:
        return torch.cuda.get_device_name() if self.device == "cuda" else "cpu"

    def use_device(self) -> None:
        float(torch.ones((), device=self.device))


def make_weights(shape: Shape, device: str) -> tuple[Tensor, Tensor]:
    """Normal bfloat16 ``w1`` and ``w2``, scaled to keep activations near unit variance."""
    generator = torch.Generator(device).manual_seed(0)

    def normal(rows: int, fan_in: int) -> Tensor:
        weight = torch.empty(shape.experts, rows, fan_in, dtype=torch.bfloat16, device=device)
        return weight.normal_(std=fan_in**-0.5, generator=generator)

    return normal(2 * shape.intermediate, shape.hidden), normal(shape.hidden, shape.intermediate)


def make_batches(case: Case, device: str) -> list[Batch]:
    """Independent inputs, routed exactly as ours are."""
    generator = torch.Generator(device).manual_seed(case.tokens)
    batches = []
    for routing in zip(*choices(case), strict=True):
        x = torch.randn(case.tokens, case.shape.hidden, device=device, generator=generator)
        ids, gates = (torch.from_numpy(array).to(device).contiguous() for array in routing)
        batches.append(Batch(x.bfloat16(), ids, gates))
    return batches


def reference(batch: Batch, w1: Tensor, w2: Tensor) -> Tensor:
    """The layer in plain, differentiable float32, one expert at a time."""
    x = batch.x.float()
    out = torch.zeros_like(x)
    for expert, (up_weight, down_weight) in enumerate(zip(w1, w2, strict=True)):
        token, slot = torch.where(batch.ids == expert)
        if len(token):
            gate, up = F.linear(x[token], up_weight.float()).chunk(2, dim=-1)
            y = F.linear(F.silu(gate) * up, down_weight.float())
            out.index_add_(0, token, y * batch.gates[token, slot, None])
    return out


def reference_with_gradients(
    batch: Batch, w1: Tensor, w2: Tensor, grad_out: Tensor | None
) -> tuple[Tensor, ...]:
    """The reference output and, given ``grad_out``, the gradients of x, gates, w1 and w2."""
    if grad_out is None:
        return (reference(batch, w1, w2),)
    leaves = [t.detach().float().requires_grad_() for t in (batch.x, batch.gates, w1, w2)]
    out = reference(Batch(leaves[0], batch.ids, leaves[1]), leaves[2], leaves[3])
    return out.detach(), *torch.autograd.grad(out, leaves, grad_out.float())


def checked_error(actual: Tensor, expected: Tensor, scheme: str) -> float:
    """Relative L2 error; raises if it is NaN or beyond the scheme's tolerance."""
    error = float((actual.float() - expected).norm() / expected.norm())
    if not error <= TOLERANCE[scheme]:
        raise ArithmeticError(f"relative L2 error {error:.3g} exceeds {TOLERANCE[scheme]}")
    return round(error, 5)


def time_calls(calls: Sequence[Callable[[], object]], device: str, seconds: float) -> float:
    """Microseconds per call: the median replay of one CUDA graph that holds all ``calls``."""
    if device == "cpu":
        began = time.perf_counter()
        calls[0]()
        return round((time.perf_counter() - began) * 1e6, 2)

    stream = torch.cuda.Stream()
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        calls[0]()  # Compilation and library set-up must happen before the capture.
        torch.cuda.synchronize()
        with torch.cuda.graph(graph, stream=stream):
            for call in calls:
                call()

    def replay_ms(count: int) -> list[float]:
        marks = [torch.cuda.Event(enable_timing=True) for _ in range(count + 1)]
        graph.replay()  # Keeps the GPU busy while the timed replays are queued.
        marks[0].record()
        for mark in marks[1:]:
            graph.replay()
            mark.record()
        torch.cuda.synchronize()
        return [marks[i].elapsed_time(marks[i + 1]) for i in range(count)]

    count = min(max(int(seconds * 1e3 / replay_ms(1)[0]), 3), 2000)
    return round(statistics.median(replay_ms(count)) * 1e3 / len(calls), 2)
