"""One expert's part of an entry, as the tensors of its matrices. `decoders.py` reads them."""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import numpy as np

from moe_jax.checkpoints.floats import Entry
from moe_jax.checkpoints.matrix import Layout
from moe_jax.quant.array import QuantizedArray, codes_of
from moe_jax.quant.schemes import is_per_tensor

# The schemes that can be written, and how their codes then lie.
LAYOUTS: Mapping[str, Layout] = {
    **dict.fromkeys(("fp8_tensor", "fp8_channel", "fp8_block"), "bytes"),
    **dict.fromkeys(("mxfp4", "mxfp4_w4a8"), "fp4"),
    **dict.fromkeys(("int4_w4a16", "int4_w4a8"), "packed"),
}

_codes_of = jax.jit(codes_of)


class Target(NamedTuple):
    """How an entry is to lie in the checkpoint.

    Attributes:
        names: for each of the entry's patterns, those of its tensors, by the roles of `fields_of`.
            Floats count as "codes".
    """

    entry: Entry
    names: list[dict[str, str]]


def encode(part: np.ndarray | QuantizedArray, target: Target) -> dict[str, np.ndarray]:
    """The tensors, by the patterns of their names."""
    entry = target.entry
    tensors: dict[str, np.ndarray] = {}
    roles = {role: _by_pattern(array, entry) for role, array in _plain(part).items()}
    for number, (pattern, names) in enumerate(zip(entry.patterns, target.names, strict=True)):
        arrays = {role: matrices[number] for role, matrices in roles.items()}
        if isinstance(part, QuantizedArray):
            arrays = _packed(arrays, part.scheme, in_blocks=names["codes"].endswith("_blocks"))
        is_transposed = entry.transposed and names["codes"] == pattern
        tensors |= {name: arrays[r].T if is_transposed else arrays[r] for r, name in names.items()}
    return tensors


def can_join(entry: Entry, array: QuantizedArray) -> bool:
    """Whether gate and up, as one matrix, would keep their own scales."""
    return not is_per_tensor(array.scheme) and entry.keeps_halves_apart(array.block[0])


def _plain(part: np.ndarray | QuantizedArray) -> dict[str, np.ndarray]:
    """Codes [*parts, N, K], one to an element, and their scales [*parts, down, across]."""
    if not isinstance(part, QuantizedArray):
        return {"codes": part}
    with jax.set_mesh(None):
        arrays = {"codes": np.asarray(_codes_of(part)), "scales": np.asarray(part.scales).mT}
    if part.zero_points is not None:
        arrays["zero_points"] = np.asarray(part.zero_points).mT
    if part.input_scale is not None:
        arrays["input_scale"] = np.asarray(part.input_scale)[..., None]
    return arrays


def _by_pattern(array: np.ndarray, entry: Entry) -> list[np.ndarray]:
    if not entry.is_joined:
        return list(array) if entry.halved else [array]
    rows = array.swapaxes(0, 1) if entry.interleaved else array
    return [rows.reshape(-1, *array.shape[2:])]


def _packed(arrays: dict[str, np.ndarray], scheme: str, in_blocks: bool) -> dict[str, np.ndarray]:
    codes = arrays["codes"]
    if is_per_tensor(scheme):
        return arrays | {"scales": arrays["scales"].reshape(1)}
    if LAYOUTS[scheme] == "bytes":
        return arrays
    if LAYOUTS[scheme] == "fp4":
        pairs = _pairs(codes, 32).reshape(len(codes), -1, 16) if in_blocks else _pairs(codes, 2)
        return arrays | {"codes": pairs}
    packed = {"codes": _pairs(codes, 8).view("<i4"), "shape": np.array(codes.shape, "<i8")}
    if "zero_points" in arrays:
        packed["zero_points"] = _pairs(arrays["zero_points"].T, 8).view("<i4").T
    return arrays | packed


def _pairs(codes: np.ndarray, multiple: int) -> np.ndarray:
    """Rows of 4-bit codes, filled up to a multiple and two to a byte, the lowest bits first."""
    filled = np.pad(codes, ((0, 0), (0, -codes.shape[1] % multiple)))
    return np.ascontiguousarray(filled[:, 0::2] | filled[:, 1::2] << 4)
