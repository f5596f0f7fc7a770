"""Compile, check and time pieces of work behind a progress bar."""

from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future

from rich.console import Console
from rich.progress import Progress

from moe_jax.bench.results import Measurement
from moe_jax.bench.trial import Key, Trial, Work, compile_all, measure


def measure_all(
    works: Mapping[Key, Work], label: Callable[[Key], str]
) -> Iterator[tuple[Key, Measurement, Future[Trial]]]:
    # A display that refreshed itself would take the interpreter away from a timing.
    with Progress(console=Console(stderr=True), transient=True, auto_refresh=False) as progress:
        task = progress.add_task("Compiling", total=2 * len(works))
        trials = compile_all(works, lambda: progress.update(task, advance=1, refresh=True))
        for key, trial in trials.items():
            progress.update(task, description=label(key), refresh=True)
            yield key, measure(trial), trial
            progress.advance(task)
