"""Typed values from a checkpoint's config.json."""

import dataclasses
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from moe_jax.checkpoints.files import read_json_object

T = TypeVar("T")

_KINDS: Mapping[type, str] = {
    int: "a whole number",
    float: "a finite number",
    bool: "true or false",
    str: "a string",
    list: "a list",
    dict: "an object",
}


@dataclasses.dataclass(frozen=True)
class Config:
    """The settings of a model's text part. A key set to null counts as absent."""

    path: Path
    values: Mapping[str, Any]

    def __contains__(self, key: str) -> bool:
        return key in self.values

    def with_defaults(self, defaults: Mapping[str, Any]) -> "Config":
        return Config(self.path, {**defaults, **self.values})

    def get(self, key: str, kind: type[T]) -> T:
        if key not in self.values:
            raise ValueError(f"{self.path} lacks {key!r}, which this model family needs.")
        value = self.values[key]
        if kind is float and type(value) is int:
            value = float(value)
        if type(value) is not kind or (isinstance(value, float) and not math.isfinite(value)):
            raise ValueError(f"{self.path} has {key}={value!r}; it must be {_KINDS[kind]}.")
        return value

    def section(self, key: str) -> "Config":
        """The object under `key`."""
        return Config(self.path, _without_nulls(self.get(key, dict)))

    def count(self, *spellings: str, least: int = 1) -> int:
        """A whole number that may go by several names."""
        found = {key: self.get(key, int) for key in spellings if key in self}
        if len(set(found.values())) > 1:
            raise ValueError(f"{self.path} has {found}; these must agree.")
        key = next(iter(found), spellings[0])
        if (value := self.get(key, int)) < least:
            raise ValueError(f"{self.path} has {key}={value}; it must be at least {least}.")
        return value


def read_config(path: Path) -> Config:
    """Read config.json. A multimodal model's `text_config` overrides the keys around it."""
    outer = Config(path, _without_nulls(read_json_object(path)))
    if "text_config" not in outer:
        return outer
    return outer.section("text_config").with_defaults(outer.values)


def _without_nulls(values: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}
