"""PyTorch's own best bf16 path for an MoE layer.

Sort, gather, ``torch._grouped_mm`` (CUTLASS on Hopper), SwiGLU, ``torch._grouped_mm``
and weighted combine. All of that is timed, the sort included; the router's top-k is not.
The backward pass (gradients of the input, the gates and both weights) makes the same
grouped GEMM calls as autograd, but is written out so that each permutation is a gather
and not a slower scatter-add. The glue is fused by ``torch.compile``.
"""

import functools
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.peers import harness
from benchmarks.peers.harness import Batch
from moe_jax.bench.cases import Case
from moe_jax.bench.results import Measurement
from moe_jax.bench.timing import seconds_for


def swiglu(h: Tensor) -> Tensor:
    gate, up = h.chunk(2, dim=-1)
    return F.silu(gate) * up


def swiglu_backward(h: Tensor, grad: Tensor) -> Tensor:
    gate, up = h.chunk(2, dim=-1)
    return torch.cat([torch.ops.aten.silu_backward(grad * up, gate), grad * F.silu(gate)], dim=-1)


def combine(y: Tensor, positions: Tensor, gates: Tensor) -> Tensor:
    return (y[positions] * gates.to(y.dtype)[..., None]).sum(1)


def combine_backward(
    y: Tensor, order: Tensor, positions: Tensor, gates: Tensor, grad: Tensor
) -> tuple[Tensor, Tensor]:
    sorted_grad = grad[order // gates.shape[1]]
    grad_y = sorted_grad * gates.to(y.dtype).flatten()[order, None]
    return grad_y, (sorted_grad * y).sum(-1, dtype=torch.float32)[positions]


def dispatch_backward(grad: Tensor, positions: Tensor) -> Tensor:
    return grad[positions].sum(1)


class Glue(NamedTuple):
    """The memory-bound steps between the GEMMs."""

    swiglu: Callable[..., Any] = swiglu
    swiglu_backward: Callable[..., Any] = swiglu_backward
    combine: Callable[..., Any] = combine
    combine_backward: Callable[..., Any] = combine_backward
    dispatch_backward: Callable[..., Any] = dispatch_backward


def compiled_glue() -> Glue:
    torch._dynamo.config.recompile_limit = 256  # One specialization per shape and batch size.
    return Glue(*(torch.compile(step, dynamic=False, fullgraph=True) for step in Glue()))


def layer(
    glue: Glue, w1: Tensor, w2: Tensor, batch: Batch, grad_out: Tensor | None
) -> tuple[Tensor, ...]:
    """The output and, given ``grad_out``, the gradients of x, gates, w1 and w2."""
    x, ids, gates = batch
    sorted_ids, order = ids.flatten().sort()
    experts = torch.arange(len(w1), dtype=ids.dtype, device=x.device)
    ends = torch.searchsorted(sorted_ids, experts, right=True, out_int32=True)
    routes = torch.arange(len(order), device=x.device)
    positions = torch.empty_like(order).scatter_(0, order, routes).view(ids.shape)
    grouped_mm = functools.partial(torch._grouped_mm, offs=ends)

    sorted_x = x.index_select(0, order // ids.shape[1])
    h = grouped_mm(sorted_x, w1.mT)
    a = glue.swiglu(h)
    y = grouped_mm(a, w2.mT)
    out = glue.combine(y, positions, gates)
    if grad_out is None:
        return (out,)

    grad_y, grad_gates = glue.combine_backward(y, order, positions, gates, grad_out)
    grad_w2 = grouped_mm(grad_y.mT, a)
    grad_h = glue.swiglu_backward(h, grouped_mm(grad_y, w2))
    grad_w1 = grouped_mm(grad_h.mT, sorted_x)
    grad_x = glue.dispatch_backward(grouped_mm(grad_h, w1), positions)
    return out, grad_x, grad_gates, grad_w1, grad_w2


class TorchGrouped(harness.TorchContender):
    def __init__(self, device: str) -> None:
        super().__init__(device)
        os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # Each shape has a process already.
        self.glue = compiled_glue()

    def prepare(self, cases: Sequence[Case]) -> None:
        """``torch.compile`` compiles on the first call, so make that call, then free its memory."""
        for case in cases:
            layer(self.glue, *self._inputs(case)[0])
        torch.cuda.empty_cache()

    def measure(self, case: Case) -> Measurement:
        inputs = self._inputs(case)
        calls = [functools.partial(layer, self.glue, *arguments) for arguments in inputs]
        w1, w2, batch, grad_out = inputs[0]
        expected = harness.reference_with_gradients(batch, w1, w2, grad_out)
        error = max(
            harness.checked_error(actual, wanted, case.scheme)
            for actual, wanted in zip(calls[0](), expected, strict=True)
        )
        del expected
        microseconds = harness.time_calls(calls, self.device, seconds_for(case.tokens))
        return Measurement(microseconds, error, config="compiled glue")

    def _inputs(self, case: Case) -> list[tuple[Tensor, Tensor, Batch, Tensor | None]]:
        w1, w2 = harness.make_weights(case.shape, self.device)
        batches = harness.make_batches(case, self.device)
        grad_out = torch.randn_like(batches[0].x) if case.backward else None
        return [(w1, w2, batch, grad_out) for batch in batches]
