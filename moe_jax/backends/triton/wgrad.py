"""wgrad: for each group, its rows of one array, transposed, times those of another.

One program owns a tile of one group's matrix and walks along all the group's rows, so there
are no atomic additions, and an empty group gets zeros. Either side may be gathered.
"""

import dataclasses

import jax
import triton
import triton.language as tl
from jaxtyping import Array, Float, Int

from moe_jax.backends.operands import Rows
from moe_jax.backends.triton.launch import launch
from moe_jax.backends.triton.schedule import in_bands, inside, source_rows
from moe_jax.backends.triton.spec import dot_precision
from moe_jax.backends.triton.tiles import Operands, Tiles, wgrad_tiles
from moe_jax.device import device_of


@dataclasses.dataclass(frozen=True)
class _Side:
    features: int
    width: int  # Of a tile.
    repeat: int  # Slots for each row of a gathered source.

    @property
    def count(self) -> int:
        return -(-self.features // self.width)


@dataclasses.dataclass(frozen=True)
class _Spec:
    left: _Side
    right: _Side
    tiles: Tiles
    precision: str


def wgrad(
    left: Rows, right: Rows, bounds: Int[Array, " G+1"], precision: jax.lax.PrecisionLike
) -> Float[Array, "G K N"]:
    """For sources of K and of N features."""
    dtype, shape = left.values.dtype, (left.values.shape[1], right.values.shape[1])
    bits, groups = 8 * dtype.itemsize, len(bounds) - 1
    tiles = wgrad_tiles(*shape, Operands(bits, bits), device_of(left.values))
    spec = _Spec(
        _Side(shape[0], tiles.rows, left.repeat),
        _Side(shape[1], tiles.columns, right.repeat),
        tiles,
        dot_precision(dtype, precision),
    )
    # Triton shares the stages between the load of a gather's indices and that of its rows.
    levels = 1 if left.row_slots is None and right.row_slots is None else 2
    return launch(
        moe_wgrad,
        [left.values, left.row_slots, right.values, right.row_slots, bounds],
        [jax.ShapeDtypeStruct((groups, *shape), dtype)],
        spec,
        grid=(spec.left.count * spec.right.count, groups),
        warps=tiles.warps,
        stages=levels * (tiles.stages - 1) + 1,
    )[0]


@triton.jit
def moe_wgrad(
    left: tl.tensor,
    left_slots: tl.tensor,
    right: tl.tensor,
    right_slots: tl.tensor,
    bounds: tl.tensor,
    out: tl.tensor,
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
        second = _load(right, right_slots, rows, rows < end, across, wide)
        acc = tl.dot(tl.trans(first), second, acc, input_precision=spec.precision)

    starts = (group.to(tl.int64) * tall.features + lines) * wide.features
    is_real = is_line[:, None] & is_column[None, :]
    tl.store(out + starts[:, None] + columns[None, :], acc, mask=is_real)


@triton.jit
def _features(tile: tl.tensor, side: tl.constexpr) -> tuple:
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
    starts = source_rows(row_slots, rows, is_live, side.repeat) * side.features
    is_real = is_live[:, None] & exists[None, :]
    return tl.load(source + starts[:, None] + features[None, :], mask=is_real, other=0.0)
