"""The experts' weights in SGLang's layouts. None of this is timed."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

GROUP = 128  # Side of an fp8 block, and length of an int4 group.
FP8_MAX = 448.0


class Weight(NamedTuple):
    values: Tensor
    scales: Tensor | None


def block_shape(scheme: str) -> list[int] | None:
    return {"bf16": None, "fp8_block": [GROUP, GROUP], "int4_w4a16": [0, GROUP]}[scheme]


def quantize(weight: Tensor, scheme: str) -> tuple[Weight, Tensor]:
    """``weight`` in SGLang's layout for the scheme, and the values which that stands for."""
    experts, rows, columns = weight.shape
    if scheme == "bf16":
        return Weight(weight, None), weight
    if scheme == "fp8_block":
        blocks = weight.float().view(experts, rows // GROUP, GROUP, columns // GROUP, GROUP)
        scales = blocks.abs().amax((2, 4), keepdim=True) / FP8_MAX
        codes = (blocks / scales).to(torch.float8_e4m3fn)
        packed = Weight(codes.view(weight.shape), scales.squeeze((2, 4)))
        return packed, (codes.float() * scales).view(weight.shape)
    groups = weight.view(experts, rows, columns // GROUP, GROUP)
    scales = groups.abs().amax(-1, keepdim=True) / 7
    codes = (groups.float() / scales).round_().clamp_(-8, 7)
    nibbles = (codes + 8).to(torch.uint8).view(weight.shape)
    packed = Weight(nibbles[..., 0::2] | (nibbles[..., 1::2] << 4), scales.squeeze(-1))
    return packed, (codes * scales).view(weight.shape)


class Layer(NamedTuple):
    scheme: str
    w1: Weight
    w2: Weight
    exact: tuple[Tensor, Tensor]  # For the reference.

    @classmethod
    def build(cls, w1: Tensor, w2: Tensor, scheme: str) -> Layer:
        (up, exact_up), (down, exact_down) = quantize(w1, scheme), quantize(w2, scheme)
        if scheme == "bf16":  # The fused epilogue takes gate and up rows interleaved.
            up = Weight(torch.stack(w1.chunk(2, dim=1), dim=2).flatten(1, 2), None)
        return cls(scheme, up, down, (exact_up, exact_down))
