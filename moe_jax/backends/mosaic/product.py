"""The grouped product of the experts' weights with sorted rows, one tile at a time.

    sums[f, r] = Σ matrices[e, part, f, :] · rows[r, :]        e = the expert of row r

The weights are wgmma's A operand and the rows its B operand, the other way round from a dense
layer. A has exactly 64 rows, while B may have any multiple of 8, so a tile costs only as many
rows as it has, rounded up a little. The results leave transposed, a chunk of rows at a time.

A stage's lines hold the rows, and after them the weights.
"""

import abc
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int, Shaped

from moe_jax.backends.mosaic import gather, lanes, ring, wgmma
from moe_jax.backends.mosaic.jobs import Job
from moe_jax.backends.mosaic.lanes import Ref, Scalar, as_integer
from moe_jax.backends.mosaic.launch import Refs
from moe_jax.backends.mosaic.pipeline import NOTES
from moe_jax.backends.mosaic.schedule import Schedule, SlotSchedule
from moe_jax.backends.mosaic.smem import SLAB, Buffer, line_width
from moe_jax.backends.mosaic.tiles import HEIGHTS, Tiles, reads_weights_once
from moe_jax.backends.mosaic.wgmma import Sums

# Given some of a tile's rows, their finished float32 sums in each of a consumer's slabs.
SumsOf = Callable[[slice], list[Array]]


class Rows(NamedTuple):
    """The rows' side of a product.

    Attributes:
        source: the sorted rows or, given `row_slots`, what they are gathered from.
        scales: for 8-bit rows, the scale of each group of columns of each row of the source.
        slot_weights: the routing weight of each slot, if the epilogue needs them.
        exact: one token, which the kernel itself rounds, to spare a launch. `source` and `scales`
            are then only the shapes of what it writes.
    """

    source: Shaped[Array, "M K"]
    row_slots: Int[Array, " n"] | None = None
    scales: Float[Array, "G M"] | None = None
    slot_weights: Float[Array, " n"] | None = None
    exact: Float[Array, "1 K"] | None = None

    @property
    def inputs(self) -> dict[str, Array | None]:
        return self._asdict() | dict.fromkeys(self.outputs)

    @property
    def outputs(self) -> dict[str, Any]:
        return {} if self.exact is None else {"source": self.source, "scales": self.scales}

    @property
    def size(self) -> int:
        return len(self.source if self.row_slots is None else self.row_slots)

    @property
    def suit_tma(self) -> bool:
        """Whether TMA can fetch single rows as fast as they are multiplied."""
        return self.source.dtype.itemsize == 2


class Loads(NamedTuple):
    """What a weight format adds to a kernel's `Memory`."""

    inputs: dict[str, Array | None]
    lines: int
    stage: dict[str, Buffer]
    arrivals: int
    scratch: dict[str, Buffer]


@dataclasses.dataclass(frozen=True)
class Product(abc.ABC):
    """A grouped product. Each weight format says how it is loaded and multiplied.

    Attributes:
        matrices: of logical shape [E, parts, N, K]. A consumer gets the same features of
            every part, so that gate and up meet in its registers.
        dtype: of the results.
        upcoming: the next kernel's weights [E, ...], if this one is to prefetch some.
        starts_cold: whether it is to prefetch some of its own, since no sort has.
    """

    rows: Rows
    matrices: Any
    schedule: Schedule | SlotSchedule
    tiles: Tiles
    dtype: jnp.dtype
    upcoming: Array | None = None
    starts_cold: bool = False

    # A group is cut into tiles at multiples of this. Tiles that are alike keep pace with each
    # other, and so find the weights that they share in L2.
    granule: ClassVar[int] = wgmma.WIDTH_STEP
    # The heights at which a tile is multiplied. Each takes time to compile, and below the first,
    # loading the weights takes longer than multiplying them.
    heights: ClassVar[Sequence[int]] = (64, 96, *range(112, HEIGHTS[-1] + 1, granule))
    feature_axis: ClassVar[int] = 0  # Of the sums.

    @abc.abstractmethod
    def loads(self) -> Loads: ...

    @abc.abstractmethod
    def start_job(self, refs: Refs, job: Job, box: Scalar) -> ring.Fill:
        """The producer's preparations for loading a job's weights."""

    @abc.abstractmethod
    def multiply(self, refs: Refs, job: Job, box: Scalar, slot: Scalar) -> SumsOf:
        """A consumer's products."""

    def annotate(self, refs: Refs, job: Job, box: Scalar) -> None:
        """Put what the others need to know of each row in the job's mailbox."""
        if self.rows.row_slots is not None:
            post(refs.mail_smem.at[:, NOTES:], job, box, self.finder(refs, len(self.rows.source)))
        if self.rows.slot_weights is not None:
            slot_of = self.finder(refs, self.rows.size)
            post(refs.weights_smem, job, box, lambda row: refs.slot_weights_gmem[slot_of(row)])

    def finder(self, refs: Refs, entries: int) -> gather.RowOf:
        """Finds a sorted row in an array with an entry for each token, or for each slot."""
        if self.rows.row_slots is None:
            return lambda row: row
        return lambda row: lanes.div(self.schedule.slot(refs, row), self.rows.size // entries)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.matrices.shape

    @property
    def lines_per_step(self) -> int:
        return self.tiles.lines

    @property
    def row_lines(self) -> int:
        return self.lines_per_step * self.tiles.height

    @property
    def reads_weights_once(self) -> bool:
        return reads_weights_once(self.rows.size, self.shape[0], self.tiles.height)

    @property
    def parts(self) -> int:
        return self.shape[1]

    @property
    def slabs(self) -> int:
        return self.tiles.slabs

    @property
    def width(self) -> int:
        """The features of one part that a tile covers."""
        return self.tiles.features // self.parts

    @property
    def columns(self) -> int:
        return pl.cdiv(self.shape[2], self.width)

    @property
    def most_jobs(self) -> int:
        return self.schedule.most_tiles * self.columns

    @property
    def working_blocks(self) -> int:
        """About how many get a job."""
        return min(self.tiles.blocks, min(self.rows.size, self.shape[0]) * self.columns)

    def steps(self, job: Job) -> Scalar | int:
        steps = pl.cdiv(self.shape[3], self.lines_per_step * line_width(self.rows.source.dtype))
        has_expert = (job.expert >= 0) & (job.expert < self.shape[0])
        return jnp.where(has_expert, steps, 0) if self.schedule.has_gaps else steps

    def part(self, slab: int) -> int:
        return slab * self.parts // self.slabs

    def offset(self, refs: Refs, slab: int) -> Scalar | int:
        """Where in the tile's share of its part this consumer's `slab`-th slab begins."""
        return (slab % (self.slabs // self.parts) * self.tiles.consumers + refs.consumer) * SLAB

    def feature(self, refs: Refs, job: Job, slab: int) -> Scalar:
        return job.column * self.width + self.offset(refs, slab)

    def source_row(self, refs: Refs, job: Job, box: Scalar, row: Scalar) -> Scalar:
        """Where the source has the tile's `row`-th row."""
        is_sorted = self.rows.row_slots is None
        return job.first_row + row if is_sorted else refs.mail_smem[box, NOTES + row]

    def rows_operand(self, refs: Refs, slot: Scalar, line: int) -> wgmma.Operand:
        return wgmma.Operand(refs.lines_smem, slot, line * self.tiles.height)

    def await_gather(self) -> None:
        if self.rows.row_slots is not None:
            lanes.fence_proxies()

    def extents(self, refs: Refs, job: Job) -> list[wgmma.Extent | None]:
        """For each slab, the least height that covers the rows; none past the last feature."""
        heights = [height for height in self.heights if height <= self.tiles.height]
        if len(heights) <= 1:
            return [None] * self.slabs
        inside = [self.feature(refs, job, slab) < self.shape[2] for slab in range(self.slabs)]
        return [wgmma.Extent(heights, jnp.where(flag, job.rows, 0)) for flag in inside]

    def accumulate(
        self, refs: Refs, job: Job, slot: Scalar, issue: ring.Issue[list[Sums]]
    ) -> SumsOf:
        """`ring.multiply` over the job's steps."""
        start = wgmma.zeros if self.schedule.has_gaps else wgmma.blank
        dtype = wgmma.sum_dtype(self.rows.source.dtype)
        sums = [start(self.tiles.height, dtype) for _ in range(self.slabs)]
        sums = ring.multiply(refs.ring, self.steps(job), slot, issue, sums)
        return lambda rows: [total[:, rows] for total in sums]

    def load_by_feature(self, refs: Refs, job: Job, vectors_gmem: Ref) -> list[Float[Array, " 64"]]:
        """Each slab's share of `vectors_gmem` [E, parts, N], which `in_whole_slabs` has padded."""
        expert, last = jnp.clip(job.expert, 0, self.shape[0] - 1), vectors_gmem.shape[2] - SLAB

        def one_slab(slab: int) -> Array:
            first = self.feature(refs, job, slab)
            window = vectors_gmem.at[expert, self.part(slab), pl.ds(jnp.minimum(first, last), SLAB)]
            values = load_along(window, self.feature_axis).astype(jnp.float32)
            return values * as_integer(first <= last).astype(jnp.float32)

        return [one_slab(slab) for slab in range(self.slabs)]

    def row_values(self, values_smem: Ref, box: Scalar, rows: slice) -> Float[Array, "64 chunk"]:
        """What was posted for some rows, repeated for every feature."""
        values = load_along(values_smem.at[box, rows], 1)
        return spread(values, (SLAB, len(values)), 1)


def mailed_values(tiles: Tiles) -> Buffer:
    """Room in each mailbox for a number for each row."""
    return Buffer((tiles.mailboxes, max(SLAB, tiles.height)), jnp.float32)


def post(values_smem: Ref, job: Job, box: Scalar, value_of: Callable[[Scalar], Array]) -> None:
    def one_row(row: Scalar) -> None:
        values_smem[box, row] = value_of(job.first_row + row)

    lanes.for_each(job.rows, values_smem.shape[1], one_row)


def load_along(window: Ref, axis: int) -> Shaped[Array, " n"]:
    """A vector, with each lane holding the entries for its own places along `axis` of the sums."""
    return plgpu.load(window, layout=plgpu.Layout.WGMMA.reduce(1 - axis), optimized=False)


def spread(vector: Float[Array, " n"], shape: tuple[int, ...], axis: int) -> Array:
    """A vector along `axis` of the sums, repeated along the other."""
    return plgpu.layout_cast(lax.broadcast_in_dim(vector, shape, (axis,)), plgpu.Layout.WGMMA)


def in_whole_slabs(vectors: Float[Array, "E parts N"]) -> Array:
    """Plain loads, unlike TMA, do not stop at an array's edge."""
    return pad_last_axis(vectors, SLAB)


def pad_last_axis(array: Array, multiple: int) -> Array:
    return jnp.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, -array.shape[-1] % multiple)])
