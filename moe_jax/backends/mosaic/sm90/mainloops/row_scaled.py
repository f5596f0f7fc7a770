"""The mainloop for fp8 and int8 whose scales hold along all of K: per tensor or per channel.

They are applied once, to the finished accumulators.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array

from moe_jax.backends.mosaic.primitives.ptx import Ref, Scalar
from moe_jax.backends.mosaic.schedule.config import HEIGHTS, ROW_MULTIPLE
from moe_jax.backends.mosaic.sm90.mainloop import (
    AccOf,
    GemmRefs,
    by_row_buffer,
    in_whole_slabs,
    read_by_row,
)
from moe_jax.backends.mosaic.sm90.mainloops.dense import DenseMainloop
from moe_jax.backends.mosaic.sm90.pipeline import Work
from moe_jax.backends.mosaic.sm90.primitives.fragments import broadcast


class _Scales(NamedTuple):
    feature_scales_gmem: Ref  # [E, parts, N]
    row_scales_smem: Ref  # [mailboxes, rows]


@dataclasses.dataclass(frozen=True)
class RowScaledMainloop(DenseMainloop):
    """One scale for each row and one for each feature, or for each matrix."""

    row_multiple: ClassVar[int] = ROW_MULTIPLE  # An int8 wgmma has no widths in between.
    heights: ClassVar[Sequence[int]] = range(64, HEIGHTS[-1] + 1, row_multiple)

    def format_refs(self) -> _Scales:
        scales = jnp.broadcast_to(self.weights.quantized.scales[:, :, 0], self.weights.shape[:3])
        return _Scales(in_whole_slabs(scales), by_row_buffer(self.config))

    def annotate(self, refs: GemmRefs[_Scales, Any], work: Work) -> None:
        super().annotate(refs, work)
        self.post_row_scales(refs, work, refs.format.row_scales_smem)

    def multiply(self, refs: GemmRefs[_Scales, Any], work: Work, stage: Scalar) -> AccOf:
        by_feature = self.load_by_feature(work, refs.format.feature_scales_gmem)
        acc_of = super().multiply(refs, work, stage)

        def scaled(rows: slice) -> list[Array]:
            by_row = read_by_row(refs.format.row_scales_smem, work, rows)
            return [
                acc.astype(jnp.float32) * by_row * broadcast(scales, acc.shape, 0)
                for acc, scales in zip(acc_of(rows), by_feature, strict=True)
            ]

        return scaled
