"""A checkpoint's safetensors files, written anew with some tensors replaced, piece by piece."""

import collections
import dataclasses
import json
import math
import shutil
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from moe_jax.checkpoints.files import Files
from moe_jax.checkpoints.headers import Header, data_start, header_bytes, read_metadata
from moe_jax.checkpoints.limits import MAX_INDEX_BYTES
from moe_jax.checkpoints.tensors import INDEX, Tensors
from moe_jax.files import read_json_object

_CHUNK = 2**24  # Bytes that are copied at a time.


class Slot(NamedTuple):
    """The room for one tensor. `dtype` is as safetensors spells it."""

    shard: str
    dtype: str
    shape: tuple[int, ...]
    nbytes: int


@dataclasses.dataclass(frozen=True)
class Replacement:
    """Tensors that take the place of others.

    Attributes:
        pieces: makes the new tensors' values. A stack comes one expert after another.
    """

    removed: Collection[str]
    added: Mapping[str, Slot]
    pieces: Callable[[], Iterator[tuple[str, np.ndarray]]]


def kept_slots(tensors: Tensors, removed: Collection[str]) -> dict[str, Slot]:
    """Of the checkpoint's other tensors. Every shard is fetched and checked."""
    return {
        name: _slot(shard, tensors.info(name))
        for name, shard in tensors.shard_of.items()
        if name not in removed
    }


def write_shards(
    folder: Path, files: Files, tensors: Tensors, replacements: Sequence[Replacement]
) -> None:
    """Each new tensor's room is left open at first, so that an entry may span several shards."""
    removed = {name for replacement in replacements for name in replacement.removed}
    added = {name: slot for it in replacements for name, slot in it.added.items()}
    by_shard: dict[str, dict[str, Slot]] = collections.defaultdict(dict)
    for name, slot in added.items():
        by_shard[slot.shard][name] = slot

    positions: dict[str, int] = {}
    for shard in sorted(set(tensors.shard_of.values())):
        (folder / shard).parent.mkdir(parents=True, exist_ok=True)
        old = tensors.header_of(shard)
        if removed.isdisjoint(old) and shard not in by_shard:
            shutil.copyfile(files.path(shard), folder / shard)
            continue
        in_order = sorted(old, key=lambda name: old[name]["data_offsets"])
        new = by_shard[shard]
        slots = {n: _slot(shard, old[n]) for n in in_order if n not in removed or n in new} | new
        if slots:
            kept = {name: old[name] for name in slots if name not in new}
            positions |= _write_shard(folder / shard, files.path(shard), slots, kept)

    for replacement in replacements:
        for name, piece in replacement.pieces():
            with (folder / added[name].shard).open("r+b") as file:
                file.seek(positions[name])
                positions[name] += file.write(np.ascontiguousarray(piece).reshape(-1).view("u1"))
    if tensors.has_index:
        _write_index(folder, files, kept_slots(tensors, removed) | added, bool(replacements))


def _slot(shard: str, info: dict[str, Any]) -> Slot:
    start, end = info["data_offsets"]
    return Slot(shard, info["dtype"], tuple(info["shape"]), end - start)


def _write_shard(path: Path, source: Path, slots: dict[str, Slot], kept: Header) -> dict[str, int]:
    """Write the header and the `kept` tensors, and give the others' positions in the file."""

    def width(name: str) -> int:
        return slots[name].nbytes // max(1, math.prod(slots[name].shape))

    header: Header = {}
    end = 0
    for name in sorted(slots, key=width, reverse=True):  # So that every tensor is aligned.
        _, dtype, shape, nbytes = slots[name]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": (end, end + nbytes)}
        end += nbytes
    with path.open("wb") as file, source.open("rb") as old:
        start = file.write(header_bytes(header, read_metadata(source)))
        old_start = data_start(source)
        positions = {name: start + info["data_offsets"][0] for name, info in header.items()}
        for name, info in kept.items():
            old.seek(old_start + info["data_offsets"][0])
            file.seek(positions.pop(name))
            for done in range(0, slots[name].nbytes, _CHUNK):
                size = min(_CHUNK, slots[name].nbytes - done)
                if file.write(old.read(size)) < size:
                    raise ValueError(f"{source} was cut off while it was being read.")
    return positions


def _write_index(folder: Path, files: Files, slots: dict[str, Slot], has_changed: bool) -> None:
    if not has_changed:
        shutil.copyfile(files.path(INDEX), folder / INDEX)
        return
    index = read_json_object(files.path(INDEX), MAX_INDEX_BYTES)
    metadata = index["metadata"] if isinstance(index.get("metadata"), dict) else {}
    index["metadata"] = metadata | {"total_size": sum(slot.nbytes for slot in slots.values())}
    index["weight_map"] = {name: slots[name].shard for name in sorted(slots)}
    write_json(folder / INDEX, index)


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
