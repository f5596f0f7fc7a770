"""Tensors by name, from one safetensors file or from shards that are opened only when needed."""

import contextlib
import posixpath
import reprlib
from collections.abc import Collection, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import ml_dtypes
import numpy as np

from moe_jax.checkpoints.files import Files, stays_inside
from moe_jax.checkpoints.headers import Header, map_data, read_header
from moe_jax.checkpoints.limits import MAX_INDEX_BYTES, MAX_SHARDS
from moe_jax.files import read_json_object

_SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
_REQUESTS_AT_ONCE = 8
FLOATS = ("BF16", "F16", "F32", "F64")
INTEGERS = ("I8", "I16", "I32", "I64", "U8", "U16", "U32", "U64")
_NUMPY_DTYPES: dict[str, Any] = {
    **{name: f"<{name[0].lower()}{int(name[1:]) // 8}" for name in (*FLOATS[1:], *INTEGERS)},
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E8M0": np.uint8,
}


def dtype_name(dtype: np.dtype) -> str:
    """As safetensors spells it."""
    return next(name for name, known in _NUMPY_DTYPES.items() if dtype == known)


class Tensors:
    """The tensors of a checkpoint, and a record of which have been checked or read.

    With `headers_only`, no shard is fetched from the Hub for the sake of its header. With
    `only_file`, they are that file's, and not a model's.
    """

    def __init__(
        self, files: Files, *, headers_only: bool = False, only_file: str | None = None
    ) -> None:
        self._files, self._headers_only = files, headers_only
        self._headers: dict[str, Header] = {}
        self._data: dict[str, np.ndarray] = {}
        self._seen: set[str] = set()
        single, self.has_index = only_file or _SINGLE, False
        try:
            self._shard_of = dict.fromkeys(self.header_of(single), single)
        except (FileNotFoundError, ConnectionError) as no_single:
            if only_file:
                raise
            # Out of the Hub's reach, the cache may still hold the index and its shards.
            try:
                self._shard_of, self.has_index = _read_index(files), True
            except FileNotFoundError as error:
                if isinstance(no_single, ConnectionError):
                    raise no_single from no_single.__cause__
                raise FileNotFoundError(
                    f"The checkpoint needs {_SINGLE} or {INDEX}; no other format is read. {error}"
                ) from error

    @property
    def names(self) -> Collection[str]:
        return self._shard_of.keys()

    @property
    def shard_of(self) -> Mapping[str, str]:
        return self._shard_of

    def unmap(self) -> None:
        """Let go of the pages that have been read, which count as this process's memory."""
        self._data.clear()

    def fetch_headers(self) -> None:
        """Of all shards, several at a time. A bad or missing one raises when it is needed."""

        def fetch(shard: str) -> None:
            with contextlib.suppress(ValueError, FileNotFoundError):
                self.header_of(shard)

        with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
            list(pool.map(fetch, set(self._shard_of.values())))

    def unread(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if name not in self._seen]

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self.info(name)["shape"])

    def dtype(self, name: str) -> str:
        """As safetensors spells it."""
        return self.info(name)["dtype"]

    def numpy_dtype(self, name: str) -> np.dtype:
        """Of a tensor that has passed `check`."""
        return np.dtype(_NUMPY_DTYPES[self.dtype(name)])

    def fits(self, name: str, shape: tuple[int, ...]) -> bool:
        """Whether it has this shape, but for axes of 1, on which writers differ."""
        return [n for n in self.shape(name) if n != 1] == [n for n in shape if n != 1]

    def check(self, name: str, shape: tuple[int, ...], dtypes: tuple[str, ...]) -> None:
        """Raise unless it fits this shape and has one of these dtypes."""
        if self.dtype(name) not in dtypes:
            raise ValueError(
                f"{name} is stored as {self.dtype(name)}, but config.json needs "
                f"{' or '.join(dtypes)}."
            )
        if not self.fits(name, shape):
            stored = reprlib.repr(self.shape(name))
            raise ValueError(f"{name} has shape {stored}, but config.json needs {shape}.")
        self._seen.add(name)

    def read(
        self, name: str, shape: tuple[int, ...], dtypes: tuple[str, ...] = FLOATS
    ) -> np.ndarray:
        """A copy of the tensor, once it has passed `check`."""
        return self.view(name, shape, dtypes).copy()

    def view(self, name: str, shape: tuple[int, ...], dtypes: tuple[str, ...]) -> np.ndarray:
        """As `read`, but mapped from the file."""
        self.check(name, shape, dtypes)
        shard, (start, end) = self._shard_of[name], self.info(name)["data_offsets"]
        if shard not in self._data:
            self._data[shard] = map_data(self._files.path(shard))
        return self._data[shard][start:end].view(self.numpy_dtype(name)).reshape(shape)

    def info(self, name: str) -> dict[str, Any]:
        header = self.header_of(self._shard_of[name])
        if name not in header:
            raise ValueError(
                f"{INDEX} places {name} in {self._shard_of[name]}, which does not hold it."
            )
        return header[name]

    def header_of(self, shard: str) -> Header:
        if shard not in self._headers:
            files = self._files
            header = files.header(shard) if self._headers_only else read_header(files.path(shard))
            self._headers[shard] = header
        return self._headers[shard]


def _read_index(files: Files) -> dict[str, str]:
    path = files.path(INDEX)
    shard_of = read_json_object(path, MAX_INDEX_BYTES).get("weight_map")
    if not isinstance(shard_of, dict) or not all(isinstance(v, str) for v in shard_of.values()):
        raise ValueError(f"{path} needs a 'weight_map' from tensor names to file names.")
    shards = set(shard_of.values())
    if len(shards) > MAX_SHARDS:
        raise ValueError(f"{path} names {len(shards)} shards; the limit is {MAX_SHARDS}.")
    for shard in shards:
        if not stays_inside(shard):
            raise ValueError(f"{path} names {shard[:200]!r}; a shard must lie in the same folder.")
    plain = {shard: posixpath.normpath(shard) for shard in shards}  # One name for each file.
    return {name: plain[shard] for name, shard in shard_of.items()}
