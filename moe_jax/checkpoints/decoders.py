"""Each layout's tensors for one matrix [N, K], turned into codes, scales and zero points."""

import warnings
from collections.abc import Collection
from typing import NamedTuple

import ml_dtypes
import numpy as np

from moe_jax.checkpoints.matrix import INPUT_SCALE_FIELDS, SCALE_FIELDS, Encoding, StoredMatrix
from moe_jax.checkpoints.tensors import INTEGERS
from moe_jax.quant.blocks import grid_shape
from moe_jax.quant.schemes import SCHEMES

_SCALES = ("F32", "BF16", "F16")
_EXPONENTS = ("U8", "F8_E8M0")
_WORDS = ("I32",)
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # Where each of a word's 8 columns lies.


class Field(NamedTuple):
    """One of a matrix's tensors, and what each matrix's part of it must be."""

    name: str
    shape: tuple[int, ...]
    dtypes: tuple[str, ...]


class Decoded(NamedTuple):
    codes: np.ndarray  # [N, K]
    scales: np.ndarray  # [down, across]
    zero_points: np.ndarray | None = None  # [down, across]
    input_scale: np.ndarray | None = None  # []
    matrix_scale: np.ndarray | None = None  # []
    group_ids: np.ndarray | None = None  # [K]


def fields_of(matrix: StoredMatrix, encoding: Encoding, taken: Collection[str]) -> dict[str, Field]:
    """The tensors that `decode` needs, by their roles, with their headers checked.

    `taken` are the tensors that have another place in the layer.
    """
    fields: dict[str, Field] = {}

    def add(role: str, spellings: tuple[str, ...], shape: tuple[int, ...], *dtypes: str) -> None:
        fields[role] = Field(matrix.require(*spellings), shape, dtypes)
        matrix.check(*fields[role])

    def add_if_stored(
        role: str, spellings: tuple[str, ...], shape: tuple[int, ...], *dtypes: str
    ) -> None:
        if (name := matrix.find(*spellings)) is not None and name not in taken:
            add(role, spellings, shape, *dtypes)

    def words(codes: int) -> int:
        return -(-codes * encoding.bits // 32)

    rule, layout = SCHEMES[encoding.scheme], encoding.layout
    (rows, columns), grid = matrix.shape, grid_shape(matrix.shape, encoding.block)
    if layout in ("gptq", "gptq_v2", "awq"):
        shape = (columns, words(rows)) if layout == "awq" else (words(columns), rows)
        add("codes", ("qweight",), shape, *_WORDS)
        add("scales", ("scales",), grid[::-1], *_SCALES)
        add_zero_points = add_if_stored if encoding.zero_points == "no" else add
        add_zero_points("zero_points", ("qzeros",), (grid[1], words(rows)), *_WORDS)
        add_if_stored("zeros", ("bias",), (rows,), *_SCALES)  # AutoGPTQ always saves one.
    elif layout == "fp4":
        shape_of_pairs = (rows, grid[1], 16) if matrix.find("blocks") else (rows, -(-columns // 2))
        add("codes", ("blocks", "weight_packed", "weight"), shape_of_pairs, "U8", "I8")
        add("scales", SCALE_FIELDS, grid, *(("F8_E4M3",) if rule.codes == "nvfp4" else _EXPONENTS))
        if rule.codes == "nvfp4":
            role = "inverse_scale" if matrix.find("weight_global_scale") else "matrix_scale"
            add(role, ("weight_global_scale", "weight_scale_2"), (), *_SCALES)
    else:
        is_fp8 = encoding.scheme.startswith("fp8")
        if layout == "packed":
            add("codes", ("weight_packed",), (rows, words(columns)), *_WORDS)
        else:
            add("codes", ("weight",), matrix.shape, "F8_E4M3" if is_fp8 else "I8")
        add("scales", SCALE_FIELDS, grid, *_SCALES, *(_EXPONENTS if is_fp8 else ()))
        if encoding.zero_points == "no":
            add_if_stored("zeros", ("weight_zero_point",), grid, "I8", "F8_E4M3")
        elif matrix.tensors.dtype(matrix.require("weight_zero_point")) == "I8":
            add("zero_points", ("weight_zero_point",), grid, "I8")
        else:
            add("zero_points", ("weight_zero_point",), (words(rows), grid[1]), *_WORDS)

    add_if_stored("shape", ("weight_shape",), (2,), *INTEGERS)
    if rule.codes == "integer":
        add_if_stored("group_ids", ("g_idx", "weight_g_idx"), (columns,), *INTEGERS)
    if encoding.static_input:
        add("input_scale", INPUT_SCALE_FIELDS, (), *_SCALES)
    elif rule.bits == 4 or encoding.dequantized:  # Ours round with no static scale, or not at all.
        add_if_stored("unused", INPUT_SCALE_FIELDS, (), *_SCALES)
    return fields


def decode(
    matrix: StoredMatrix, encoding: Encoding, fields: dict[str, Field], expert: int
) -> Decoded:
    arrays = {role: matrix.view(name, shape, expert) for role, (name, shape, _) in fields.items()}
    if "shape" in arrays and (declared := tuple(arrays["shape"].tolist())) != matrix.shape:
        raise ValueError(
            f"{fields['shape'].name} is {declared}, but config.json needs {matrix.shape}."
        )
    if "zeros" in arrays and arrays["zeros"].astype(np.float32).any():
        raise ValueError(f"{fields['zeros'].name} is not zero, but the layer has no place for it.")

    if encoding.layout == "fp4":
        return _fp4(matrix, arrays)
    if not SCHEMES[encoding.scheme].is_packed:
        return _w8a8(arrays)
    decoder = {"awq": _awq, "gptq": _gptq, "gptq_v2": _gptq}.get(encoding.layout, _compressed)
    group_ids = read_group_ids(matrix, encoding, fields, expert)
    return decoder(matrix, encoding, arrays)._replace(group_ids=group_ids)


def read_group_ids(
    matrix: StoredMatrix, encoding: Encoding, fields: dict[str, Field], expert: int
) -> np.ndarray | None:
    """Each column's group, or None if the groups are runs of neighbours."""
    if "group_ids" not in fields:
        return None
    name, shape, _ = fields["group_ids"]
    ids, in_order = matrix.view(name, shape, expert), np.arange(*shape) // encoding.block[1]
    if (ids == in_order).all() or (ids == -1).all():  # compressed-tensors leaves -1 if unused.
        return None
    if ids.min() < 0 or ids.max() > in_order[-1]:
        raise ValueError(
            f"{name} holds groups from {ids.min()} to {ids.max()}; there are scales for 0 to "
            f"{in_order[-1]}."
        )
    return ids.astype(np.int32)


def _w8a8(arrays: dict[str, np.ndarray]) -> Decoded:
    scales = arrays["scales"]
    if scales.dtype == np.uint8:
        scales = scales.view(ml_dtypes.float8_e8m0fnu)
    input_scale = arrays["input_scale"].astype(np.float32) if "input_scale" in arrays else None
    return Decoded(arrays["codes"], scales.astype(np.float32), input_scale=input_scale)


def _fp4(matrix: StoredMatrix, arrays: dict[str, np.ndarray]) -> Decoded:
    """ModelOpt stores NVFP4's factor for the matrix, and compressed-tensors its inverse."""
    (rows, columns), factor = matrix.shape, None
    if "matrix_scale" in arrays:
        factor = arrays["matrix_scale"].astype(np.float32)
    elif "inverse_scale" in arrays:
        factor = np.reciprocal(arrays["inverse_scale"].astype(np.float32))
    codes = _unpack(arrays["codes"].reshape(rows, -1), 4, columns)
    return Decoded(codes, arrays["scales"], matrix_scale=factor)


def _compressed(matrix: StoredMatrix, encoding: Encoding, arrays: dict[str, np.ndarray]) -> Decoded:
    """compressed-tensors' signed integers: one to an int8, or in words and with our offset."""
    (rows, columns), middle = matrix.shape, 2 ** (encoding.bits - 1)

    def unsigned(stored: np.ndarray, count: int) -> np.ndarray:
        if stored.dtype != np.int8:
            return _unpack(stored, encoding.bits, count)
        if stored.min() < -middle or stored.max() >= middle:
            raise ValueError(f"{matrix.name} holds codes that do not fit {encoding.bits} bits.")
        return stored.view(np.uint8) + np.uint8(middle)

    zero_points = unsigned(arrays["zero_points"].T, rows).T if "zero_points" in arrays else None
    return Decoded(unsigned(arrays["codes"], columns), arrays["scales"], zero_points)


def _gptq(matrix: StoredMatrix, encoding: Encoding, arrays: dict[str, np.ndarray]) -> Decoded:
    """Of a symmetric matrix, writers store the middle or one less, whatever the version."""
    (rows, columns), bits = matrix.shape, encoding.bits
    decoded = Decoded(_unpack(arrays["codes"].T, bits, columns), arrays["scales"].T)
    if "zero_points" not in arrays:
        return decoded
    stored, middle = _unpack(arrays["zero_points"], bits, rows).T, 2 ** (bits - 1)
    is_constant = (stored == stored[0, 0]).all()
    if encoding.zero_points == "no":
        if not is_constant:
            raise ValueError(
                f"{matrix.require('qzeros')} holds zero points that vary, but the config says "
                "sym=True. If they are meant, set it to false."
            )
        return decoded
    if encoding.zero_points == "maybe" and is_constant and stored[0, 0] in (middle - 1, middle):
        return decoded._replace(zero_points=np.full_like(stored, middle))
    if encoding.layout == "gptq":
        stored = _plus_one(matrix, arrays["zero_points"], bits)[:, :rows].T
    return decoded._replace(zero_points=stored)


def _plus_one(matrix: StoredMatrix, words: np.ndarray, bits: int) -> np.ndarray:
    """The first version stores each zero point less one, and its writers differ on a zero.

    GPTQModel subtracts from whole words, so that it borrows from its neighbour. auto-round avoids
    it. AutoGPTQ lets its sign fill the rest of the word, and reads each field alone.
    """
    count, ones = words.shape[1] * 32 // bits, 2**bits - 1
    fields = _unpack(words, bits, count)
    is_full = fields.reshape(-1, 32 // bits) == ones
    if is_full[:, :-1].any() and (is_full[:, :-1] <= is_full[:, 1:]).all():
        warnings.warn(
            f"{matrix.require('qzeros')} shows AutoGPTQ's fault: a zero point of 0 overwrote its "
            "neighbours when it was saved. Their weights are as wrong here as in AutoGPTQ.",
            stacklevel=2,
        )
        return (fields + 1) & ones
    return _unpack(words.view(np.uint32) + np.uint32(0xFFFFFFFF // ones), bits, count)


def _awq(matrix: StoredMatrix, encoding: Encoding, arrays: dict[str, np.ndarray]) -> Decoded:
    def unshuffled(words: np.ndarray) -> np.ndarray:
        nibbles = _unpack(words, 4, 8 * words.shape[1]).reshape(len(words), -1, 8)
        return nibbles[..., _AWQ_NIBBLES].reshape(len(words), -1).T[: matrix.shape[0]]

    codes, zero_points = unshuffled(arrays["codes"]), unshuffled(arrays["zero_points"])
    return Decoded(codes, arrays["scales"].T, zero_points)


def _unpack(words: np.ndarray, bits: int, count: int) -> np.ndarray:
    """The first `count` unsigned codes of each row of words or bytes, the lowest bits first."""
    octets = np.ascontiguousarray(words).view(np.uint8)
    if bits == 4:
        octets = np.stack([octets & 15, octets >> 4], axis=-1).reshape(len(octets), -1)
    return octets[:, :count]
