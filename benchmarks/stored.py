"""Other libraries' times from an earlier run, for where they do not run beside us."""

import collections
import functools
import json
from pathlib import Path

from moe_jax.bench.cases import SHAPES, Case

_FILE = Path(__file__).parent / "data" / "peers_h100.jsonl"
_DEVICE = "NVIDIA H100 80GB HBM3"


def stored_times(case: Case, device: str) -> dict[str, float]:
    """The µs of each peer that was timed on this case, on this kind of card."""
    return _by_case().get(case, {}) if device == _DEVICE else {}


@functools.cache
def _by_case() -> dict[Case, dict[str, float]]:
    times: dict[Case, dict[str, float]] = collections.defaultdict(dict)
    for row in map(json.loads, _FILE.read_bytes().splitlines()):
        case = Case(SHAPES[row["shape"]], row["tokens"], row["scheme"], row["pass"] == "fwd+bwd")
        times[case][row["peer"]] = row["microseconds"]
    return times
