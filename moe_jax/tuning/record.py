"""`Tuning`: a file's entries as one static value, and the choice among them."""

import dataclasses
import os
import warnings
from typing import Self

import jax

from moe_jax.tiling import Tiling
from moe_jax.tuning.entry import Entry, Workload
from moe_jax.tuning.file import read_entries

# The best height follows the rows of an expert, so further off the backend's rule is the safer bet.
_REACH = 2


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Tuning:
    """The tiles that `moe-jax tune` found, to be passed as `tiles=`.

    A call takes the entry for its device, backend, shape, dtype and scheme whose T·k is nearest
    to its own, if that is within a factor of two. Otherwise it warns, and the backend's rule holds.
    """

    entries: tuple[Entry, ...]

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a file saved by `moe-jax tune`. A damaged one raises ValueError."""
        return cls(read_entries(path))


def tiling_for(tuning: Tuning, workload: Workload, tokens: int, top_k: int) -> Tiling:
    """The tiles for one device's call, or with a warning those of the backend's rule."""

    def distance(entry: Entry) -> float:
        fewer, more = sorted([entry.tokens * entry.top_k, tokens * top_k])
        return more / fewer

    alike = [entry for entry in tuning.entries if entry.workload == workload]
    if near := [entry for entry in alike if distance(entry) <= _REACH]:
        return min(near, key=lambda e: (distance(e), e.top_k != top_k, -e.tokens)).tiles
    if alike:
        counts = ", ".join(f"T={entry.tokens} k={entry.top_k}" for entry in alike)
        held = f"For this layer it has {counts}, and each serves within a factor of {_REACH}"
    else:
        workloads = dict.fromkeys(str(entry.workload) for entry in tuning.entries)
        held = f"It has: {'; '.join(workloads) or 'no entries'}"
    warnings.warn(
        f"The tuning has nothing for T={tokens} k={top_k} of {workload}, so the backend's own "
        f"tiles are used. {held}. `moe-jax tune` adds entries to a file.",
        stacklevel=2,
    )
    return Tiling()
