"""One entry of `MoE`'s state, from a checkpoint's quantised tensors."""

from collections.abc import Iterable, Sequence

import jax
import numpy as np

from moe_jax.checkpoints.config import Config
from moe_jax.checkpoints.decoders import StoredMatrix, decode
from moe_jax.checkpoints.encodings import Codes, Encoding, encoding_of
from moe_jax.checkpoints.floats import Entry
from moe_jax.checkpoints.names import CODE_FIELDS, is_per_expert, sibling
from moe_jax.checkpoints.tensors import FLOATS, Tensors
from moe_jax.quant.array import QuantizedArray, from_codes, with_input_scale, with_parts

_from_codes = jax.jit(from_codes, static_argnames=("scheme", "block"))


def find_encoding(tensors: Tensors, names: Sequence[str], settings: Config) -> Encoding | None:
    """How the named matrices are quantised, which must be all alike. None if they are not."""
    kinds = {_codes_of(tensors, name): name for name in names}
    if len(kinds) > 1:
        first, second, *_ = kinds.values()
        raise ValueError(f"{first} and {second} are not quantised alike, which is not supported.")
    (codes,) = kinds
    return None if codes is None else encoding_of(settings, codes)


def read_quantized(
    tensors: Tensors,
    patterns: Sequence[str],
    shape: tuple[int, ...],
    encoding: Encoding,
    form: Entry,
    experts: range | None,
) -> QuantizedArray:
    """Matrices of `shape`, [E, 2, N, K] with or without either leading axis, in host memory.

    Of routed matrices only those of `experts` are read; for others it is None.
    They are repacked one at a time. Two patterns are gate and up; one may hold the two joined.
    """
    *leading, rows, columns = shape
    is_routed = experts is not None
    count = leading[0] if is_routed else 1
    if experts is not None:
        leading[0] = len(experts)
    is_joined = len(leading) > is_routed and len(patterns) == 1
    is_stacked = is_routed and not is_per_expert(patterns[0])
    if is_stacked and form.transposed and sibling(patterns[0], "blocks") not in tensors.names:
        raise ValueError(f"{patterns[0]} is both transposed and quantised, which is not supported.")

    def read(pattern: str, expert: int) -> QuantizedArray:
        stored_shape = (2 * rows if is_joined else rows, columns)
        place = (expert, count) if is_stacked else None
        matrix = StoredMatrix(tensors, pattern.format(e=expert), stored_shape, encoding, place)
        return _repack(matrix, is_joined, form.interleaved)

    stack = _stack(_stack(read(pattern, e) for pattern in patterns) for e in experts or [0])
    array = jax.tree.map(lambda leaf: leaf.reshape((*leading, *leaf.shape[2 + is_joined :])), stack)
    return array if array.input_scale is None else with_input_scale(array, array.input_scale)


def _codes_of(tensors: Tensors, name: str) -> Codes | None:
    for field in CODE_FIELDS:
        if sibling(name, field) in tensors.names:
            return Codes(field, tensors.dtype(sibling(name, field)))
    return None if tensors.dtype(name) in FLOATS else Codes("weight", tensors.dtype(name))


def _repack(matrix: StoredMatrix, is_joined: bool, interleaved: bool) -> QuantizedArray:
    """[N, K], or [2, N/2, K] if it is gate and up joined."""
    *arrays, input_scale = decode(matrix)
    if is_joined and interleaved:
        if matrix.block[0] != 1:
            raise ValueError(f"{matrix.name} has scales that span its interleaved gate and up.")
        arrays = jax.tree.map(lambda rows: np.stack([rows[0::2], rows[1::2]]), arrays)
    array = _from_codes(*arrays, scheme=matrix.encoding.scheme, block=matrix.block)
    if input_scale is not None:
        array = with_input_scale(array, input_scale)
    if is_joined and not interleaved:
        array = jax.tree.map(lambda leaf: leaf[0], _split(_stack([array])))
    return jax.device_get(array)


@jax.jit
def _split(joined: QuantizedArray) -> QuantizedArray:
    return with_parts(joined, 2)


def _stack(arrays: Iterable[QuantizedArray]) -> QuantizedArray:
    return jax.tree.map(lambda *leaves: np.stack(leaves), *arrays)
