"""What each kernel of a timed case takes."""

import collections
import functools
import pathlib
import re
import tempfile
from collections.abc import Callable

import jax
from jaxtyping import PyTree

from benchmarks.contenders import JaxContender
from moe_jax.bench.cases import Case
from moe_jax.bench.results import Measurement
from moe_jax.bench.trial import Work

_PROFILED_CALLS = 5


class Profiled(JaxContender):
    """It also prints what each kernel of a case takes, in the order of their launches."""

    def __init__(self, label: str, work: Callable[[Case], Work]) -> None:
        super().__init__(work)
        self.label = label

    def measure(self, case: Case) -> Measurement:
        if (found := super().measure(case)).failure is None:
            trial = self.trials[case].result()
            batches = trial.batches()
            times = profile(functools.partial(trial.rotated, trial.weights(), batches))
            times = {name: time / len(batches) for name, time in times.items()}
            kernels = ", ".join(f"{name} {time:.0f}" for name, time in times.items())
            total = f"{found.microseconds:.0f} µs, {sum(times.values()):.0f} in kernels"
            print(f"{case.shape.name}, {self.label}: {total}: {kernels}\n", flush=True)
        return found


def profile(launch: Callable[[], PyTree]) -> dict[str, float]:
    """The µs that a launch spends in each kind of kernel, or on a CPU of XLA's operations."""
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            for _ in range(_PROFILED_CALLS):
                jax.block_until_ready(launch())
        (path,) = pathlib.Path(folder).rglob("*.xplane.pb")
        data = jax.profiler.ProfileData.from_file(str(path))
    events = [
        (event.start_ns, event.name, event.duration_ns)
        for plane in data.planes
        for line in plane.lines
        for event in line.events
        if line.name.startswith("Stream") or "hlo_op" in dict(event.stats)
    ]
    times: dict[str, float] = collections.defaultdict(float)
    for _, name, duration in sorted(events):
        kind = re.sub(r"_mosaic_gpu_kernel.*|[._]\d+$", "", name)[:40]
        times[kind] += duration / 1e3 / _PROFILED_CALLS
    return times
