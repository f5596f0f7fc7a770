"""The search for a case's fastest tiles."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from moe_jax.bench.cases import Case
from moe_jax.bench.layer import abstract_inputs, fused_moe_work
from moe_jax.bench.results import Measurement
from moe_jax.bench.trial import Work
from moe_jax.runner.registry import backend_named, choose_backend, layer_problem
from moe_jax.tiling import Tiling
from moe_jax.tuning.entry import Entry, Workload, workload_of

RULE = Tiling()
_LEAST_GAIN = 1.01  # Anything less is as likely to be noise.


class Search(NamedTuple):
    case: Case
    workload: Workload
    works: Mapping[Tiling, Work]  # The backend's rule first.


def plan_search(case: Case, backend: str) -> Search:
    """Raises at once if the backend cannot do the case, or has no tiles."""
    x, experts = abstract_inputs(case)
    choice, problem = choose_backend(x, experts, backend=backend), layer_problem(x, experts)
    tuner = backend_named(choice.name).tuner
    if tuner is None:
        raise ValueError(
            f"The {choice.name} backend has no tiles to tune. It is in use as {choice.reason}."
        )
    tilings = dict.fromkeys([RULE, *tuner.candidates(problem, case.slots)])
    works = {tiling: fused_moe_work(case, backend, tiling) for tiling in tilings}
    return Search(case, workload_of(x, experts, choice.name, gated=True), works)


def winner(
    search: Search, found: Mapping[Tiling, Measurement], again: Callable[[Tiling], Measurement]
) -> Entry | None:
    """The fastest candidate if it beats the rule a second time, else the rule; None if all failed.

    The fastest of many is partly the luckiest, and so its first time does not count.
    """
    times = _times(found)
    if times and (best := min(times, key=times.__getitem__)) != RULE:
        times = _times({tiling: again(tiling) for tiling in (RULE, best) if tiling in times})
    if not times:
        return None
    best = min(times, key=lambda tiling: times[tiling] * (1 if tiling == RULE else _LEAST_GAIN))
    tokens, top_k = search.case.tokens, search.case.shape.top_k
    return Entry(search.workload, tokens, top_k, best, times[best], times.get(RULE))


def _times(found: Mapping[Tiling, Measurement]) -> dict[Tiling, float]:
    return {tiling: own.microseconds for tiling, own in found.items() if own.microseconds}
