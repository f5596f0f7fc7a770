"""Our times beside the floor and every peer's, measured or stored, and as a Markdown table."""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from benchmarks.contenders import CUBLAS, SGLANG, TORCH
from benchmarks.report import markdown_table
from benchmarks.stored import stored_times
from moe_jax.bench.cases import Case
from moe_jax.bench.floor import floor_microseconds
from moe_jax.bench.layer import RAGGED_DOT
from moe_jax.bench.results import OURS, Results

_DEEPGEMM = "deepgemm-gemms-only"
PEER_NAMES = {
    SGLANG: "SGLang",
    TORCH: "PyTorch",
    "sonic-moe-0.1.2": "SonicMoE",
    "vllm-marlin": "Marlin",
    "triton-kernels-ogs": "triton_kernels",
    RAGGED_DOT: RAGGED_DOT,
    CUBLAS: "cuBLAS",
    _DEEPGEMM: "DeepGEMM",
}

Times = Mapping[Case, float | None]  # In µs; None if it failed.


class Rival(NamedTuple):
    name: str
    is_stored: bool
    times: Times

    @property
    def is_whole_layer(self) -> bool:
        return self.name not in (CUBLAS, _DEEPGEMM)

    @property
    def label(self) -> str:
        notes = ["GEMMs only"] * (not self.is_whole_layer) + ["stored"] * self.is_stored
        name = PEER_NAMES.get(self.name, self.name)
        return f"{name} ({', '.join(notes)})" if notes else name


class Standings(NamedTuple):
    """The cases of one run that differ only in shape and tokens."""

    device: str
    ours: Times
    rivals: Sequence[Rival]

    @property
    def title(self) -> str:
        case = next(iter(self.ours))
        routing = case.routing if case.routing in ("uniform", "skewed") else "recorded"
        return f"{case.scheme}, {case.passes}, {routing} routing"

    def floor(self, case: Case) -> float | None:
        return floor_microseconds(case, self.device)

    def ratio(self, rival: Rival, case: Case) -> float | None:
        """The rival's time over ours."""
        ours, theirs = self.ours[case], rival.times.get(case)
        return theirs / ours if ours and theirs else None

    def loses_to(self, rival: Rival, case: Case) -> bool:
        return rival.is_whole_layer and (self.ratio(rival, case) or 1) < 1


def standings_of(results: Results) -> Iterator[Standings]:
    """One for each scheme. A peer's stored times stand in only if it was not in the run."""
    found = results.measurements
    for scheme in dict.fromkeys(case.scheme for name, case in found if name == OURS):
        measured: dict[str, dict[Case, float | None]] = {}
        for (name, case), measurement in found.items():
            if case.scheme == scheme:
                measured.setdefault(name, {})[case] = measurement.microseconds
        ours = measured.pop(OURS)
        stored: dict[str, dict[Case, float | None]] = {}
        for case in ours:
            for name, time in stored_times(case, results.device).items():
                stored.setdefault(name, {})[case] = time
        rivals = [Rival(name, False, times) for name, times in measured.items()]
        rivals += [Rival(name, True, stored[name]) for name in stored if name not in measured]
        rivals.sort(key=lambda rival: not rival.is_whole_layer)
        yield Standings(results.device, ours, rivals)


def table(standings: Standings) -> str:
    """In µs. A peer's time over ours is in brackets, and a whole layer that beats ours in bold."""
    ours, rivals = standings.ours, standings.rivals
    rows = [
        [
            case.shape.name,
            str(case.tokens),
            "–" if (floor := standings.floor(case)) is None else _time(floor),
            _time(ours[case]),
            *(_cell(standings, rival, case) for rival in rivals),
        ]
        for case in ours
    ]
    for tokens in sorted({case.tokens for case in ours}):
        cases = [case for case in ours if case.tokens == tokens]
        if rivals and len(cases) > 1:
            means = [_mean([standings.ratio(rival, case) for case in cases]) for rival in rivals]
            rows.append(["geometric mean", str(tokens), "", "", *means])
    return markdown_table(["Shape", "Tokens", "Floor", OURS, *(r.label for r in rivals)], rows)


def _time(microseconds: float | None) -> str:
    return "failed" if microseconds is None else f"{microseconds:.{int(microseconds < 100)}f}"


def _cell(standings: Standings, rival: Rival, case: Case) -> str:
    if case not in rival.times:
        return "–"
    ratio = standings.ratio(rival, case)
    text = _time(rival.times[case]) + (f" ({ratio:.2f})" if ratio else "")
    return f"**{text}**" if standings.loses_to(rival, case) else text


def _mean(ratios: Sequence[float | None]) -> str:
    if not (known := [ratio for ratio in ratios if ratio]):
        return "–"
    partial = f" of {len(known)} shapes" if len(known) < len(ratios) else ""
    return f"({statistics.geometric_mean(known):.2f}{partial})"
