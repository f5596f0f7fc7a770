"""What a benchmark found, and the JSON file that keeps it."""

import dataclasses
import importlib.metadata
import platform
from typing import Any, NamedTuple

from moe_jax.bench.cases import Case, Shape
from moe_jax.bench.output import MAX_BYTES
from moe_jax.files import Name, read_json_object

OURS = "moe-jax"
OUT_OF_MEMORY = "out of memory"
_MALFORMED = (KeyError, TypeError, ValueError)


class Measurement(NamedTuple):
    """A case's figures, or why there are none.

    Attributes:
        error: the worst relative L2 error among the outputs, against float32.
        scratch_bytes: the memory that one call needs besides its inputs and outputs.
        config: the backend, or a peer's tiling.
    """

    microseconds: float | None = None
    error: float | None = None
    scratch_bytes: int | None = None
    config: str | None = None
    failure: str | None = None

    @property
    def is_wrong(self) -> bool:
        """Whether it ran, and its error was beyond the tolerance."""
        return (self.failure or "").startswith(ArithmeticError.__name__)


@dataclasses.dataclass
class Results:
    """The measurements of one run on one device, by contender and case."""

    device: str
    versions: dict[str, str]
    measurements: dict[tuple[str, Case], Measurement] = dataclasses.field(default_factory=dict)

    def document(self) -> dict[str, Any]:
        rows = [
            {"contender": contender, **vars(case), "shape": case.shape._asdict(), **found._asdict()}
            for (contender, case), found in self.measurements.items()
        ]
        return {"device": self.device, "versions": self.versions, "measurements": rows}

    @classmethod
    def load(cls, path: Name) -> "Results":
        try:
            return _parsed(read_json_object(path, MAX_BYTES))
        except _MALFORMED as error:
            raise ValueError(f"{path} is not a file of results ({describe(error)}).") from error


def is_results(document: dict[str, Any]) -> bool:
    """Whether `Results` could have written it."""
    try:
        return set(_parsed(document).document()) == set(document)
    except _MALFORMED:
        return False


def _parsed(document: dict[str, Any]) -> Results:
    results = Results(document["device"], document["versions"])
    for row in map(dict, document["measurements"]):
        contender, shape = row.pop("contender"), Shape(**row.pop("shape"))
        found = Measurement(*(row.pop(field) for field in Measurement._fields))
        results.measurements[contender, Case(shape, **row)] = found
    return results


def versions(*packages: str) -> dict[str, str]:
    """The versions of Python, of JAX and of `packages`."""
    found = {name: importlib.metadata.version(name) for name in ("jax", "jaxlib", *packages)}
    return {"python": platform.python_version(), **found}


def describe(error: BaseException) -> str:
    """An error in a few words."""
    is_exhausted = "RESOURCE_EXHAUSTED" in str(error) and OUT_OF_MEMORY in str(error).lower()
    if is_exhausted or isinstance(error, MemoryError):
        return OUT_OF_MEMORY
    return f"{type(error).__name__}: {error}"[:500]
