"""One layer's tensors, checked and rearranged into the layout of `MoE`'s state."""

import functools
import os
from collections.abc import Callable
from typing import Any

import numpy as np
from jax.typing import DTypeLike

from moe_jax.checkpoints.files import open_files
from moe_jax.checkpoints.floats import ROUTED, Entry, held_dtype, read_floats
from moe_jax.checkpoints.quantized import read_dequantized, read_quantized
from moe_jax.checkpoints.spec import LayerSpec
from moe_jax.checkpoints.stored import Checkpoint, StoredLayer
from moe_jax.checkpoints.tensors import INTEGERS, Tensors
from moe_jax.experts import Experts
from moe_jax.quant.array import QuantizedArray

# Makes all E routed experts, given E and a way to read any range of them into host memory.
Assemble = Callable[[int, Callable[[range], Experts]], Experts]


def read_layer(
    folder_or_hub_id: str | os.PathLike[str],
    layer: int,
    dtype: DTypeLike | None,
    assemble: Assemble | None = None,
    revision: str | None = None,
) -> tuple[LayerSpec, dict[str, np.ndarray | QuantizedArray]]:
    """A layer's settings, and its state by `MoE`'s names, in the dtypes of `held_dtype`."""
    checkpoint = Checkpoint(open_files(folder_or_hub_id, revision))
    stored = checkpoint.layer(layer)
    entries, count = stored.entries, stored.spec.num_experts
    read = functools.partial(read_entry, checkpoint.tensors, stored, dtype=dtype)
    elsewhere = set(range(count))

    def read_routed(experts: range) -> Experts:
        elsewhere.difference_update(experts)
        return Experts(*(read(name, experts) for name in ROUTED if name in entries))

    routed = assemble(count, read_routed) if assemble else read_routed(range(count))
    arrays = {name: getattr(routed, name) if name in ROUTED else read(name) for name in entries}
    checkpoint.check_nothing_is_left(stored, elsewhere)
    return stored.spec, arrays


def read_entry(
    tensors: Tensors,
    stored: StoredLayer,
    name: str,
    experts: range | None = None,
    dtype: DTypeLike | None = None,
) -> Any:
    """An entry of the state in host memory; of a routed one, only the part for `experts`."""
    entry, encoding = stored.entries[name], stored.encodings.get(name)
    if name == "hash_table":
        return _read_hash_table(tensors, entry, stored.spec.num_experts)
    if encoding is None:
        array = read_floats(tensors, entry, experts)
    elif encoding.scheme is None:
        array = read_dequantized(entry, encoding, experts)
    else:
        return read_quantized(entry, encoding, experts)
    return cast(array, held_dtype(name, array.dtype, dtype), entry.patterns[0])


def _read_hash_table(tensors: Tensors, entry: Entry, num_experts: int) -> np.ndarray:
    (name,) = entry.patterns
    table = tensors.read(name, entry.shape, INTEGERS)
    if table.min() < 0 or table.max() >= num_experts:
        raise ValueError(
            f"{name} holds ids from {table.min()} to {table.max()}; "
            f"the experts are 0 to {num_experts - 1}."
        )
    return table.astype(np.int32)


def cast(array: np.ndarray, dtype: DTypeLike, name: str) -> np.ndarray:
    with np.errstate(over="ignore"):
        result = array.astype(dtype, copy=False)
    if result.dtype == np.float16 and np.isinf(result).any():
        raise ValueError(f"{name} has values too large for float16; use bfloat16 or float32.")
    return result
