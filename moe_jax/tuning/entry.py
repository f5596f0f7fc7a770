"""One result of tuning: which calls it is for, and their tiles."""

import dataclasses
from typing import NamedTuple

from jaxtyping import Array

from moe_jax.device import device_of
from moe_jax.experts import Experts, sizes_of
from moe_jax.tiling import Tiling


class Workload(NamedTuple):
    """All that a call must share with an entry, which is everything but its batch size."""

    device: str
    backend: str
    hidden: int
    intermediate: int
    experts: int
    gated: bool
    dtype: str
    scheme: str | None

    def __str__(self) -> str:
        sizes = f"H={self.hidden} I={self.intermediate} E={self.experts}"
        words = filter(None, ["" if self.gated else "ungated", self.dtype, self.scheme])
        form = " ".join(map(_visible, words))
        return f"{sizes} {form} with {_visible(self.backend)} on {_visible(self.device)}"


def _visible(name: str) -> str:
    """A pasted name may differ from the right one only by a space that looks like any other."""
    return name if name.isprintable() and name == name.strip() else repr(name)


def workload_of(x: Array, experts: Experts, backend: str, *, gated: bool) -> Workload:
    count, hidden, inner = sizes_of(experts)
    device = device_of(x).kind
    return Workload(device, backend, hidden, inner, count, gated, x.dtype.name, experts.scheme)


@dataclasses.dataclass(frozen=True)
class Entry:
    """The times, with these tiles and with the backend's rule, are only for people to read."""

    workload: Workload
    tokens: int
    top_k: int
    tiles: Tiling
    microseconds: float | None = dataclasses.field(default=None, compare=False)
    rule_microseconds: float | None = dataclasses.field(default=None, compare=False)

    @property
    def key(self) -> tuple[Workload, int, int]:
        """No two entries of a file have the same."""
        return self.workload, self.tokens, self.top_k
