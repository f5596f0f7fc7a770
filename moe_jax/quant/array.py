"""A stack of quantised matrices, in the one layout that every backend reads."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32, Shaped, UInt8

from moe_jax.quant.blocks import cut, pad_to_blocks, repeat_blocks
from moe_jax.quant.codes import SMALLEST_AMAX, from_e2m1, from_e8m0
from moe_jax.quant.packing import pack, unpack
from moe_jax.quant.schemes import SCHEMES, is_per_tensor

_ROW_ALIGNMENT = 16  # The GPU's copy engine needs each row to start on a multiple of 16 bytes.


def _static() -> Any:
    return dataclasses.field(metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class QuantizedArray:
    """Matrices [..., N, K] held as codes and scales: real = (code - zero point) · scale.

    Make one with `quantize`, or with `quantized_array` from data that is quantised already.
    Every leaf begins with the same leading axes, so `jax.tree.map(lambda a: a[e], q)` picks
    one expert's matrices.

    Attributes:
        data: for w8a8, fp8 or int8 [..., N, K], with K padded by zeros to a multiple of 16.
            For weight-only schemes, unsigned codes as `packing.pack` orders them.
        scales: [..., ⌈K/k⌉, ⌈N/n⌉], so that the scales of one group of columns are contiguous.
            Float32 for w8a8, a 16- or 32-bit float for integers, uint8 exponents for MXFP4.
        zero_points: uint8, shaped as `scales`. None means 2^(bits - 1) for weight-only integers.
        input_scale: the static scale of fp8 activations, float32 [...] with all entries equal.
            None means that activations are scaled by their own largest magnitude.
        scheme: a name such as "fp8_block".
        matrix_shape: (N, K), the outputs and inputs of each matrix.
        block: (n, k), the rows and columns that share one scale.
    """

    data: Array
    scales: Array
    zero_points: Array | None
    input_scale: Array | None
    scheme: str = _static()
    matrix_shape: tuple[int, int] = _static()
    block: tuple[int, int] = _static()

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the matrices that the codes stand for."""
        return (*self.scales.shape[:-2], *self.matrix_shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def bits(self) -> int:
        return SCHEMES[self.scheme].bits

    @property
    def rounds_activations(self) -> bool:
        """Whether the other operand of a product is rounded to 8 bits too (w8a8)."""
        return SCHEMES[self.scheme].operand is not None

    def to_dense(self, dtype: DTypeLike = jnp.float32) -> Float[Array, "... N K"]:
        """Dequantise in float32, then round to `dtype`."""

        def per_weight(grid: Array) -> Float32[Array, "... N K"]:
            return repeat_blocks(grid.mT.astype(jnp.float32), self.block, self.matrix_shape)

        codes = codes_of(self)
        if self.scheme == "mxfp4":
            return (from_e2m1(codes) * per_weight(from_e8m0(self.scales))).astype(dtype)
        values = codes.astype(jnp.float32)
        if self.zero_points is not None:
            values -= per_weight(self.zero_points)
        elif not self.rounds_activations:
            values -= 2 ** (self.bits - 1)
        return (values * per_weight(self.scales)).astype(dtype)


def from_codes(
    codes: Shaped[Array, "... N K"],
    scales: Shaped[Array, "... down across"],
    zero_points: UInt8[Array, "... down across"] | None,
    scheme: str,
    block: tuple[int, int],
) -> QuantizedArray:
    """Lay out codes that come one to an element, and the scales of their grid of blocks."""
    rows, columns = codes.shape[-2:]
    if scheme == "int8_block":  # The kernels' rounding errors grow with the largest scale.
        is_empty = ~cut(codes != 0, block).any((-3, -1))
        scales = jnp.where(is_empty, scales.clip(-SMALLEST_AMAX, SMALLEST_AMAX), scales)
    return QuantizedArray(
        data=_lay_out(codes, scheme),
        scales=scales.mT,
        zero_points=None if zero_points is None else zero_points.mT,
        input_scale=None,
        scheme=scheme,
        matrix_shape=(rows, columns),
        block=block,
    )


def codes_of(array: QuantizedArray) -> Shaped[Array, "... N K"]:
    """The codes one to an element: fp8 or int8 for w8a8, and otherwise uint8."""
    if array.rounds_activations:
        return array.data[..., : array.matrix_shape[1]]
    return unpack(array.data, array.bits, array.matrix_shape)


def with_parts(array: QuantizedArray, parts: int) -> QuantizedArray:
    """[E, parts·I, H] as [E, parts, I, H]. Only splitting gate from up moves any data."""
    if array.ndim == 4:
        return array
    if parts == 1:
        return jax.tree.map(lambda leaf: leaf[:, None], array)

    (count, rows, columns), (height, width) = array.shape, array.block
    inner, one_scale = rows // parts, is_per_tensor(array.scheme)
    if inner % height and not one_scale:
        raise ValueError(
            f"w13 has shape {array.shape} and a scale for every {height} rows, so one block spans "
            f"gate and up, which have {inner} rows each. Quantise it as [E, 2, I, H]."
        )

    def shared(leaf: Array) -> Array:
        return leaf[:, None].repeat(parts, axis=1)

    def split(grid: Shaped[Array, "E G rows"]) -> Shaped[Array, "E parts G rows/parts"]:
        return jnp.stack(jnp.split(grid, parts, axis=-1), axis=1)

    def split_data(expert: QuantizedArray) -> Array:
        return _lay_out(codes_of(expert).reshape(parts, inner, columns), array.scheme)

    return QuantizedArray(
        data=(
            array.data.reshape(count, parts, inner, -1)
            if array.rounds_activations
            else jax.lax.map(split_data, array)
        ),
        scales=shared(array.scales) if one_scale else split(array.scales),
        zero_points=jax.tree.map(split, array.zero_points),
        input_scale=jax.tree.map(shared, array.input_scale),
        scheme=array.scheme,
        matrix_shape=(inner, columns),
        block=(inner if one_scale else height, width),
    )


def with_input_scale(array: QuantizedArray, scales: jax.typing.ArrayLike) -> QuantizedArray:
    """Rows are rounded before they are routed, so all experts take the largest of their scales."""
    largest = jnp.asarray(scales, jnp.float32).max()
    if not isinstance(largest, jax.core.Tracer) and not 0 < largest < jnp.inf:
        raise ValueError(f"A static activation scale must be positive and finite, not {largest}.")
    return dataclasses.replace(array, input_scale=jnp.full(array.shape[:-2], largest))


def _lay_out(codes: Shaped[Array, "... N K"], scheme: str) -> Array:
    rule = SCHEMES[scheme]
    if rule.operand is None:
        return pack(codes, rule.bits)
    return pad_to_blocks(codes, (1, _ROW_ALIGNMENT))
