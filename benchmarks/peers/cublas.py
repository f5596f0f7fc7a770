"""The layer's two GEMMs alone, as ``torch.bmm`` on perfectly balanced experts.

This is a ceiling for large batches only: with few tokens, balanced routing reads more experts'
weights than random routing does.
"""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from benchmarks.peers import harness
from moe_jax.bench.cases import Case
from moe_jax.bench.results import Measurement
from moe_jax.bench.timing import seconds_for


class Cublas(harness.TorchContender):
    def prepare(self, cases: Sequence[Case]) -> None:
        """cuBLAS comes compiled."""

    def measure(self, case: Case) -> Measurement:
        shape = case.shape
        w1, w2 = harness.make_weights(shape, self.device)
        routes = case.tokens * shape.top_k
        active = min(routes, shape.experts)
        rows = routes // active

        def gemms(x: Tensor, a: Tensor, first: int) -> tuple[Tensor, Tensor]:
            window = slice(first, first + active)
            return torch.bmm(x, w1[window].mT), torch.bmm(a, w2[window].mT)

        normal = functools.partial(torch.randn, active, rows, dtype=w1.dtype, device=self.device)
        calls = []
        for index in range(case.rotations):
            first = index % (shape.experts // active) * active
            x, a = normal(shape.hidden), normal(shape.intermediate)
            calls.append(functools.partial(gemms, x, a, first))
        x, a, _ = calls[0].args
        error = max(
            harness.checked_error(actual[0], source[0].float() @ weight[0].float().T, case.scheme)
            for actual, source, weight in zip(calls[0](), (x, a), (w1, w2), strict=True)
        )
        config = f"{active} experts x {rows} rows"
        microseconds = harness.time_calls(calls, self.device, seconds_for(case.tokens))
        return Measurement(microseconds, error, config=config)
