"""A layer that is to be saved: its state on the devices, and how it differs from a checkpoint's."""

import dataclasses
import functools
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from moe_jax.checkpoints.layer import read_entry
from moe_jax.checkpoints.stored import StoredLayer
from moe_jax.checkpoints.tensors import Tensors
from moe_jax.quant.array import QuantizedArray

_take = jax.jit(functools.partial(jax.lax.dynamic_index_in_dim, keepdims=False))


@dataclasses.dataclass(frozen=True)
class Held:
    """An entry of `MoE`'s state.

    Attributes:
        value: an array or a `QuantizedArray`, on any of this process's devices.
        places: of a routed entry, where each logical expert lies along its first axis.
    """

    value: Any
    places: Sequence[int] | None = None

    @property
    def scheme(self) -> str | None:
        return self.value.scheme if isinstance(self.value, QuantizedArray) else None

    def parts(self) -> Iterator[Any]:
        """In host memory: each expert's part in turn, or the whole of an entry that has none."""
        if self.places is None:
            yield jax.tree.map(np.asarray, self.value)
        for place in self.places or ():
            yield jax.tree.map(functools.partial(_row, place), self.value)


def is_unchanged(
    tensors: Tensors, stored: StoredLayer, name: str, held: Held, *, as_cast: bool = False
) -> bool:
    """Whether the checkpoint holds these values or, with `as_cast`, ones that round to them."""
    encoding = stored.encodings.get(name)
    if held.scheme != (encoding and encoding.scheme):
        return False
    input_scales = []
    for number, new in enumerate(held.parts()):
        experts = None if held.places is None else range(number, number + 1)
        with warnings.catch_warnings(action="ignore"):  # Loading gave them.
            old = read_entry(tensors, stored, name, experts)
        tensors.unmap()
        if held.scheme:  # The layer has only the largest of the experts' input scales.
            input_scales.append([_largest(array.input_scale) for array in (old, new)])
            old, new = (dataclasses.replace(array, input_scale=None) for array in (old, new))
        elif encoding or as_cast:
            old = old.astype(new.dtype)
        (old_leaves, new_leaves), forms = zip(*map(jax.tree.flatten, (old, new)), strict=True)
        if forms[0] != forms[1] or not all(map(_is_equal, old_leaves, new_leaves)):
            return False
    return len({max(scales) for scales in zip(*input_scales, strict=True)}) <= 1


def _largest(scales: Any) -> float:
    return 0.0 if scales is None else float(np.max(scales))


def _is_equal(old: np.ndarray, new: np.ndarray) -> bool:
    """By their bits, in float32 if their types differ."""
    dtype = old.dtype if old.dtype == new.dtype else np.float32
    return old.astype(dtype, copy=False).tobytes() == new.astype(dtype, copy=False).tobytes()


def _row(place: int, array: Any) -> np.ndarray:
    """array[place], cut out on each device. JAX keeps any host copy for as long as its array."""
    if not isinstance(array, jax.Array):
        return np.asarray(array[place])
    row = np.empty(array.shape[1:], array.dtype)
    for shard in {str(shard.index): shard for shard in array.addressable_shards}.values():
        rows, *within = shard.index
        if place in (own := range(len(array))[rows]):
            with jax.set_mesh(None):
                row[*within, ...] = _take(shard.data, np.int32(own.index(place)))
    return row
