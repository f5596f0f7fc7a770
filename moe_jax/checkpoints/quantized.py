"""One entry of `MoE`'s state, from a checkpoint's quantised tensors.

An entry is one array, so its matrices (all experts', gate and up) must share a format. Where the
checkpoint's differ, they take one that holds them all exactly: wider integers, or else floats.
"""

import dataclasses
import math
import warnings
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from moe_jax.checkpoints.decoders import Decoded, Field, decode, fields_of, read_group_ids
from moe_jax.checkpoints.encodings import Quantization
from moe_jax.checkpoints.floats import Entry
from moe_jax.checkpoints.matrix import SCALE_FIELDS, Encoding, StoredMatrix
from moe_jax.checkpoints.names import CODE_FIELDS
from moe_jax.checkpoints.tensors import FLOATS, Tensors
from moe_jax.quant.array import QuantizedArray, from_codes, with_input_scale
from moe_jax.quant.blocks import grid_shape
from moe_jax.quant.schemes import SCHEMES, is_per_tensor

# These are small, and the layer holds them in floats. The first two are gates.
PROJECTIONS = ("router", "shared_gate", "latent_in", "latent_out")

Held = TypeVar("Held", QuantizedArray, np.ndarray)

_from_codes = jax.jit(from_codes, static_argnames=("scheme", "block"))


class _Source(NamedTuple):
    matrix: StoredMatrix
    encoding: Encoding | None  # None for floats.
    fields: dict[str, Field]


@dataclasses.dataclass(frozen=True)
class EntryEncoding:
    """How an entry's matrices are stored, by their names, and how the layer will hold them.

    Attributes:
        held: None if in floats.
        scale_dtype: of the scales as they are held.
    """

    shape: tuple[int, ...]
    sources: dict[str, _Source]
    held: Encoding | None
    scale_dtype: np.dtype

    @property
    def scheme(self) -> str | None:
        return None if self.held is None else self.held.scheme

    @property
    def description(self) -> str:
        if (held := self.held) is None:
            return "dequantised"
        has_groups = len(SCHEMES[held.scheme].group_sizes) > 1 and held.block[1] != self.shape[-1]
        notes = {
            f"groups of {held.block[1]}": has_groups,
            "zero points": held.zero_points != "no",
            "static": held.static_input,
        }
        return ", ".join([held.scheme, *filter(notes.get, notes)])

    @property
    def nbytes(self) -> int:
        """As the layer holds it, but for padding and what a matrix or a column has one of."""
        if (held := self.held) is None:
            return 4 * math.prod(self.shape)
        blocks = math.prod((*self.shape[:-2], *grid_shape(self.shape[-2:], held.block)))
        per_block = self.scale_dtype.itemsize + (held.zero_points != "no")
        return math.prod(self.shape) * held.bits // 8 + blocks * per_block


def find_encoding(
    tensors: Tensors, entry: Entry, quantization: Quantization, taken: Collection[str]
) -> EntryEncoding | None:
    """From the headers, which it checks. None if all of the entry's matrices are floats.

    `taken` are the tensors that have another place in the layer, such as its biases.
    """
    *_, rows, columns = entry.pattern_shape
    count = entry.shape[0] if entry.is_stacked else None
    matrices = [
        StoredMatrix(tensors, name, (rows, columns), count, entry.transposed)
        for name in entry.names
    ]
    has_scales = any(matrix.find(*CODE_FIELDS, *SCALE_FIELDS) for matrix in matrices)
    if not (has_scales or quantization.is_in_config):
        return None  # By their names, so that no process opens the shards of another's floats.
    if not (quantized := [matrix for matrix in matrices if not matrix.is_float]):
        return None
    sources = {matrix.name: _Source(matrix, None, {}) for matrix in matrices}
    for matrix, encoding in zip(quantized, quantization.encodings(quantized), strict=True):
        sources[matrix.name] = _Source(matrix, encoding, fields_of(matrix, encoding, taken))
    for matrix in matrices:
        if matrix.is_float:
            matrix.check(matrix.name, matrix.shape, FLOATS)

    held = _common({source.encoding for source in sources.values()})
    if held and entry.name in PROJECTIONS[:2] and SCHEMES[held.scheme].operand is not None:
        raise ValueError(
            f"{entry.patterns[0]} is {held.scheme}. A router or gate that rounds its input is not "
            "supported."
        )
    if entry.name in PROJECTIONS or (held and entry.is_joined and not _can_halve(held, entry)):
        held = None
    dtypes = {tensors.dtype(sources[matrix.name].fields["scales"].name) for matrix in quantized}
    return EntryEncoding(entry.shape, sources, held, _scale_dtype(held, dtypes))


def read_quantized(entry: Entry, stored: EntryEncoding, experts: range | None) -> QuantizedArray:
    """An entry that has a scheme, in host memory; of a routed one, only the part for `experts`."""
    held, is_ordered = stored.held, _is_activation_ordered(stored.sources.values())

    def read(source: _Source, expert: int) -> list[QuantizedArray]:
        matrix, encoding, fields = source
        assert encoding is not None and held is not None
        decoded = decode(matrix, encoding, fields, expert)
        if SCHEMES[held.scheme].codes == "integer":
            decoded = _widened(decoded, encoding, held, is_ordered)
            decoded = decoded._replace(scales=decoded.scales.astype(stored.scale_dtype))
        return [jax.device_get(_lay_out(part, held)) for part in _decoded_halves(decoded, entry)]

    array = _read_each(read, entry, stored, experts)
    return array if array.input_scale is None else with_input_scale(array, array.input_scale)


def read_dequantized(entry: Entry, stored: EntryEncoding, experts: range | None) -> np.ndarray:
    """As `read_quantized`, for an entry that has no scheme. It is float32."""
    if entry.is_routed:
        warnings.warn(
            f"No one scheme holds the matrices of {' and '.join(entry.patterns)} exactly, so they "
            "are dequantised: to float32, unless a dtype is given.",
            stacklevel=2,
        )
    return _read_each(lambda *at: _halves(_dense(*at), entry), entry, stored, experts)


def _read_each(
    read: Callable[[_Source, int], list[Held]],
    entry: Entry,
    stored: EntryEncoding,
    experts: range | None,
) -> Held:
    """Stack what `read` makes of each stored matrix: itself, or its gate and its up half."""

    def stack(arrays: list[Held]) -> Held:
        return jax.tree.map(lambda *leaves: np.stack(leaves), *arrays)

    def read_expert(e: int) -> Held:
        sources = [stored.sources[pattern.format(e=e)] for pattern in entry.patterns]
        parts = [part for source in sources for part in read(source, e)]
        return stack(parts) if entry.halved else parts[0]

    return read_expert(0) if experts is None else stack(list(map(read_expert, experts)))


def _scale_dtype(held: Encoding | None, stored: set[str]) -> np.dtype:
    codes = None if held is None else SCHEMES[held.scheme].codes
    if codes in ("mxfp4", "nvfp4"):
        return np.dtype(np.uint8 if codes == "mxfp4" else jnp.float8_e4m3fn)
    if codes == "integer" and stored in ({"F16"}, {"BF16"}):
        return np.dtype(np.float16 if "F16" in stored else jnp.bfloat16)
    return np.dtype(np.float32)


def _common(encodings: Collection[Encoding | None]) -> Encoding | None:
    """One in which all of these matrices can be held exactly, if there is one."""
    kept = [encoding for encoding in encodings if encoding and not encoding.dequantized]
    if len(kept) < len(encodings):
        return None
    schemes = {encoding.scheme for encoding in kept}
    if schemes == {"int4_w4a16", "int8_w8a16"}:
        schemes = {"int8_w8a16"}
    if len(schemes) > 1 or len({encoding.static_input for encoding in kept}) > 1:
        return None
    return dataclasses.replace(
        kept[0],
        scheme=schemes.pop(),
        block=min(encoding.block for encoding in kept),
        zero_points="no" if all(encoding.zero_points == "no" for encoding in kept) else "yes",
    )


def _is_activation_ordered(sources: Iterable[_Source]) -> bool:
    """All experts are asked, so that processes that read different ones agree."""
    return any(
        read_group_ids(matrix, encoding, fields, expert) is not None
        for matrix, encoding, fields in sources
        if encoding is not None
        for expert in range(matrix.count or 1)
    )


def _widened(decoded: Decoded, own: Encoding, held: Encoding, is_ordered: bool) -> Decoded:
    """The same integers with `held`'s bits, groups and zero points."""
    columns, (own_width, width) = decoded.codes.shape[1], (own.block[1], held.block[1])
    middle = np.uint8(2 ** (held.bits - 1))
    shift = middle - np.uint8(2 ** (own.bits - 1))
    groups = np.arange(0, columns, width) // own_width  # Of which each new one is a part.
    scales, zero_points, group_ids = decoded.scales[:, groups], None, None
    if decoded.zero_points is not None:
        zero_points = decoded.zero_points[:, groups] + shift
    elif held.zero_points != "no":
        zero_points = np.full(scales.shape, middle)
    if decoded.group_ids is not None:
        group_ids = decoded.group_ids * own_width // width
    elif is_ordered:
        group_ids = np.arange(columns, dtype=np.int32) // width
    return Decoded(decoded.codes + shift, scales, zero_points, group_ids=group_ids)


def _dense(source: _Source, expert: int) -> np.ndarray:
    matrix, encoding, fields = source
    if encoding is None:
        return matrix.view(matrix.name, matrix.shape, expert).astype(np.float32)
    return np.asarray(_lay_out(decode(matrix, encoding, fields, expert), encoding).to_dense())


def _lay_out(decoded: Decoded, encoding: Encoding) -> QuantizedArray:
    arrays = decoded._asdict()
    input_scale = arrays.pop("input_scale")
    block = decoded.codes.shape if is_per_tensor(encoding.scheme) else encoding.block
    array = _from_codes(**arrays, scheme=encoding.scheme, block=block)
    return dataclasses.replace(array, input_scale=input_scale)


def _can_halve(encoding: Encoding, entry: Entry) -> bool:
    """Whether no block holds rows of both gate and up, unless it holds them all."""
    return is_per_tensor(encoding.scheme) or entry.keeps_halves_apart(encoding.block[0])


def _halves(rows: np.ndarray, entry: Entry) -> list[np.ndarray]:
    if not entry.is_joined:
        return [rows]
    if len(rows) == 1:  # One scale for both.
        return [rows, rows]
    return [rows[0::2], rows[1::2]] if entry.interleaved else np.split(rows, 2)


def _decoded_halves(decoded: Decoded, entry: Entry) -> list[Decoded]:
    by_row = {
        name: _halves(rows, entry)
        for name in ("codes", "scales", "zero_points")
        if (rows := getattr(decoded, name)) is not None
    }
    parts = range(len(by_row["codes"]))
    return [decoded._replace(**{name: by_row[name][part] for name in by_row}) for part in parts]
