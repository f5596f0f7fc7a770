"""The least time that a device needs for a case, whatever the code."""

import math
from typing import NamedTuple

import numpy as np

from moe_jax.bench.cases import Case
from moe_jax.bench.choices import choices
from moe_jax.quant.blocks import grid_shape
from moe_jax.quant.schemes import SCHEMES, scale_block


class Ceilings(NamedTuple):
    flops_per_second: float  # Of a sustained, dense, 16-bit matrix product.
    bytes_per_second: float  # Of a large copy, reads and writes both counted.


# Measured, and well below the data sheet's figures.
_CEILINGS = {"NVIDIA H100 80GB HBM3": Ceilings(717e12, 3.0e12)}
_EIGHT_BIT_SPEEDUP = 2  # The data sheet's ratio, and not a measurement.


def floor_microseconds(case: Case, device: str) -> float | None:
    """The longer of the arithmetic and the memory traffic; None if the ceilings are unknown."""
    if device not in _CEILINGS or case.scheme == "fp32":
        return None
    rate, bandwidth = _CEILINGS[device]
    if case.is_quantized and SCHEMES[case.scheme].operand is not None:
        rate *= _EIGHT_BIT_SPEEDUP
    return 1e6 * max(case.flops / rate, _bytes_moved(case) / bandwidth)


def weight_read_microseconds(case: Case, device: str) -> float | None:
    """The time to read the experts that have tokens, scales included, once."""
    if device not in _CEILINGS:
        return None
    return 1e6 * _used_weight_bytes(case) / _CEILINGS[device].bytes_per_second


def _bytes_moved(case: Case) -> float:
    """Inputs read and outputs written, once a pass."""
    forward = _used_weight_bytes(case) + 2 * 2 * case.tokens * case.shape.hidden
    if not case.backward:
        return forward
    return 2 * forward + (0 if case.is_quantized else case.shape.experts * _expert_bytes(case))


def _used_weight_bytes(case: Case) -> float:
    ids, _ = choices(case)
    return float(np.mean([len(np.unique(batch)) for batch in ids])) * _expert_bytes(case)


def _expert_bytes(case: Case) -> float:
    _, hidden, inner, _, _ = case.shape
    if not case.is_quantized:
        return 3 * hidden * inner * (4 if case.scheme == "fp32" else 2)
    rule = SCHEMES[case.scheme]
    scale_size = 1 if rule.codes in ("mxfp4", "nvfp4") else 2 if rule.is_packed else 4
    scales = sum(
        math.prod(grid_shape(matrix, scale_block(case.scheme, matrix, None)))
        for matrix in ((inner, hidden), (inner, hidden), (hidden, inner))
    )
    matrix_scales = 3 * 4 if rule.codes == "nvfp4" else 0
    return 3 * hidden * inner * rule.bits / 8 + scales * scale_size + matrix_scales
