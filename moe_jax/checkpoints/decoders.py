"""Each layout's tensors for one matrix [N, K], turned into codes, scales and zero points."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import NamedTuple

import ml_dtypes
import numpy as np

from moe_jax.checkpoints.encodings import Encoding, Layout
from moe_jax.checkpoints.names import sibling
from moe_jax.checkpoints.tensors import INTEGERS, Tensors
from moe_jax.quant.blocks import grid_shape
from moe_jax.quant.schemes import SCHEMES, scale_block

_SCALES = ("F32", "BF16", "F16")
_EXPONENTS = ("U8", "F8_E8M0")
_SCALE_FIELDS = ("weight_scale_inv", "weight_scale", "scale")  # All of them multiply.
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # Where each of a word's 8 columns lies.


class Decoded(NamedTuple):
    codes: np.ndarray  # [N, K]
    scales: np.ndarray  # [down, across]
    zero_points: np.ndarray | None = None  # [down, across]
    input_scale: np.ndarray | None = None  # []


@dataclasses.dataclass(frozen=True)
class StoredMatrix:
    """One matrix [N, K] of a checkpoint.

    Attributes:
        name: what it would be called if it were not quantised.
        place: (e, E) if it is expert e's part of tensors that hold all E.
    """

    tensors: Tensors
    name: str
    shape: tuple[int, int]
    encoding: Encoding
    place: tuple[int, int] | None

    @property
    def bits(self) -> int:
        return SCHEMES[self.encoding.scheme].bits

    @property
    def block(self) -> tuple[int, int]:
        return scale_block(self.encoding.scheme, self.shape, self.encoding.group_size)

    @property
    def grid(self) -> tuple[int, int]:
        return grid_shape(self.shape, self.block)

    def has(self, field: str) -> bool:
        return sibling(self.name, field) in self.tensors.names

    def read(
        self, fields: tuple[str, ...], shape: tuple[int, ...], dtypes: tuple[str, ...]
    ) -> np.ndarray:
        """The tensor that goes by one of the names in `fields`."""
        field = next(filter(self.has, fields), None)
        if field is None:
            names = " or ".join(sibling(self.name, field) for field in fields)
            raise ValueError(f"The checkpoint lacks {names}.")
        if self.place is None:
            return self.tensors.view(sibling(self.name, field), shape, dtypes)
        expert, count = self.place
        return self.tensors.view(sibling(self.name, field), (count, *shape), dtypes)[expert]

    def read_packed(self, field: str, shape: tuple[int, int], axis: int) -> np.ndarray:
        """Unsigned codes of this shape, from int32 words that hold runs of them along `axis`."""
        other, size = shape[1 - axis], shape[axis]
        count = -(-size * self.bits // 32)
        words = self.read((field,), (other, count) if axis else (count, other), ("I32",))
        octets = np.ascontiguousarray(words if axis else words.T).view(np.uint8)
        codes = (_nibbles(octets) if self.bits == 4 else octets)[:, :size]
        return codes if axis else codes.T


def decode(matrix: StoredMatrix) -> Decoded:
    return _DECODERS[matrix.encoding.layout](matrix)


def _bytes(matrix: StoredMatrix) -> Decoded:
    """Signed 8-bit codes as they are, from fp8 checkpoints and compressed-tensors."""
    scheme = matrix.encoding.scheme
    is_fp8 = scheme.startswith("fp8")
    codes = matrix.read(("weight",), matrix.shape, ("F8_E4M3" if is_fp8 else "I8",))
    scales = matrix.read(_SCALE_FIELDS, matrix.grid, _SCALES + (_EXPONENTS if is_fp8 else ()))
    if scheme == "int8_w8a16":
        return Decoded(codes.view(np.uint8) ^ 0x80, scales)
    if scales.dtype == np.uint8:
        scales = scales.view(ml_dtypes.float8_e8m0fnu)
    input_scale = None
    if matrix.encoding.static_input:
        input_scale = matrix.read(("input_scale", "activation_scale"), (), _SCALES)
    return Decoded(codes, scales.astype(np.float32), None, input_scale)


def _mxfp4(matrix: StoredMatrix) -> Decoded:
    (rows, columns), (_, groups) = matrix.shape, matrix.grid
    if matrix.has("blocks"):  # gpt-oss
        pairs = matrix.read(("blocks",), (rows, groups, 16), ("U8",)).reshape(rows, -1)
        scales = matrix.read(("scales",), matrix.grid, _EXPONENTS)
    else:
        pairs = matrix.read(("weight_packed", "weight"), (rows, -(-columns // 2)), ("U8", "I8"))
        scales = matrix.read(_SCALE_FIELDS, matrix.grid, _EXPONENTS)
    return Decoded(_nibbles(pairs.view(np.uint8))[:, :columns], scales)


def _packed(matrix: StoredMatrix) -> Decoded:
    """compressed-tensors' words. Its signed codes and zero points are stored with our offset."""
    _check_order(matrix, "weight_g_idx")
    if matrix.has("weight_shape"):
        declared = tuple(matrix.read(("weight_shape",), (2,), INTEGERS).tolist())
        if declared != matrix.shape:
            raise ValueError(
                f"{matrix.name}_shape is {declared}, but config.json needs {matrix.shape}."
            )
    codes = matrix.read_packed("weight_packed", matrix.shape, axis=1)
    scales = matrix.read(("weight_scale",), matrix.grid, _SCALES)
    if matrix.encoding.symmetric:
        return Decoded(codes, scales)
    return Decoded(codes, scales, matrix.read_packed("weight_zero_point", matrix.grid, axis=0))


def _gptq(matrix: StoredMatrix) -> Decoded:
    _check_order(matrix, "g_idx")
    _check_no_bias(matrix)
    codes = matrix.read_packed("qweight", matrix.shape[::-1], axis=0).T
    scales = matrix.read(("scales",), matrix.grid[::-1], _SCALES).T
    zero_points = matrix.read_packed("qzeros", matrix.grid[::-1], axis=1).T
    if matrix.encoding.layout == "gptq":  # The first version stores each one less one.
        zero_points = (zero_points + 1) & (2**matrix.bits - 1)
    if not matrix.encoding.symmetric:
        return Decoded(codes, scales, zero_points)
    if (zero_points != 2 ** (matrix.bits - 1)).any():
        raise ValueError(
            f"{sibling(matrix.name, 'qzeros')} holds zero points off the middle, but config.json "
            f"says sym=True. Is its checkpoint_format really {matrix.encoding.layout!r}?"
        )
    return Decoded(codes, scales)


def _awq(matrix: StoredMatrix) -> Decoded:
    def read(field: str, rows: int, columns: int) -> np.ndarray:
        shuffled = matrix.read_packed(field, (columns, -(-rows // 8) * 8), axis=1)
        return shuffled.reshape(columns, -1, 8)[..., _AWQ_NIBBLES].reshape(columns, -1).T[:rows]

    _check_no_bias(matrix)
    scales = matrix.read(("scales",), matrix.grid[::-1], _SCALES).T
    return Decoded(read("qweight", *matrix.shape), scales, read("qzeros", *matrix.grid))


def _nibbles(pairs: np.ndarray) -> np.ndarray:
    """[N, K/2] bytes as [N, K] codes, the low nibble first."""
    return np.stack([pairs & 15, pairs >> 4], axis=-1).reshape(len(pairs), -1)


def _check_order(matrix: StoredMatrix, field: str) -> None:
    in_order = np.arange(matrix.shape[1]) // matrix.block[1]
    if matrix.has(field) and (matrix.read((field,), in_order.shape, INTEGERS) != in_order).any():
        raise ValueError(
            f"{sibling(matrix.name, field)} scatters each group over the inputs. Activation "
            "ordering (desc_act, or actorder='group') is not supported."
        )


def _check_no_bias(matrix: StoredMatrix) -> None:
    """AutoGPTQ saves a bias of zeros for a projection that has none."""
    if matrix.has("bias") and matrix.read(("bias",), matrix.shape[:1], _SCALES).any():
        raise ValueError(
            f"{sibling(matrix.name, 'bias')} is not zero, but the layer has no place for it."
        )


_DECODERS: Mapping[Layout, Callable[[StoredMatrix], Decoded]] = {
    "bytes": _bytes,
    "mxfp4": _mxfp4,
    "packed": _packed,
    "gptq": _gptq,
    "gptq_v2": _gptq,
    "awq": _awq,
}
