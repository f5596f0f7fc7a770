"""Typed values from a checkpoint's config.json."""

import dataclasses
import reprlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import numpy as np

from moe_jax.checkpoints.files import Files
from moe_jax.checkpoints.limits import MAX_CONFIG_BYTES, MAX_SIZE
from moe_jax.files import read_json_object

T = TypeVar("T")

_KINDS: Mapping[type, str] = {
    int: "a whole number",
    float: "a finite number",
    bool: "true or false",
    str: "a string",
    list: "a list",
    dict: "an object",
}
_LARGEST_FLOAT = float(np.finfo(np.float32).max)

# A multimodal model keeps its text part's settings in an object of their own. Of the keys around
# it, only these speak of that part too.
TEXT_SECTIONS = ("thinker_config", "text_config")
QUANTIZATION_KEYS = ("compression_config", "quantization_config")  # Of both, the last holds.
_INHERITED = ("model_type", *QUANTIZATION_KEYS)


@dataclasses.dataclass(frozen=True)
class Config:
    """An object of a JSON file.

    A key set to null is not `in` it, but takes no default either, since transformers gives it
    none: as a switch it is off, and as anything else it is an error.
    """

    path: Path
    values: Mapping[str, Any]
    nulls: frozenset[str] = frozenset()

    @classmethod
    def of(cls, path: Path, content: Mapping[str, Any]) -> "Config":
        nulls = frozenset(key for key, value in content.items() if value is None)
        return cls(path, {key: content[key] for key in content if key not in nulls}, nulls)

    def __contains__(self, key: str) -> bool:
        return key in self.values

    def with_defaults(self, defaults: Mapping[str, Any]) -> "Config":
        """`defaults` for the keys that the file leaves out."""
        return Config.of(self.path, {**defaults, **dict.fromkeys(self.nulls), **self.values})

    def with_nulls_as(self, meanings: Mapping[str, Any]) -> "Config":
        """`meanings` for the keys that the file sets to null."""
        meant = {key: meanings.get(key) for key in self.nulls}
        return Config.of(self.path, {**meant, **self.values})

    def get(self, key: str, kind: type[T]) -> T:
        if key not in self and not (kind is bool and key in self.nulls):
            null = " (it is null)" if key in self.nulls else ""
            raise ValueError(f"{self.path} lacks {key!r}{null}, which this model family needs.")
        value = self.values.get(key, False)
        if not _is_of(kind, value):
            self.refuse(key, f"it must be {_KINDS[kind]}")
        return float(value) if kind is float else value  # type: ignore[return-value]

    def get_list(self, key: str, kind: type[T]) -> list[T]:
        values = self.get(key, list)
        if not all(_is_of(kind, value) for value in values):
            self.refuse(key, f"each of its items must be {_KINDS[kind]}")
        return values

    def section(self, key: str) -> "Config":
        """The object under `key`."""
        return Config.of(self.path, self.get(key, dict))

    def count(self, *spellings: str, least: int = 1, most: int = MAX_SIZE) -> int:
        """A whole number that may go by several names."""
        found = {key: self.get(key, int) for key in spellings if key in self}
        if len(set(found.values())) > 1:
            raise ValueError(f"{self.path} has {reprlib.repr(found)}; these must agree.")
        key = next(iter(found or (key for key in spellings if key in self.nulls)), spellings[0])
        value = self.get(key, int)
        if value < least:
            self.refuse(key, f"it must be at least {least}")
        if value > most:
            self.refuse(key, f"the limit is {most}")
        return value

    def refuse(self, key: str, need: str) -> NoReturn:
        raise ValueError(f"{self.path} has {key}={reprlib.repr(self.values[key])}; {need}.")


def read_config(path: Path) -> Config:
    """The settings of the model's text part."""
    config = _read(path)
    for key in TEXT_SECTIONS:
        if key in config:
            around = {key: config.values[key] for key in _INHERITED if key in config}
            config = config.section(key).with_nulls_as(around).with_defaults(around)
    return config


def read_optional_config(files: Files, name: str) -> Config | None:
    """None if the checkpoint has no such file. Out of the Hub's reach that cannot be known."""
    try:
        return _read(files.path(name))
    except FileNotFoundError:
        return None


def _read(path: Path) -> Config:
    return Config.of(path, read_json_object(path, MAX_CONFIG_BYTES))


def _is_of(kind: type, value: Any) -> bool:
    if kind is float:
        return type(value) in (int, float) and abs(value) <= _LARGEST_FLOAT
    return type(value) is kind
