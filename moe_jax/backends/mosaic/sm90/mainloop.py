"""The mainloop of a grouped GEMM: what is the same for every format of weights.

    acc[f, r] = Σ weights[e, part, f, :] · rows[r, :]        e = the expert of row r

The weights are wgmma's A operand and the rows its B operand, the other way round from a dense
layer ("swap AB"). A has exactly 64 rows, while B may have any multiple of 8, so a tile costs only
as many rows as it has, rounded up a little.

A stage's lines hold the rows, and after them the weights.
"""

import abc
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float

from moe_jax.backends.abilities import LowRank, Shrink
from moe_jax.backends.mosaic.permute.quantize_rows import QuantizeRefs
from moe_jax.backends.mosaic.primitives import ptx
from moe_jax.backends.mosaic.primitives.cp_async import RowOf
from moe_jax.backends.mosaic.primitives.launch import Buffer
from moe_jax.backends.mosaic.primitives.ptx import Ref, Scalar
from moe_jax.backends.mosaic.primitives.smem import QUARTER, SLAB, line_width
from moe_jax.backends.mosaic.schedule.config import HEIGHTS, TileConfig, reads_weights_once
from moe_jax.backends.mosaic.schedule.work_tiles import Schedule, SlotSchedule, WorkTile
from moe_jax.backends.mosaic.sm90.pipeline import MAIL_HEADER, Work
from moe_jax.backends.mosaic.sm90.primitives import wgmma
from moe_jax.backends.mosaic.sm90.primitives.fragments import Acc, broadcast, load_along
from moe_jax.backends.mosaic.sm90.ring import Fill, Issue
from moe_jax.backends.operands import Rows, Weights
from moe_jax.quant.blocks import pad_to_blocks

FormatRefs = TypeVar("FormatRefs")
EpilogueRefs = TypeVar("EpilogueRefs")

# Given some of a tile's rows, their finished float32 accumulators in each of a consumer's slabs.
AccOf = Callable[[slice], list[Array]]


class RowRefs(NamedTuple):
    """The refs of `Rows`."""

    values_gmem: Ref  # [M, K]
    scales_gmem: Ref  # [G, M], for 8-bit rows.
    row_slots_gmem: Ref  # [n], if the rows are gathered and the schedule needs it.
    slot_weights_gmem: Ref  # [n], if the epilogue needs them.
    slot_weights_smem: Ref  # [mailboxes, rows]: those of a tile.


class GemmRefs(NamedTuple, Generic[FormatRefs, EpilogueRefs]):
    """All that a grouped GEMM reads and writes, besides the pipeline's own memory."""

    weights_gmem: tuple[Ref, ...]  # The floats or codes of each of `Weights.arrays`.
    format: FormatRefs  # Whatever else the format of the weights needs.
    rows: RowRefs
    token: QuantizeRefs | None  # If the kernel quantises its one row itself.
    low_rank: Any  # LoRA's, or None.
    schedule: Schedule | SlotSchedule
    epilogue: EpilogueRefs
    next_weights_gmem: Ref | None  # The next kernel's, if this one prefetches some.

    @property
    def row_values_gmem(self) -> Ref:
        return (self.token or self.rows).values_gmem

    @property
    def row_scales_gmem(self) -> Ref:
        return (self.token or self.rows).scales_gmem


@dataclasses.dataclass(frozen=True)
class Mainloop(abc.ABC):
    """A grouped GEMM up to its accumulators. A subclass loads and multiplies one format of weights.

    A consumer gets the same features of every part, so that gate and up meet in its registers.

    Attributes:
        rows: if the weights need 8-bit rows and these are not, they are one token, which the kernel
            quantises itself to spare a launch.
        dtype: of the results.
        low_rank: LoRA's term, which `low_rank.py` adds.
        copies_results: whether the epilogue needs the accumulators' registers for other values.
    """

    rows: Rows
    weights: Weights
    schedule: Schedule | SlotSchedule
    config: TileConfig
    dtype: jnp.dtype
    low_rank: LowRank | None = None
    copies_results: bool = False

    # A group is cut into tiles at multiples of this. Tiles that are alike keep pace with each
    # other, and so find the weights that they share in L2.
    row_multiple: ClassVar[int] = wgmma.WIDTH_STEP
    # The heights at which a tile is multiplied. Each takes time to compile, and below the first,
    # loading the weights takes longer than multiplying them.
    heights: ClassVar[Sequence[int]] = (64, 96, *range(112, HEIGHTS[-1] + 1, row_multiple))
    feature_axis: ClassVar[int] = 0  # Of the accumulators.

    @property
    @abc.abstractmethod
    def weight_lines(self) -> int:
        """How many of a stage's lines the weights take."""

    @property
    @abc.abstractmethod
    def weight_arrivals(self) -> int:
        """How often loading them arrives on the stage's barrier."""

    @abc.abstractmethod
    def weight_loader(self, refs: GemmRefs, work: Work) -> Fill:
        """The producer's preparations for a tile, and what then loads a K step's weights."""

    @abc.abstractmethod
    def multiply(self, refs: GemmRefs, work: Work, stage: Scalar) -> AccOf:
        """A consumer's loop over K."""

    def format_refs(self) -> Any:
        """What becomes `GemmRefs.format`."""
        return None

    @property
    def is_interleaved(self) -> bool:
        """Whether the accumulators are `interleaved`. Such a GEMM has no vectors by feature."""
        return False

    # The sizes.

    @property
    def parts(self) -> int:
        return self.weights.shape[1]

    @property
    def outputs(self) -> int:
        """N, the features of each part."""
        return self.weights.shape[2]

    @property
    def row_dtype(self) -> jnp.dtype:
        return operand_dtype(self.rows, self.weights)

    @property
    def is_gathered(self) -> bool:
        return self.rows.row_slots is not None

    @property
    def k_lines(self) -> int:
        """How far a K step goes."""
        return self.config.k_lines

    @property
    def row_lines(self) -> int:
        """The lines before the weights: the rows, and then any of LoRA's first factor."""
        return self.k_lines * (self.config.height + self.shrink_lines)

    @property
    def shrink_lines(self) -> int:
        return shrink_lines(self.low_rank)

    @property
    def slabs(self) -> int:
        return self.config.slabs

    @property
    def width(self) -> int:
        """The features of one part that a tile covers."""
        return self.config.features // self.parts

    @property
    def columns(self) -> int:
        """The work tiles of each row tile."""
        return pl.cdiv(self.outputs, self.width)

    @property
    def most_tiles(self) -> int:
        return self.schedule.most_row_tiles * self.columns

    @property
    def reads_weights_once(self) -> bool:
        return reads_weights_once(self.rows.size, self.weights.experts, self.config.height)

    @property
    def steps_per_span(self) -> int:
        inputs = self.weights.shape[3] // self.weights.k_spans
        return pl.cdiv(inputs, self.k_lines * line_width(self.row_dtype))

    def k_steps(self, tile: WorkTile) -> Scalar | int:
        steps = self.weights.k_spans * self.steps_per_span
        has_expert = (tile.expert >= 0) & (tile.expert < self.weights.experts)
        return jnp.where(has_expert, steps, 0) if self.schedule.has_gaps else steps

    def k_span(self, step: Scalar) -> tuple[Scalar | int, Scalar]:
        """Which of the arrays that K runs through a step reads, and its number there.

        A span's last step may reach into the next one's rows, where TMA makes the weights zeros.
        """
        if self.weights.k_spans == 1:
            return 0, step
        span = ptx.as_integer(step >= self.steps_per_span)
        return span, step - span * self.steps_per_span

    # Which features a consumer has.

    def part(self, slab: int) -> int:
        return slab * self.parts // self.slabs

    def offset(self, work: Work, slab: int) -> Scalar | int:
        """Where the consumer's `slab`-th slab begins, among the tile's features of its part."""
        return (slab % (self.slabs // self.parts) * self.config.consumers + work.consumer) * SLAB

    def feature(self, work: Work, slab: int) -> Scalar:
        """The same, among all the features of that part."""
        return work.tile.column * self.width + self.offset(work, slab)

    def load_by_feature(self, work: Work, vectors_gmem: Ref) -> list[Float[Array, " 64"]]:
        """Each slab's entries of `vectors_gmem` [E, parts, N], as `in_whole_slabs` pads it."""
        expert = jnp.clip(work.tile.expert, 0, self.weights.experts - 1)
        last = vectors_gmem.shape[2] - SLAB

        def one_slab(slab: int) -> Array:
            first = self.feature(work, slab)
            window = vectors_gmem.at[expert, self.part(slab), pl.ds(jnp.minimum(first, last), SLAB)]
            values = load_along(window, self.feature_axis).astype(jnp.float32)
            return values * ptx.as_integer(first <= last).astype(jnp.float32)

        return [one_slab(slab) for slab in range(self.slabs)]

    # What the scheduler tells the others of each row.

    def annotate(self, refs: GemmRefs, work: Work) -> None:
        """Post where each row lies in the source, and its routing weight."""
        rows = refs.rows
        if self.is_gathered:
            places_smem = work.pipe.mail_smem.at[:, MAIL_HEADER:]
            post_by_row(places_smem, work, self.finder(refs, len(self.rows.values)))
        if self.rows.slot_weights is not None:
            slot_of = self.finder(refs, self.rows.slots)
            post_by_row(rows.slot_weights_smem, work, lambda r: rows.slot_weights_gmem[slot_of(r)])

    def post_row_scales(self, refs: GemmRefs, work: Work, scales_smem: Ref) -> None:
        """For 8-bit rows that have one scale each."""
        row_of = self.finder(refs, len(self.rows.values))
        post_by_row(scales_smem, work, lambda row: refs.row_scales_gmem[0, row_of(row)])

    def finder(self, refs: GemmRefs, entries: int) -> RowOf:
        """Finds a sorted row in an array with an entry for each token, or for each slot."""
        if not self.is_gathered:
            return lambda row: row
        repeat = self.rows.slots // entries
        return lambda row: ptx.div(refs.schedule.slot(refs.rows.row_slots_gmem, row), repeat)

    def source_row(self, work: Work, row: Scalar) -> Scalar:
        """Where the source has the tile's `row`-th row."""
        if self.is_gathered:
            return work.pipe.mail_smem[work.mailbox, MAIL_HEADER + row]
        return work.tile.first_row + row

    # The parts of `multiply`.

    def rows_operand(self, work: Work, stage: Scalar, line: int) -> wgmma.Operand:
        return wgmma.Operand(work.pipe.lines.operands_smem, stage, line * self.config.height)

    def await_gather(self) -> None:
        if self.is_gathered:
            ptx.fence_proxies()

    def compiled_heights(self) -> Sequence[int]:
        """Those of `heights` that this call's tiles need. Few of them are under a third full."""
        tallest = self.config.height
        return [height for height in self.heights if tallest / 3 <= height <= tallest]

    def extents(self, work: Work) -> list[wgmma.Extent | None]:
        """For each slab, the least height that covers the rows; none past the last feature."""
        heights = self.compiled_heights()
        if len(heights) <= 1:
            return [None] * self.slabs
        inside = [self.feature(work, slab) < self.outputs for slab in range(self.slabs)]
        return [wgmma.Extent(heights, jnp.where(flag, work.tile.rows, 0)) for flag in inside]

    def blank(self, width: int, dtype: Any) -> Acc:
        """ptxas takes a true blank's registers to be always in use, and leaves none for a copy."""
        if not self.copies_results:
            return wgmma.blank(width, dtype)
        return lax.optimization_barrier(wgmma.zeros(width, dtype))  # Or it serialises the wgmmas.

    def accumulators(self) -> list[Acc]:
        """One for each slab. They need be zeros only if a tile may have no K step."""
        start = wgmma.zeros if self.schedule.has_gaps else self.blank
        dtype = wgmma.acc_dtype(self.row_dtype)
        return [start(self.config.height, dtype) for _ in range(self.slabs)]

    def accumulate(
        self, work: Work, stage: Scalar, issue: Issue[list[Acc]], fence: bool = False
    ) -> AccOf:
        """Consume the tile's K steps, with an accumulator for each slab."""
        accs = self.accumulators()
        accs = work.pipe.ring.consume(self.k_steps(work.tile), stage, issue, accs, fence)
        return lambda rows: [acc[:, rows] for acc in accs]


def shrink_lines(low_rank: LowRank | None) -> int:
    """The ranks of a first factor that the mainloop multiplies too, in whole terms."""
    if low_rank is None or not isinstance(low_rank.inputs, Shrink):
        return 0
    return pl.cdiv(low_rank.inputs.factor.shape[2], QUARTER // 2) * QUARTER // 2


def operand_dtype(rows: Rows, weights: Weights) -> jnp.dtype:
    """That of the rows when they are multiplied."""
    return weights.row_dtype if weights.needs_8_bit_rows else rows.values.dtype


def by_row_buffer(config: TileConfig) -> Buffer:
    """Room beside each mailbox for a float for each of its tile's rows."""
    return Buffer((config.mailboxes, max(SLAB, config.height)), jnp.float32)


def post_by_row(values_smem: Ref, work: Work, value_of: Callable[[Scalar], Array]) -> None:
    def one_row(row: Scalar) -> None:
        values_smem[work.mailbox, row] = value_of(work.tile.first_row + row)

    ptx.for_each(work.tile.rows, values_smem.shape[1], one_row)


def read_by_row(values_smem: Ref, work: Work, rows: slice | pl.Slice) -> Float[Array, "64 rows"]:
    """What was posted for some of the tile's rows, repeated for every feature of a slab."""
    values = load_along(values_smem.at[work.mailbox, rows], 1)
    return broadcast(values, (SLAB, len(values)), 1)


def in_whole_slabs(vectors: Float[Array, "E parts N"]) -> Array:
    """Plain loads, unlike TMA, do not stop at an array's edge."""
    return pad_to_blocks(vectors, (1, SLAB))
