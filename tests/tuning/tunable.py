"""A backend for a CPU whose tiles show in its answers: y is multiplied by `up_features`."""

import dataclasses

from moe_jax import Backend, Tiling, Tuning, dequantize, register_backend
from moe_jax.experts import as_dense
from moe_jax.tuning.entry import Entry, Workload
from tests import stand_in

TUNABLE = "tunable"
GOOD, WRONG, REFUSED = Tiling(rows=16), Tiling(up_features=2), Tiling(rows=7)


@dataclasses.dataclass(frozen=True)
class Steps(stand_in.Steps):
    tiling: Tiling

    def up(self, source, order, experts, *arguments):
        if self.tiling.rows == REFUSED.rows:
            raise ValueError("rows=7 is no height of mine")
        activations, hidden = super().up(source, order, dequantize(experts), *arguments)
        return activations * (self.tiling.up_features or 1), hidden

    def project(self, rows, order, matrices, bias, transpose):
        return super().project(rows, order, as_dense(matrices, rows.dtype), bias, transpose)


class Tuner:
    offered = (WRONG, REFUSED, GOOD)

    def candidates(self, problem, slots):
        return self.offered

    def steps(self, tiling):
        return Steps(tiling)


register_backend(
    Backend(TUNABLE, stand_in.matmul, steps=Steps(Tiling()), tuner=Tuner(), schemes=("int8_w8a16",))
)

# That of `random_layer()`.
WORKLOAD = Workload("cpu", TUNABLE, 24, 16, 5, gated=True, dtype="float32", scheme=None)


def entry(tokens, factor, top_k=3, **changes):
    return Entry(WORKLOAD._replace(**changes), tokens, top_k, Tiling(up_features=factor))


def tuning(*entries):
    return Tuning(entries)
