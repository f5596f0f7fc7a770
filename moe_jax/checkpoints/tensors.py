"""Tensors by name, from one safetensors file or from shards that are opened only when needed."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import safetensors

from moe_jax.checkpoints.files import Files, read_json_object, stays_inside

_SINGLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
FLOATS = ("BF16", "F16", "F32", "F64")
INTEGERS = ("I8", "I16", "I32", "I64", "U8", "U16", "U32", "U64")
_NUMPY_DTYPES: dict[str, Any] = {
    **{name: f"<{name[0].lower()}{int(name[1:]) // 8}" for name in (*FLOATS[1:], *INTEGERS)},
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E8M0": np.uint8,
}


class _Shard(NamedTuple):
    headers: dict[str, dict[str, Any]]
    data: np.ndarray


class Tensors:
    """The tensors of a checkpoint, and a record of which have been read."""

    def __init__(self, files: Files) -> None:
        self._files = files
        self._open: dict[str, _Shard] = {}
        self._seen: set[str] = set()
        try:
            self._shard_of = dict.fromkeys(self._shard(_SINGLE).headers, _SINGLE)
        except FileNotFoundError:
            self._shard_of = _read_index(files)

    @property
    def names(self) -> Collection[str]:
        return self._shard_of.keys()

    def unread(self, prefix: str) -> list[str]:
        return [name for name in self.names if name.startswith(prefix) and name not in self._seen]

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._header(name)["shape"])

    def dtype(self, name: str) -> str:
        """As safetensors spells it."""
        return self._header(name)["dtype"]

    def read(
        self, name: str, shape: tuple[int, ...], dtypes: tuple[str, ...] = FLOATS
    ) -> np.ndarray:
        """A copy of the tensor, which must have this shape and one of these dtypes."""
        return self.view(name, shape, dtypes).copy()

    def view(self, name: str, shape: tuple[int, ...], dtypes: tuple[str, ...]) -> np.ndarray:
        """As `read`, but mapped from the file. Writers differ on axes of length one."""
        if self.dtype(name) not in dtypes:
            raise ValueError(
                f"{name} is stored as {self.dtype(name)}, but config.json needs "
                f"{' or '.join(dtypes)}."
            )
        if [n for n in self.shape(name) if n != 1] != [n for n in shape if n != 1]:
            raise ValueError(f"{name} has shape {self.shape(name)}, but config.json needs {shape}.")
        self._seen.add(name)
        start, end = self._header(name)["data_offsets"]
        octets = self._shard(self._shard_of[name]).data[start:end]
        return octets.view(_NUMPY_DTYPES[self.dtype(name)]).reshape(shape)

    def _header(self, name: str) -> dict[str, Any]:
        headers = self._shard(self._shard_of[name]).headers
        if name not in headers:
            raise ValueError(
                f"{_INDEX} places {name} in {self._shard_of[name]}, which does not hold it."
            )
        return headers[name]

    def _shard(self, file_name: str) -> _Shard:
        if file_name not in self._open:
            self._open[file_name] = _open_shard(self._files.path(file_name))
        return self._open[file_name]


def _open_shard(path: Path) -> _Shard:
    """Safetensors checks the file, but cannot hand fp8 to NumPy, so the bytes are mapped here."""
    try:
        names = safetensors.safe_open(path, framework="numpy").keys()
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"{path} ({path.stat().st_size} bytes) is cut off or is not a safetensors file "
            f"({error}). Download it again."
        ) from error
    octets = np.asarray(np.memmap(path, np.uint8, mode="r"))
    header_end = 8 + int.from_bytes(octets[:8].tobytes(), "little")
    headers = json.loads(octets[8:header_end].tobytes())
    return _Shard({name: headers[name] for name in names}, octets[header_end:])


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
