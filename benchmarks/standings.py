"""Our times beside the floor and every peer's, measured or stored, and as a Markdown table."""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from benchmarks.contenders import CUBLAS, HUMMING, SGLANG, TORCH
from benchmarks.markdown import markdown_table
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
    HUMMING: "Humming",
    RAGGED_DOT: RAGGED_DOT,
    CUBLAS: "cuBLAS",
    _DEEPGEMM: "DeepGEMM",
}

LEGEND = "In µs. In brackets, the peer's time over ours; in bold, a whole layer that beats ours."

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

    def strongest(self, case: Case) -> Rival | None:
        """The fastest whole layer that has a time for this case."""
        timed = [rival for rival in self.rivals if rival.is_whole_layer and rival.times.get(case)]
        return min(timed, key=lambda rival: rival.times[case], default=None)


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
    """Every case and every peer, as `LEGEND` says."""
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
            means = [f"({mean})" if mean else "–" for mean in means]
            rows.append(["geometric mean", str(tokens), "", "", *means])
    return markdown_table(["Shape", "Tokens", "Floor", OURS, *(r.label for r in rivals)], rows)


def headline(rows: Sequence[Standings]) -> str:
    """The strongest peer's time over ours, chosen case by case, and its mean over the shapes."""
    counts = sorted({case.tokens for row in rows for case in row.ours})

    def cells(row: Standings) -> list[str]:
        best = {case: row.strongest(case) for case in row.ours}
        ratios = {case: rival and row.ratio(rival, case) for case, rival in best.items()}
        means = [_mean([ratios[case] for case in ratios if case.tokens == n]) for n in counts]
        names = dict.fromkeys(rival.label for rival in best.values() if rival)
        return [row.title, ", ".join(names) or "–", *(mean or "–" for mean in means)]

    header = ["Work", "Strongest peers", *(f"T = {tokens}" for tokens in counts)]
    return markdown_table(header, list(map(cells, rows)), labels=2)


def _time(microseconds: float | None) -> str:
    return "failed" if microseconds is None else f"{microseconds:.{int(microseconds < 100)}f}"


def _cell(standings: Standings, rival: Rival, case: Case) -> str:
    if case not in rival.times:
        return "–"
    ratio = standings.ratio(rival, case)
    text = _time(rival.times[case]) + (f" ({ratio:.2f})" if ratio else "")
    return f"**{text}**" if standings.loses_to(rival, case) else text


def _mean(ratios: Sequence[float | None]) -> str | None:
    if not (known := [ratio for ratio in ratios if ratio]):
        return None
    partial = f" of {len(known)} shapes" if len(known) < len(ratios) else ""
    return f"{statistics.geometric_mean(known):.2f}{partial}"
