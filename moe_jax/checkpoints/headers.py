"""A safetensors file on disk. Its library checks it, but cannot hand fp8 to NumPy, or stream."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from moe_jax.checkpoints.limits import MAX_HEADER_BYTES

# Each tensor's "dtype", "shape" and "data_offsets".
Header = dict[str, dict[str, Any]]

_LENGTH_BYTES = 8
_METADATA = "__metadata__"


def read_header(path: Path) -> Header:
    length = _header_length(path)
    if MAX_HEADER_BYTES < length <= path.stat().st_size:
        raise ValueError(f"{path} has a header of {length} bytes; the limit is {MAX_HEADER_BYTES}.")
    try:
        names = safetensors.safe_open(path, framework="numpy").keys()
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"{path} ({path.stat().st_size} bytes) is cut off or is not a safetensors file "
            f"({str(error)[:300]}). Download it again."
        ) from error
    header = _parse(path)
    return {name: header[name] for name in names}


def read_metadata(path: Path) -> dict[str, str] | None:
    """Of a file that has passed `read_header`."""
    return _parse(path).get(_METADATA)


def header_bytes(header: Header, metadata: dict[str, str] | None) -> bytes:
    """All that comes before the data, which then starts on a multiple of 8 bytes."""
    content = header if metadata is None else {_METADATA: metadata, **header}
    text = json.dumps(content, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(_LENGTH_BYTES, "little") + text


def data_start(path: Path) -> int:
    """From where "data_offsets" count."""
    return _LENGTH_BYTES + _header_length(path)


def is_well_formed(header: Header) -> bool:
    """For a header that the safetensors library has not seen."""
    return all(
        isinstance(info["dtype"], str)
        and isinstance(info["shape"], list)
        and all(type(length) is int for length in info["shape"])
        for info in header.values()
    )


def map_data(path: Path) -> np.ndarray:
    """The bytes that "data_offsets" count."""
    octets = np.asarray(np.memmap(path, np.uint8, mode="r"))
    return octets[data_start(path) :]


def _parse(path: Path) -> dict[str, Any]:
    text = np.fromfile(path, np.uint8, _header_length(path), offset=_LENGTH_BYTES)
    return json.loads(text.tobytes())


def _header_length(path: Path) -> int:
    with path.open("rb") as file:
        return int.from_bytes(file.read(_LENGTH_BYTES), "little")
