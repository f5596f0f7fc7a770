"""`moe-jax tune`: search for the fastest tiles of a layer, and save them."""

import argparse

from rich.console import Console

from moe_jax.bench.cases import STANDARD_TOKENS
from moe_jax.bench.options import (
    add_case_options,
    add_layer_options,
    add_schemes_option,
    chosen_cases,
    chosen_schemes,
)
from moe_jax.bench.results import Measurement
from moe_jax.bench.search import RULE, Search, plan_search, winner
from moe_jax.bench.trial import measure
from moe_jax.cli.progress import measure_all
from moe_jax.files import is_stream
from moe_jax.tiling import Tiling
from moe_jax.tuning.entry import Entry
from moe_jax.tuning.file import add_entries, check_room


def add_options(parser: argparse.ArgumentParser) -> None:
    add_case_options(parser, needs_shapes=True)
    add_layer_options(parser)
    add_schemes_option(parser)
    parser.add_argument(
        "--out",
        default="tuning.json",
        metavar="FILE",
        help="created, or added to, as each case finishes (default: %(default)s)",
    )


def main(args: argparse.Namespace, console: Console) -> int:
    cases = chosen_cases(args, chosen_schemes(args), args.shapes, STANDARD_TOKENS)
    searches = [plan_search(case, args.backend) for case in cases]
    check_room(args.out, [(s.workload, s.case.tokens, s.case.shape.top_k) for s in searches])

    saved: list[Entry] = []
    any_wrong = False
    for number, search in enumerate(searches, 1):
        title = f"[{number}/{len(searches)}] {search.case}: {len(search.works)} candidates"
        console.print(f"{title} for {search.workload.backend}", style="bold", soft_wrap=True)
        entry, is_wrong = _run(search, console)
        any_wrong |= is_wrong
        new = [] if entry is None else [entry]
        saved += new
        # A stream cannot be added to, so it gets all entries at the end.
        if not is_stream(args.out):
            add_entries(args.out, new)
        console.print(f"  {_verdict(entry)}\n", soft_wrap=True)
    summary = f"Saved {len(saved)} of {len(searches)} cases."
    if is_stream(args.out):
        add_entries(args.out, saved)
    else:
        summary += f" Pass tiles=moe_jax.Tuning.load({args.out!r})."
    console.print(summary, soft_wrap=True)
    return int(any_wrong or len(saved) < len(searches))


def _run(search: Search, console: Console) -> tuple[Entry | None, bool]:
    """The winner, and whether any candidate gave a wrong answer."""
    found, trials = {}, {}
    for tiling, measurement, trial in measure_all(search.works, _label):
        found[tiling], trials[tiling] = measurement, trial
    width = max(len(_label(tiling)) for tiling in found)
    for tiling, measurement in found.items():
        console.print(f"  {_label(tiling):{width}}  {_outcome(measurement)}", soft_wrap=True)
    entry = winner(search, found, lambda tiling: measure(trials[tiling]))
    return entry, any(measurement.is_wrong for measurement in found.values())


def _label(tiling: Tiling) -> str:
    settings = [f"{name}={value}" for name, value in vars(tiling).items() if value is not None]
    return " ".join(settings) or "the backend's rule"


def _outcome(found: Measurement) -> str:
    if found.failure:
        return f"{'WRONG' if found.is_wrong else 'left out'}: {' '.join(found.failure.split())}"
    return f"{found.microseconds:9.1f} µs  error {found.error:.1e}"


def _verdict(entry: Entry | None) -> str:
    if entry is None:
        return "No candidate worked."
    kept = f"Kept {_label(entry.tiles)}: {entry.microseconds:.1f} µs"
    if entry.tiles == RULE or entry.rule_microseconds is None:
        return f"{kept}."
    return f"{kept} when timed again, against the rule's {entry.rule_microseconds:.1f}."
