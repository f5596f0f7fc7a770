"""A safetensors file on disk. Its library checks it, but cannot hand fp8 to NumPy."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from moe_jax.checkpoints.limits import MAX_HEADER_BYTES

# Each tensor's "dtype", "shape" and "data_offsets".
Header = dict[str, dict[str, Any]]

_LENGTH_BYTES = 8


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
    header = json.loads(np.fromfile(path, np.uint8, length, offset=_LENGTH_BYTES).tobytes())
    return {name: header[name] for name in names}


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
    return octets[_LENGTH_BYTES + _header_length(path) :]


def _header_length(path: Path) -> int:
    with path.open("rb") as file:
        return int.from_bytes(file.read(_LENGTH_BYTES), "little")
