"""wgrad: for each group, its rows of one array, transposed, times those of another.

One program owns a tile of one group's matrix and walks along all the group's rows, so there
are no atomic additions, and an empty group gets zeros. Either side may be gathered.
"""

import dataclasses
from collections.abc import Sequence

import jax
import triton
import triton.language as tl
from jaxtyping import Array, Float, Int

from moe_jax.backends.operands import Rows
from moe_jax.backends.triton.launch import launch
from moe_jax.backends.triton.mainloop import halves
from moe_jax.backends.triton.schedule import in_bands, inside, source_rows
from moe_jax.backends.triton.spec import dot_precision
from moe_jax.backends.triton.tiles import Operands, Tiles, wgrad_tiles
from moe_jax.device import device_of

_STRIP = tl.constexpr(64)


@dataclasses.dataclass(frozen=True)
class _Side:
    parts: int  # Each has a result of its own, and no tile spans two.
    features: int  # Of a part.
    width: int  # Of a tile.
    repeat: int  # Slots for each row of a gathered source.

    @property
    def per_part(self) -> int:
        return -(-self.features // self.width)

    @property
    def count(self) -> int:
        return self.parts * self.per_part


@dataclasses.dataclass(frozen=True)
class _Spec:
    left: _Side
    right: _Side
    tiles: Tiles
    precision: str
    adds: bool


def wgrad(
    left: Rows,
    right: Rows,
    bounds: Int[Array, " G+1"],
    precision: jax.lax.PrecisionLike,
    outs: Sequence[Array | jax.ShapeDtypeStruct],
) -> Sequence[Float[Array, "G K N"]]:
    """For sources of K and of N features, or with two `outs`, of twice as many on one side.

    Those give the shape and dtype. If they are arrays, the sums are added to them in place.
    """
    dtype, (groups, *shape) = left.values.dtype, outs[0].shape
    bits, adds = 8 * dtype.itemsize, not isinstance(outs[0], jax.ShapeDtypeStruct)
    tiles = wgrad_tiles(shape[0], shape[1], Operands(bits, bits), device_of(left.values))
    spec = _Spec(
        _Side(left.values.shape[1] // shape[0], shape[0], tiles.rows, left.repeat),
        _Side(right.values.shape[1] // shape[1], shape[1], tiles.columns, right.repeat),
        tiles,
        dot_precision(dtype, precision),
        adds,
    )
    # Triton shares the stages between the load of a gather's indices and that of its rows.
    levels = 1 if left.row_slots is None and right.row_slots is None else 2
    return launch(
        moe_wgrad,
        [left.values, left.row_slots, right.values, right.row_slots, bounds],
        [*outs, None][:2],
        spec,
        grid=(spec.left.count * spec.right.count, groups),
        warps=tiles.warps,
        stages=levels * (tiles.stages - 1) + 1,
    )[: len(outs)]


@triton.jit
def moe_wgrad(
    left: tl.tensor,
    left_slots: tl.tensor,
    right: tl.tensor,
    right_slots: tl.tensor,
    bounds: tl.tensor,
    out: tl.tensor,
    second: tl.tensor,
    spec: tl.constexpr,
) -> None:
    tall: tl.constexpr = spec.left
    wide: tl.constexpr = spec.right
    group = tl.program_id(1)
    down, across = in_bands(tl.program_id(0), tall.count, wide.count)
    lines, is_line = _features(down, tall)
    columns, is_column = _features(across, wide)

    end = tl.load(bounds + group + 1)
    acc = tl.zeros([lines.shape[0], columns.shape[0]], tl.float32)
    for start in range(tl.load(bounds + group), end, spec.tiles.depth):
        rows = start + tl.arange(0, spec.tiles.depth)
        first = _load(left, left_slots, rows, rows < end, down, tall)
        other = _load(right, right_slots, rows, rows < end, across, wide)
        acc = tl.dot(tl.trans(first), other, acc, input_precision=spec.precision)

    if second is not None:
        out = tl.where((down < tall.per_part) & (across < wide.per_part), out, second)
    starts = (group.to(tl.int64) * tall.features + lines) * wide.features
    if spec.adds:
        if end > tl.load(bounds + group):
            first_column = across % wide.per_part * wide.width
            _add_in_strips(out + starts[:, None], is_line, first_column, acc, wide)
    else:
        is_real = is_line[:, None] & is_column[None, :]
        tl.store(out + starts[:, None] + columns[None, :], acc, mask=is_real)


@triton.jit
def _add_in_strips(
    lines: tl.tensor, is_line: tl.tensor, first: tl.tensor, acc: tl.tensor, side: tl.constexpr
) -> None:
    """Add to the columns from `first` on, a few at a time, as registers hold no second tile."""
    if acc.shape[1] > _STRIP:
        left, right = halves(acc)
        _add_in_strips(lines, is_line, first, left, side)
        _add_in_strips(lines, is_line, first + left.shape[1], right, side)
    else:
        columns = first + tl.arange(0, acc.shape[1])
        is_real = is_line[:, None] & inside(columns, side.features, side.width)[None, :]
        so_far = tl.load(lines + columns[None, :], mask=is_real, other=0.0)
        tl.store(lines + columns[None, :], so_far.to(tl.float32) + acc, mask=is_real)


@triton.jit
def _features(tile: tl.tensor, side: tl.constexpr) -> tuple:
    """A tile's features within its part, and which of them exist."""
    if side.parts > 1:
        tile %= side.per_part
    features = tile * side.width + tl.arange(0, side.width)
    return features, inside(features, side.features, side.width)


@triton.jit
def _load(
    source: tl.tensor,
    row_slots: tl.tensor,
    rows: tl.tensor,
    is_live: tl.tensor,
    tile: tl.tensor,
    side: tl.constexpr,
) -> tl.tensor:
    """[depth, width], with zeros in the rows of other groups."""
    features, exists = _features(tile, side)
    if side.parts > 1:
        source += tile // side.per_part * side.features
    starts = source_rows(row_slots, rows, is_live, side.repeat) * (side.parts * side.features)
    is_real = is_live[:, None] & exists[None, :]
    return tl.load(source + starts[:, None] + features[None, :], mask=is_real, other=0.0)
