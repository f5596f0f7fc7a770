"""`moe-jax bench --ranks`: time each dispatcher across this machine's devices."""

import argparse
import dataclasses
import itertools
from collections.abc import Mapping, Sequence

from rich.console import Console

from moe_jax.bench.cases import SHAPES, Case
from moe_jax.bench.options import positive
from moe_jax.bench.ranks import expert_parallel_work, mesh_of_ranks
from moe_jax.bench.results import OUT_OF_MEMORY, Measurement, Results
from moe_jax.bench.trial import Work
from moe_jax.cli.progress import plain_table, scratch_cell, time_cell
from moe_jax.parallel import Dispatcher, LowLatency
from moe_jax.parallel.layer import DISPATCHERS, as_dispatcher

GPU_SHAPES, GPU_TOKENS = (SHAPES["qwen3-30b"],), (128, 4096)


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--ranks", type=positive, help="time expert_parallel over so many devices instead")
    add("--dispatchers", help=f"with --ranks; comma-separated: {', '.join(DISPATCHERS)}")
    add("--headroom", type=float, help="with --ranks, for all but low_latency; default: 2")


def check_options(args: argparse.Namespace) -> None:
    if args.ranks is None and (args.dispatchers, args.headroom) != (None, None):
        raise ValueError("--dispatchers and --headroom need --ranks.")


def works_of(args: argparse.Namespace, cases: Sequence[Case]) -> dict[tuple[str, Case], Work]:
    mesh = mesh_of_ranks(args.ranks)
    names = DISPATCHERS if args.dispatchers is None else args.dispatchers.split(",")
    dispatchers = {name: _with_headroom(as_dispatcher(name), args.headroom) for name in names}
    return {
        (f"{name} on {args.ranks} ranks", case): expert_parallel_work(case, args.backend, mesh, it)
        for case in cases
        for name, it in dispatchers.items()
    }


def report(console: Console, results: Results) -> int:
    """Print a table for each shape. A dispatcher whose buffers do not fit is no failure."""
    found: Mapping[tuple[str, Case], Measurement] = results.measurements
    for (scheme, shape), keys in itertools.groupby(
        found, lambda key: (key[1].scheme, key[1].shape)
    ):
        console.print(f"\n{shape.name} in {scheme}: {shape.sizes}", style="bold")
        table = plain_table(
            ["tokens\na rank", "dispatcher", "backend", "µs", "error", "scratch\nMB"]
        )
        for name, case in keys:
            table.add_row(str(case.tokens), name.split()[0], *_figures(found[name, case]))
        console.print(table)
    return int(any(it.failure not in (None, OUT_OF_MEMORY) for it in found.values()))


def _with_headroom(dispatcher: Dispatcher, headroom: float | None) -> Dispatcher:
    if headroom is None or isinstance(dispatcher, LowLatency):  # It has room for any routing.
        return dispatcher
    return dataclasses.replace(dispatcher, headroom=headroom)


def _figures(found: Measurement) -> list[str]:
    if found.microseconds is None:
        return ["–", time_cell(found), "–", "–"]
    return [str(found.config), time_cell(found), f"{found.error:.1e}", scratch_cell(found)]
