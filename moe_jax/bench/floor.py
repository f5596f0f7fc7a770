"""The least time that a device needs for a case, whatever the code."""

from typing import NamedTuple

import numpy as np

from moe_jax.bench.cases import Case
from moe_jax.bench.choices import choices


class Ceilings(NamedTuple):
    flops_per_second: float  # Of a sustained, dense, 16-bit matrix product.
    bytes_per_second: float  # Of a large copy, reads and writes both counted.


# Measured, and well below the data sheet's figures.
_CEILINGS = {"NVIDIA H100 80GB HBM3": Ceilings(717e12, 3.0e12)}


def floor_microseconds(case: Case, device: str) -> float | None:
    """The longer of the arithmetic and the memory traffic; None if the ceilings are unknown."""
    if device not in _CEILINGS or case.scheme not in ("bf16", "fp16"):
        return None
    ceilings = _CEILINGS[device]
    traffic = 2 * _values_moved(case)
    return 1e6 * max(case.flops / ceilings.flops_per_second, traffic / ceilings.bytes_per_second)


def _values_moved(case: Case) -> float:
    """Inputs read and outputs written, once a pass. An expert with no tokens is not read."""
    shape, (ids, _) = case.shape, choices(case)
    used = float(np.mean([len(np.unique(batch)) for batch in ids]))
    expert = 3 * shape.hidden * shape.intermediate
    forward = used * expert + 2 * case.tokens * shape.hidden
    return 2 * forward + shape.experts * expert if case.backward else forward
