"""Tensors by name, from one safetensors file or from shards that are opened only when needed."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  Teaches NumPy, and so safetensors, the name "bfloat16".
import numpy as np
import safetensors

from moe_jax.checkpoints.files import Files, read_json_object, stays_inside

_SINGLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_FLOATS = ("BF16", "F16", "F32", "F64")
_INTEGERS = ("I8", "I16", "I32", "I64", "U8", "U16", "U32", "U64")


class Tensors:
    """The tensors of a checkpoint."""

    def __init__(self, files: Files) -> None:
        self._files = files
        self._open: dict[str, Any] = {}
        try:
            self._shard_of = dict.fromkeys(self._shard(_SINGLE).keys(), _SINGLE)
        except FileNotFoundError:
            self._shard_of = _read_index(files)

    @property
    def names(self) -> Collection[str]:
        return self._shard_of.keys()

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._header(name).get_shape())

    def read(self, name: str, shape: tuple[int, ...], *, integer: bool = False) -> np.ndarray:
        """The tensor, which must have this shape and hold plain floats (or integers)."""
        stored, allowed = self._header(name).get_dtype(), _INTEGERS if integer else _FLOATS
        if stored not in allowed:
            raise ValueError(
                f"{name} is stored as {stored}; it must be one of {', '.join(allowed)}. "
                "Quantised checkpoints are not supported."
            )
        if self.shape(name) != shape:
            raise ValueError(f"{name} has shape {self.shape(name)}, but config.json needs {shape}.")
        return self._shard(self._shard_of[name]).get_tensor(name)

    def _header(self, name: str) -> Any:
        shard = self._shard(self._shard_of[name])
        try:
            return shard.get_slice(name)
        except safetensors.SafetensorError as error:
            raise ValueError(
                f"{_INDEX} places {name} in {self._shard_of[name]}, which does not hold it."
            ) from error

    def _shard(self, file_name: str) -> Any:
        if file_name not in self._open:
            self._open[file_name] = _open_shard(self._files.path(file_name))
        return self._open[file_name]


def _open_shard(path: Path) -> Any:
    try:
        return safetensors.safe_open(path, framework="numpy")
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"{path} ({path.stat().st_size} bytes) is cut off or is not a safetensors file "
            f"({error}). Download it again."
        ) from error


def _read_index(files: Files) -> dict[str, str]:
    try:
        path = files.path(_INDEX)
    except FileNotFoundError as error:
        raise FileNotFoundError(
            f"The checkpoint needs {_SINGLE} or {_INDEX}; no other format is read. {error}"
        ) from error
    shard_of = read_json_object(path).get("weight_map")
    if not isinstance(shard_of, dict) or not all(isinstance(v, str) for v in shard_of.values()):
        raise ValueError(f"{path} needs a 'weight_map' from tensor names to file names.")
    for shard in set(shard_of.values()):
        if not stays_inside(shard):
            raise ValueError(f"{path} names {shard!r}; a shard must lie in the same folder.")
    return shard_of
