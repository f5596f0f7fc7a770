"""The forward pass on packed 4-bit weights and fp8 rows (w4a8), on the fp8 tensor cores.

The codes become fp8 exactly, so a group's scale must be applied elsewhere. As in `promotion.py`,
each feature's sums are kept in a unit, and rescaled when that changes.

int4's unit is its group's scale. MXFP4's scales are powers of two, for which e4m3's exponent has
room. Its unit is at least the largest scale so far, with a factor of 2 to spare, so it seldom
changes after the first line.
"""

import dataclasses
import functools
import itertools
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from moe_jax.backends.mosaic.primitives.ptx import Scalar
from moe_jax.backends.mosaic.primitives.smem import LINE, QUARTER
from moe_jax.backends.mosaic.sm90.mainloop import AccOf, GemmRefs, by_row_buffer, read_by_row
from moe_jax.backends.mosaic.sm90.mainloops.packed import (
    LONG_K,
    PackedMainloop,
    PackedRefs,
    float_with,
)
from moe_jax.backends.mosaic.sm90.mainloops.promotion import ByRow, as_unit, for_every_row
from moe_jax.backends.mosaic.sm90.pipeline import Work
from moe_jax.backends.mosaic.sm90.primitives import wgmma
from moe_jax.backends.mosaic.sm90.primitives.fragments import Acc, broadcast
from moe_jax.backends.mosaic.sm90.primitives.unpack import is_fp4
from moe_jax.backends.mosaic.sm90.primitives.unpack_to_fp8 import (
    TOP_BINADE,
    UNSCALED,
    unpack_to_fp8,
)
from moe_jax.backends.mosaic.sm90.ring import Release

_BIAS, _NAN = 127, 255  # Of a float32's exponent, and of an MXFP4 scale.

_Sums = tuple[list[Acc], list[Array]]  # Each slab's, and their units: floats, or their exponents.


class _Run(NamedTuple):
    """Quarters of a line that have one unit."""

    ratio: ByRow  # The unit before over this one.
    operand: Array
    quarter: int


@dataclasses.dataclass(frozen=True)
class PackedFp8Mainloop(PackedMainloop):
    @property
    def is_mxfp4(self) -> bool:
        return is_fp4(self.weights.quantized.scheme)

    @property
    def k_lines(self) -> int:
        height, is_long = self.config.height, self.weights.shape[3] >= LONG_K
        if height > 64:
            return 1
        return 2 if height > 32 else self.deepest((4, 3) if height == 16 and is_long else (3,))

    def format_refs(self) -> PackedRefs:
        return super().format_refs()._replace(row_scales_smem=by_row_buffer(self.config))

    def annotate(self, refs: GemmRefs[PackedRefs, Any], work: Work) -> None:
        super().annotate(refs, work)
        self.post_row_scales(refs, work, refs.format.row_scales_smem)

    def multiply(self, refs: GemmRefs[PackedRefs, Any], work: Work, stage: Scalar) -> AccOf:
        extents, unpack = self.extents(work), self._mxfp4 if self.is_mxfp4 else self._int4

        def issue(sums: _Sums, step: Scalar, stage: Scalar, release: Release) -> _Sums:
            release()  # Its fence serves the gathered rows too.
            accs, units = sums
            for line, slab in itertools.product(range(self.k_lines), range(self.slabs)):
                runs, units[slab] = unpack(refs.format, work, stage, step, line, slab, units[slab])
                for ratio, a, quarter in runs:
                    ratio, a = lax.optimization_barrier((ratio, a))
                    acc = wgmma.rescale(wgmma.finish(accs[slab]), ratio)
                    b = self.rows_operand(work, stage, line)._replace(quarter=quarter)
                    accs[slab] = wgmma.start(acc, a, b, step + line + quarter, extents[slab])
            wgmma.wait()
            return accs, units

        first = for_every_row(0, jnp.int32) if self.is_mxfp4 else for_every_row(1)
        sums = self.accumulators(), [first] * self.slabs
        accs, units = work.pipe.ring.consume(
            self.k_steps(work.tile), stage, issue, sums, fence=True
        )
        by_feature = list(map(_from_exponents, units)) if self.is_mxfp4 else units

        def scaled(rows: slice) -> list[Array]:
            by_row = read_by_row(refs.format.row_scales_smem, work, rows)
            pairs = zip(accs, by_feature, strict=True)
            return [acc[:, rows] * broadcast(unit, by_row.shape, 0) * by_row for acc, unit in pairs]

        return scaled

    def _int4(
        self,
        refs: PackedRefs,
        work: Work,
        stage: Scalar,
        step: Scalar,
        line: int,
        slab: int,
        unit: ByRow,
    ) -> tuple[list[_Run], ByRow]:
        windows = (self.words_of(refs, work, stage, 2 * line + half, slab) for half in (0, 1))
        quarters = [it for words_smem in windows for it in unpack_to_fp8(words_smem, ())]
        runs, count, inputs = [], min(self.group_size, LINE) // QUARTER, self.weights.shape[3]
        for quarter in range(0, len(quarters), count):
            column = line * LINE + quarter * QUARTER
            scales = self.read_group(refs.scales_smem, work, stage, column, slab)
            new = as_unit(scales.astype(jnp.float32))
            if inputs % self.depth:  # The sums' bits must not depend on how deep the steps are.
                new = jnp.where(step * self.depth + column < inputs, new, unit)
            operand = jnp.concatenate(quarters[quarter : quarter + count], axis=1)
            runs.append(_Run(jnp.where(new == unit, 1, unit / new), operand, quarter))
            unit = new
        return runs, unit

    def _mxfp4(
        self,
        refs: PackedRefs,
        work: Work,
        stage: Scalar,
        _: Scalar,
        line: int,
        slab: int,
        unit: Int[Array, " 64"],
    ) -> tuple[list[_Run], Int[Array, " 64"]]:
        columns = range(line * LINE, (line + 1) * LINE, QUARTER)
        exponents = [self.read_group(refs.scales_smem, work, stage, it, slab) for it in columns]
        exponents = [it.astype(jnp.int32) for it in exponents]
        largest = functools.reduce(jnp.maximum, exponents)
        new = jnp.where(largest > unit, largest + 1, unit)
        binades = [it + (TOP_BINADE - new) for it in exponents]
        quarters = []
        for half in (0, 1):
            words_smem = self.words_of(refs, work, stage, 2 * line + half, slab)
            quarters += unpack_to_fp8(words_smem, binades[2 * half :][:2])
        ratio = float_with(jnp.maximum(_BIAS + unit - new, 0))
        return [_Run(ratio, jnp.concatenate(quarters, axis=1), 0)], new


def _from_exponents(units: Int[Array, " 64"]) -> ByRow:
    factors = float_with(jnp.maximum(units - (TOP_BINADE - UNSCALED), 0))
    return jnp.where(units >= _NAN, jnp.nan, factors)
