"""Products on the 8-bit tensor cores whose scales hold for a whole row.

They are applied once, to the finished sums.
"""

import dataclasses
from collections.abc import Sequence
from typing import ClassVar

import jax.numpy as jnp
from jaxtyping import Array

from moe_jax.backends.mosaic.dense import DenseProduct
from moe_jax.backends.mosaic.jobs import Job
from moe_jax.backends.mosaic.lanes import Scalar
from moe_jax.backends.mosaic.launch import Refs
from moe_jax.backends.mosaic.product import (
    Loads,
    SumsOf,
    in_whole_slabs,
    mailed_values,
    post,
    spread,
)
from moe_jax.backends.mosaic.tiles import GRANULE, HEIGHTS


@dataclasses.dataclass(frozen=True)
class RowScaledProduct(DenseProduct):
    """One scale for each row and one for each feature, or for each matrix."""

    granule: ClassVar[int] = GRANULE  # An int8 wgmma has no widths in between.
    heights: ClassVar[Sequence[int]] = range(64, HEIGHTS[-1] + 1, granule)

    @property
    def data(self) -> Array:
        return self.matrices.data

    def loads(self) -> Loads:
        loads, scales = super().loads(), self.matrices.scales[:, :, 0]
        by_feature = in_whole_slabs(jnp.broadcast_to(scales, self.shape[:3]))
        scratch = {"scales_smem": mailed_values(self.tiles)}
        return loads._replace(inputs=loads.inputs | {"matrix_scales": by_feature}, scratch=scratch)

    def annotate(self, refs: Refs, job: Job, box: Scalar) -> None:
        super().annotate(refs, job, box)
        row_of = self.finder(refs, len(self.rows.source))
        post(refs.scales_smem, job, box, lambda row: refs.scales_gmem[0, row_of(row)])

    def multiply(self, refs: Refs, job: Job, box: Scalar, slot: Scalar) -> SumsOf:
        by_feature = self.load_by_feature(refs, job, refs.matrix_scales_gmem)
        sums_of = super().multiply(refs, job, box, slot)

        def scaled(rows: slice) -> list[Array]:
            by_row = self.row_values(refs.scales_smem, box, rows)
            return [
                total.astype(jnp.float32) * by_row * spread(scales, total.shape, 0)
                for total, scales in zip(sums_of(rows), by_feature, strict=True)
            ]

        return scaled
