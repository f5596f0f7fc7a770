"""The terminal: plain text, and work that is compiled, checked and timed behind a progress bar."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn
from rich.table import Table
from rich.text import Text

from moe_jax.bench.results import OUT_OF_MEMORY, Measurement
from moe_jax.bench.trial import Key, Trial, Work, compile_all, measure

_MARGIN = 9


def plain_console(*, stderr: bool) -> Console:
    """Prints text as it is: shapes and paths may look like markup, or like an :emoji:'s name."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def print_rows(console: Console, rows: Mapping[str, str]) -> None:
    for name, value in rows.items():  # A table would break a long path across lines.
        line = Text.assemble(
            (f"{name:{_MARGIN}}", "bold"), value.replace("\n", "\n" + " " * _MARGIN)
        )
        console.print(line, soft_wrap=True)


def plain_table(headers: Iterable[str]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for header in headers:
        table.add_column(header, justify="right", overflow="fold")
    return table


def time_cell(found: Measurement) -> str:
    if found.microseconds is None:
        return OUT_OF_MEMORY if found.failure == OUT_OF_MEMORY else "failed"
    return f"{found.microseconds:.1f}"


def scratch_cell(found: Measurement) -> str:
    return "–" if found.scratch_bytes is None else f"{found.scratch_bytes / 1e6:.1f}"


def measure_all(
    works: Mapping[Key, Work], label: Callable[[Key], str]
) -> Iterator[tuple[Key, Measurement, Future[Trial]]]:
    progress = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeRemainingColumn(),
        console=plain_console(stderr=True),
        transient=True,
        auto_refresh=False,  # Refreshing would take the interpreter away from a timing.
        redirect_stdout=False,
    )
    with progress:
        progress.console.show_cursor()  # After Ctrl-C nothing runs that could bring it back.
        task = progress.add_task("Compiling", total=2 * len(works))
        trials = compile_all(works, lambda: progress.update(task, advance=1, refresh=True))
        for key, trial in trials.items():
            progress.update(task, description=label(key), refresh=True)
            yield key, measure(trial), trial
            progress.advance(task)
