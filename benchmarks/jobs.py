"""Share a comparison's cases among processes, so that all finish compiling at about one time."""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence

from benchmarks.contenders import HUMMING, SGLANG, TORCH, Settings, build
from benchmarks.sections import Entry
from benchmarks.turns import Job
from moe_jax.bench.cases import Case

_LEAST_SECONDS = 10  # With less to compile, a process would spend longer on its imports.


def jobs_for(entries: Iterable[Entry], settings: Settings, cores: int) -> Iterator[Job]:
    """Each entry once, in about `cores` processes. Cases with the same weights stay together."""
    cases: dict[str, list[Case]] = {}
    for name, case in sorted(dict.fromkeys(entries), key=lambda e: (e[1].shape, e[1].scheme)):
        cases.setdefault(name, []).append(case)
    seconds = {name: [_compile_seconds(name, case) for case in cases[name]] for name in cases}
    share = max(_LEAST_SECONDS, sum(map(sum, seconds.values())) / cores)
    for name, own in cases.items():
        processes = math.ceil(sum(seconds[name]) / share)
        if name == SGLANG:  # It compiles in a pool of its own, through Triton's disk cache.
            parts = [own]
        elif name in (TORCH, HUMMING):  # They compile by running: more would fill the card.
            parts = [list(part) for _, part in itertools.groupby(own, lambda case: case.shape)]
        else:
            parts = _cut(own, seconds[name], processes)
        builder = functools.partial(build, name, settings, processes)
        yield from (Job(name, builder, part) for part in parts)


def _compile_seconds(name: str, case: Case) -> float:
    """A rough guess, for one core."""
    if name in (SGLANG, TORCH, HUMMING):
        return 10
    if case.backward:
        return 14
    return 7 if case.slots > 16 * case.shape.experts else 3  # Tall tiles make longer kernels.


def _cut(cases: Sequence[Case], seconds: Sequence[float], count: int) -> list[list[Case]]:
    """At most `count` runs of consecutive cases, with about equal sums of `seconds`."""
    parts: list[list[Case]] = [[] for _ in range(count)]
    for case, own, end in zip(cases, seconds, itertools.accumulate(seconds), strict=True):
        parts[int((end - own / 2) / sum(seconds) * count)].append(case)
    return [part for part in parts if part]
