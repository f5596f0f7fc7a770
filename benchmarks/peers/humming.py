"""A whole layer on Humming's quantised kernels, which vLLM ships.

Both GEMMs gather by index, with Humming's own choice of tiles, and its own kernel does the
activation and the rounding. The token sort is not timed, which favours it.
"""

import functools
import json
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from humming.forward import may_process_input
from humming.layer import HummingLayer
from humming.schema.humming import HummingWeightSchema
from humming.testing.data import generate_moe_tensors
from humming.tune import get_heuristics_config
from torch import Tensor

from benchmarks.peers import harness
from benchmarks.peers.harness import Batch
from moe_jax.bench.cases import Case, Shape
from moe_jax.bench.results import Measurement
from moe_jax.bench.timing import seconds_for

_FP8, _FP4 = "float8e4m3", "float4e2m1"
_WEIGHTS = {
    "fp8_block": {"dtype": _FP8, "group_size": 128, "group_size_n": 128},
    "int4_w4a16": {"dtype": "int4", "group_size": 128},
    "mxfp4_w4a8": {"dtype": _FP4, "group_size": 32, "scale_dtype": "float8e8m0"},
    "nvfp4": {"dtype": _FP4, "group_size": 16, "scale_dtype": _FP8, "scale_2_type": "tensor"},
}
_ACTIVATIONS = {"fp8_block": {"dtype": _FP8, "group_size": 128}, "mxfp4_w4a8": {"dtype": _FP8}}
_SWIGLU = {
    "activation_type": "binary_split",
    "activation_impl": "__fdividef(a, 1.0f + __expf(-a)) * b",
}
_COLUMNS = 512  # Of one block of the weighted sum.


class _Gemm(NamedTuple):
    layer: HummingLayer
    exact: Tensor  # [E, N, K]: the weights that its codes stand for.


@functools.lru_cache(maxsize=1)
def _gemms(shape: Shape, scheme: str) -> list[_Gemm]:
    gemms = []
    for weight in harness.make_weights(shape, "cuda"):
        experts, outputs, inputs = weight.shape
        formats = (it and dict(it) for it in (_WEIGHTS[scheme], _ACTIVATIONS.get(scheme)))
        layer = HummingLayer(
            outputs, inputs, *formats, num_experts=experts, torch_dtype=torch.bfloat16
        ).cuda()
        codes = HummingWeightSchema.quant_tensor(weight, layer.weight_schema, torch.bfloat16)
        exact = layer.weight_schema.dequant_tensors(codes).bfloat16()
        layer.load_from_tensors(codes)
        layer.transform()
        gemms.append(_Gemm(layer, exact))
        torch.cuda.empty_cache()  # Others compile meanwhile, and need what quantising took.
    return gemms


def _sorted_for(layer: HummingLayer, ids: Tensor, top_k: int) -> Callable[..., Tensor]:
    """The GEMM of rows that each serve `top_k` of these slots."""
    tuning = get_heuristics_config(layer.humming_config, shape_m=ids.numel(), gemm_type="indexed")
    height = tuning["block_shape"][0]
    *_, slots, experts, padded = generate_moe_tensors(ids, layer.num_experts, "indexed", height)
    return functools.partial(
        layer,
        sorted_ids=slots,
        expert_ids=experts,
        num_tokens_padded=padded,
        top_k=top_k,
        compute_config=json.dumps({"gemm_type": "indexed"}),
        tuning_config=json.dumps(tuning),
    )


@triton.jit
def _weighted_sum(
    rows: tl.tensor,
    gates: tl.tensor,
    out: tl.tensor,
    width: tl.constexpr,
    top_k: tl.constexpr,
    block: tl.constexpr,
) -> None:
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * block + tl.arange(0, block)
    total = tl.zeros((block,), tl.float32)
    for slot in tl.static_range(top_k):
        row = tl.load(rows + (token * top_k + slot) * width + columns, mask=columns < width)
        total += row.to(tl.float32) * tl.load(gates + token * top_k + slot)
    tl.store(out + token * width + columns, total.to(tl.bfloat16), mask=columns < width)


def _layer_on(batch: Batch, first: HummingLayer, second: HummingLayer) -> Callable[[], Tensor]:
    (tokens, width), top_k = batch.x.shape, batch.ids.shape[1]
    up, down = _sorted_for(first, batch.ids, top_k), _sorted_for(second, batch.ids, 1)

    def forward() -> Tensor:
        rows, by_group, by_token = may_process_input(second.humming_config, up(batch.x), **_SWIGLU)
        answers = down(rows, input_scale=by_token if by_group is None else by_group)
        out, grid = torch.empty_like(batch.x), (tokens, triton.cdiv(width, _COLUMNS))
        _weighted_sum[grid](answers, batch.gates, out, width, top_k, _COLUMNS)
        return out

    return forward


class Humming(harness.TorchContender):
    packages = ("torch", "humming-kernels")

    def prepare(self, cases: Sequence[Case]) -> None:
        """Its kernels are compiled on first use, so use each, and then free the memory."""
        for case in cases:
            batch = harness.make_batches(case, self.device)[0]
            _layer_on(batch, *(gemm.layer for gemm in _gemms(case.shape, case.scheme)))()
        _gemms.cache_clear()
        torch.cuda.empty_cache()

    def measure(self, case: Case) -> Measurement:
        first, second = _gemms(case.shape, case.scheme)
        batches = harness.make_batches(case, self.device)
        calls = [_layer_on(batch, first.layer, second.layer) for batch in batches]
        expected = harness.reference(batches[0], first.exact, second.exact)
        error = harness.checked_error(calls[0](), expected, case.scheme)
        microseconds = harness.time_calls(calls, self.device, seconds_for(case.tokens))
        return Measurement(microseconds, error, config="its own tiles")
