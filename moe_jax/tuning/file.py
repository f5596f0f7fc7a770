"""A tuning as JSON: {"version": 1, "entries": [...]}. docs/tuning.md has an example."""

import dataclasses
import json
import os
import shutil
import typing
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from moe_jax.tiling import Tiling
from moe_jax.tuning.entry import Entry, Workload

_VERSION = 1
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


def read_entries(path: str | os.PathLike[str]) -> tuple[Entry, ...]:
    """Raises ValueError unless the whole file is understood, so rewriting it loses nothing."""
    content = _located(path).read_bytes()
    try:
        return _entries(json.loads(content))
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise ValueError(f"Cannot read the tuning {path}: it is not JSON ({error}).") from error
    except ValueError as error:
        raise ValueError(f"Cannot read the tuning {path}: {error}") from error


def add_entries(path: str | os.PathLike[str], new: Sequence[Entry]) -> None:
    """Create or update a file. It keeps every entry that has not the key of a new one."""
    target = _located(path)
    entries = {e.key: e for e in (*(read_entries(path) if target.exists() else ()), *new)}
    document = {"version": _VERSION, "entries": [_row(entry) for entry in entries.values()]}
    # Written beside it and then renamed, so that an interruption leaves the old file whole.
    draft = target.with_name(f".{target.name}.{os.getpid()}")
    try:
        draft.write_text(json.dumps(document, indent=1) + "\n")
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
    except OSError as error:
        raise OSError(f"Cannot write the tuning {path}: {error.strerror}.") from error
    finally:
        draft.unlink(missing_ok=True)


def _located(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.expanduser(path)).resolve()  # noqa: PTH111  Path's raises on `~nobody`.


def _row(entry: Entry) -> dict[str, Any]:
    fields = dataclasses.asdict(entry)
    return fields.pop("workload")._asdict() | fields


def _entries(document: Any) -> tuple[Entry, ...]:
    if not isinstance(document, dict) or "version" not in document:
        raise ValueError("it has no 'version'. Was it written by `moe-jax tune`?")
    if isinstance(document["version"], int) and document["version"] != _VERSION:
        raise ValueError(
            f"its format has version {document['version']}, and this moe-jax reads version "
            f"{_VERSION}. Upgrade moe-jax, or tune again into a new file."
        )
    _check_object("it", document, {"version": int, "entries": list})
    entries: dict[Any, Entry] = {}
    for number, row in enumerate(document["entries"], 1):
        entry = _entry(f"entry {number}", row)
        if entries.setdefault(entry.key, entry) != entry:
            raise ValueError(f"entry {number} gives other tiles to the call of an earlier entry.")
    return tuple(entries.values())


def _entry(name: str, row: Any) -> Entry:
    _check_object(name, row, _FIELDS, optional=_TIMES)
    _check_object(f"{name}'s 'tiles'", row["tiles"], {}, optional=list(vars(Tiling())))
    try:
        tiles = Tiling(**row["tiles"])
    except (TypeError, ValueError) as error:
        raise ValueError(f"in {name}, {error}") from error
    workload = Workload(*(row[field] for field in Workload._fields))
    return Entry(workload, row["tokens"], row["top_k"], tiles, *map(row.get, _TIMES))


def _check_object(
    name: str, found: Any, fields: Mapping[str, Any], optional: Sequence[str] = ()
) -> None:
    if not isinstance(found, dict):
        raise ValueError(f"{name} must be an object, not {json.dumps(found)}.")
    known = [*fields, *optional]
    for field in found:
        if field not in known:
            raise ValueError(f"{name} has an unknown field {field!r}. Known: {', '.join(known)}.")
    for field, kind in fields.items():
        if field not in found:
            raise ValueError(f"{name} lacks {field!r}.")
        value = found[field]
        if not (type(value) is int and value > 0 if kind is int else isinstance(value, kind)):
            raise ValueError(f"{name} has {field}={json.dumps(value)}; it must be {_KINDS[kind]}.")
