"""A tuning as JSON: {"version": 1, "entries": [...]}. docs/tuning.md has an example."""

import dataclasses
import json
import reprlib
import typing
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from moe_jax.files import Name, check_writable, is_stream, read_json_object, user_path, write_whole
from moe_jax.tiling import Tiling
from moe_jax.tuning.entry import Entry, Workload

_VERSION = 1
_MAX_BYTES = 8 * 2**20
_MAX_ENTRIES = 10_000  # Each takes about 350 bytes, and many seconds of searching.
_MAX_SIZE = 2**31 - 1  # The kernels count in int32.
_MAX_NAME = 200  # characters
_TIMES = ("microseconds", "rule_microseconds")
_FIELDS = typing.get_type_hints(Workload) | {"tokens": int, "top_k": int, "tiles": dict}
_KINDS = {
    int: "a positive whole number",
    bool: "true or false",
    str: "a string",
    str | None: "a string or null",
    dict: "an object",
    list: "a list",
}


def read_entries(path: Name) -> tuple[Entry, ...]:
    """Raises ValueError unless the whole file is understood, so rewriting it loses nothing."""
    document = read_json_object(path, _MAX_BYTES, unique_keys=True)
    try:
        return _entries(document)
    except ValueError as error:
        raise ValueError(f"Cannot read the tuning {path}: {error}") from error


def check_room(path: Name, keys: Iterable[tuple[Workload, int, int]]) -> None:
    """Raises what adding entries with these keys would, and changes nothing."""
    check_writable(path)
    _check_count(path, len({*keys, *(entry.key for entry in _held(path))}))


def add_entries(path: Name, new: Sequence[Entry]) -> None:
    """Create or update a file. It keeps every entry that has not the key of a new one."""
    entries = {entry.key: entry for entry in (*_held(path), *new)}
    _check_count(path, len(entries))
    document = {"version": _VERSION, "entries": [_row(entry) for entry in entries.values()]}
    content = (json.dumps(document, indent=1) + "\n").encode()
    if len(content) > _MAX_BYTES:
        raise ValueError(f"{path} would pass the limit of {_MAX_BYTES >> 20} MiB. Use a new file.")
    write_whole(path, content)


def _held(path: Name) -> tuple[Entry, ...]:
    return read_entries(path) if user_path(path).exists() and not is_stream(path) else ()


def _check_count(path: Name, count: int) -> None:
    if count > _MAX_ENTRIES:
        raise ValueError(
            f"{path} would pass the limit of {_MAX_ENTRIES:,} entries. Use a new file."
        )


def _row(entry: Entry) -> dict[str, Any]:
    fields = dataclasses.asdict(entry)
    return fields.pop("workload")._asdict() | fields


def _entries(document: dict[str, Any]) -> tuple[Entry, ...]:
    if "version" not in document:
        raise ValueError("it has no 'version'. Was it written by `moe-jax tune`?")
    if isinstance(document["version"], int) and document["version"] != _VERSION:
        raise ValueError(
            f"its format has version {_shown(document['version'])}, and this moe-jax reads version "
            f"{_VERSION}. Upgrade moe-jax, or tune again into a new file."
        )
    _check_object("it", document, {"version": int, "entries": list})
    if (count := len(document["entries"])) > _MAX_ENTRIES:
        raise ValueError(f"it has {count:,} entries, above the limit of {_MAX_ENTRIES:,}.")
    entries: dict[Any, Entry] = {}
    for number, row in enumerate(document["entries"], 1):
        entry = _entry(f"entry {number}", row)
        if entries.setdefault(entry.key, entry) != entry:
            raise ValueError(f"entry {number} gives other tiles to the call of an earlier entry.")
    return tuple(entries.values())


def _entry(name: str, row: Any) -> Entry:
    _check_object(name, row, _FIELDS, optional=_TIMES)
    _check_object(f"{name}'s 'tiles'", row["tiles"], {}, optional=list(vars(Tiling())))
    for field, size in row["tiles"].items():
        if size is not None:
            _check_value(f"{name}'s 'tiles'", field, size, int)
    tiles = Tiling(**row["tiles"])
    workload = Workload(*(row[field] for field in Workload._fields))
    return Entry(workload, row["tokens"], row["top_k"], tiles, *map(row.get, _TIMES))


def _check_object(
    name: str, found: Any, fields: Mapping[str, Any], optional: Sequence[str] = ()
) -> None:
    if not isinstance(found, dict):
        raise ValueError(f"{name} must be an object, not {_shown(found)}.")
    known = [*fields, *optional]
    for field in found:
        if field not in known:
            raise ValueError(
                f"{name} has an unknown field {reprlib.repr(field)}. Known: {', '.join(known)}."
            )
    for field, kind in fields.items():
        if field not in found:
            raise ValueError(f"{name} lacks {field!r}.")
        _check_value(name, field, found[field], kind)


def _check_value(name: str, field: str, value: Any, kind: Any) -> None:
    if not (type(value) is int and value > 0 if kind is int else isinstance(value, kind)):
        fault = f"it must be {_KINDS[kind]}"
    elif kind is int and value > _MAX_SIZE:
        fault = f"the limit is {_MAX_SIZE:,}"
    elif isinstance(value, str) and len(value) > _MAX_NAME:
        fault = f"the limit is {_MAX_NAME} characters"
    else:
        return
    raise ValueError(f"{name} has {field}={_shown(value)}; {fault}.")


def _shown(value: Any) -> str:
    text = json.dumps(value)
    return text if len(text) <= 60 else f"{text[:60]}..."
