"""What a GEMM kernel is compiled for."""

import dataclasses
from typing import cast

import jax
import jax.numpy as jnp

from moe_jax.activation import Activation
from moe_jax.backends.abilities import LowRank
from moe_jax.backends.base import layer_precision
from moe_jax.backends.operands import AdapterWeights, Weights
from moe_jax.backends.triton.tiles import Operands, Tiles, gemm_tiles, resized
from moe_jax.device import device_of
from moe_jax.experts import Matrices
from moe_jax.formula import Formula, formula_of
from moe_jax.plan import most_blocks
from moe_jax.quant.array import QuantizedArray
from moe_jax.quant.schemes import SCHEMES

# The names under which JAX lets a float32 product round its operands.
_LOW_PRECISIONS = {
    *("none", "default", "fastest", "bfloat16", "high", "bfloat16_3x", "tensorfloat32"),
    *("tf32_tf32_f32", "f16_f16_f32", "bf16_bf16_f32"),
}


@dataclasses.dataclass(frozen=True)
class Quantization:
    """How quantised matrices [N, K] are stored, whichever way a product reads them."""

    bits: int
    codes: str | None  # The scheme's, if they are packed.
    shape: tuple[int, int]
    pitch: int  # Of the rows of codes that are not packed.
    block: tuple[int, int]  # The rows and columns under one scale.
    grid: tuple[int, int]  # The scales of one matrix: along K, then N.


@dataclasses.dataclass(frozen=True)
class Window:
    """What a K step dequantises: `height` rows by `length` columns, of each of `parts` matrices."""

    parts: int
    height: int
    length: int


@dataclasses.dataclass(frozen=True)
class Ranks:
    """The sizes of a `LowRank`, whose inputs are [n, adapters, own, rank]."""

    adapters: int
    own: int
    rank: int
    precision: str

    @property
    def total(self) -> int:
        return self.adapters * self.own * self.rank

    @property
    def step(self) -> int:
        return 16 if self.total <= 16 else 32


@dataclasses.dataclass(frozen=True)
class Spec:
    """Rows [_, spans·depth] in `groups` groups, each times `parts` matrices of `features` outputs.

    Each span of a row's inputs has matrices of its own: one of a pair, or a quantised part.
    """

    groups: int
    parts: int
    features: int
    spans: int
    depth: int
    layout: str  # That of the `Weights`.
    quantization: Quantization | None
    tiles: Tiles
    precision: str
    repeat: int = 1  # Slots for each row of a gathered source.
    activation: Activation | None = None
    formula: Formula | None = None  # It stands in for the curve that the activation names.
    weight_on_input: bool = False
    ranks: Ranks | None = None
    adapters: int = 1  # The features are so many adapters', each with matrices for every group.
    scale: float = 1.0  # Of the result.

    def with_low_rank(self, low_rank: LowRank | None) -> "Spec":
        if low_rank is None:
            return self
        inputs, dtype = cast(jax.Array, low_rank.inputs), low_rank.factor.dtype
        _, adapters, own, rank = inputs.shape
        ranks = Ranks(adapters, own, rank, dot_precision(dtype, layer_precision(dtype)))
        return dataclasses.replace(self, ranks=ranks)

    def with_activation(self, activation: Activation) -> "Spec":
        """A function is left out, as its address would get into the compilation cache's key."""
        if isinstance(activation.name, str):
            return dataclasses.replace(self, activation=activation)
        plain, formula = Activation(gated=activation.gated), formula_of(activation.name)
        return dataclasses.replace(self, activation=plain, formula=formula)

    @property
    def width(self) -> int:
        """The features in a tile. Its columns hold them once for each part."""
        return self.tiles.columns // self.parts

    @property
    def across(self) -> int:
        return -(-self.features // self.width)

    @property
    def padded_depth(self) -> int:
        return -(-self.depth // self.tiles.depth) * self.tiles.depth

    @property
    def padded_groups(self) -> int:
        return max(32, 1 << (self.groups - 1).bit_length())

    @property
    def dequantizes(self) -> bool:
        return _dequantizes(self.quantization, self.layout)

    @property
    def window(self) -> Window:
        if self.layout == "out_in":
            return Window(self.parts, self.width, self.tiles.depth)
        return Window(1, self.tiles.depth, self.width)

    @property
    def is_eight_bit(self) -> bool:
        return self.quantization is not None and not self.dequantizes

    def programs(self, rows: int) -> int:
        return most_blocks(rows, self.groups, self.tiles.rows) * self.across


def make_spec(
    source: jax.Array,
    rows: int,
    weights: Weights,
    precision: jax.lax.PrecisionLike,
    tile_sizes: tuple[int | None, int | None] = (None, None),
    is_crowded: bool = False,
) -> Spec:
    """`tile_sizes` is rows and columns."""
    groups, parts, features, _ = weights.shape
    bits, quantization = 8 * source.dtype.itemsize, _quantization(weights.arrays[0])
    operands = Operands(bits, bits, is_crowded=is_crowded)
    if quantization is not None:
        dequantizes = _dequantizes(quantization, weights.layout)
        operands = Operands(bits, quantization.bits, dequantizes, weights.is_read_backwards)
    device = device_of(source)
    tiles = gemm_tiles(rows, groups, parts * features, operands, device)
    return Spec(
        groups=groups,
        parts=parts,
        features=features,
        spans=weights.k_spans,
        depth=source.shape[1] // weights.k_spans,
        layout=weights.layout,
        quantization=quantization,
        tiles=resized(tiles, *tile_sizes, operands, device),
        precision=dot_precision(source.dtype, precision),
        adapters=len(weights.data) if isinstance(weights, AdapterWeights) else 1,
    )


def dot_precision(dtype: jnp.dtype, precision: jax.lax.PrecisionLike) -> str:
    """Triton's name for it. Three tf32 products on split operands have float32's accuracy."""
    if precision is None:
        precision = jax.config.jax_default_matmul_precision
    sides = precision if isinstance(precision, tuple) else (precision,)
    names = {str(getattr(side, "name", side)).lower() for side in sides}
    return "tf32x3" if dtype == jnp.float32 and not names <= _LOW_PRECISIONS else "tf32"


def _quantization(matrices: Matrices) -> Quantization | None:
    if not isinstance(matrices, QuantizedArray):
        return None
    *_, down, across = matrices.scales.shape
    storage = SCHEMES[matrices.scheme].codes, matrices.matrix_shape, matrices.data.shape[-1]
    return Quantization(matrices.bits, *storage, matrices.block, (down, across))


def _dequantizes(quantization: Quantization | None, layout: str) -> bool:
    """Only the forward pass of w8a8 multiplies the codes themselves."""
    return quantization is not None and (quantization.codes is not None or layout == "in_out")
