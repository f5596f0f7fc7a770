"""`moe-jax bench`: time `fused_moe` beside `lax.ragged_dot` and the hardware's floor."""

import argparse
import itertools
from collections.abc import Sequence

import jax
from rich import box
from rich.console import Console
from rich.table import Table

from moe_jax.bench.cases import STANDARD_SHAPES, STANDARD_TOKENS, Case, parse_shape
from moe_jax.bench.floor import floor_microseconds
from moe_jax.bench.layer import RAGGED_DOT, fused_moe_work, ragged_dot_work
from moe_jax.bench.options import (
    add_case_options,
    add_layer_options,
    add_schemes_option,
    chosen_cases,
    chosen_schemes,
)
from moe_jax.bench.output import Output
from moe_jax.bench.results import OURS, OUT_OF_MEMORY, Measurement, Results, is_results, versions
from moe_jax.cli.progress import measure_all

_CPU_SHAPES = (parse_shape("256x128x16x2"),)
_CPU_TOKENS = (16, 512)


def add_options(parser: argparse.ArgumentParser) -> None:
    add_case_options(parser)
    add_layer_options(parser)
    add_schemes_option(parser)
    add = parser.add_argument
    add("--no-ragged-dot", action="store_true", help="leave out lax.ragged_dot, which is slow")
    add("--json", dest="out", metavar="FILE", help="save the results, as each case finishes")


def main(args: argparse.Namespace, console: Console) -> int:
    output = None if args.out is None else Output(args.out, is_results)
    device, schemes = jax.devices()[0], chosen_schemes(args)
    if device.platform == "cpu":
        cases = chosen_cases(args, schemes, _CPU_SHAPES, _CPU_TOKENS)
    else:
        cases = chosen_cases(args, schemes, STANDARD_SHAPES, STANDARD_TOKENS)
    works = {(OURS, case): fused_moe_work(case, args.backend) for case in cases}
    if not args.no_ragged_dot:
        plain = [case for case in cases if not case.is_quantized]
        works |= {(RAGGED_DOT, case): ragged_dot_work(case) for case in plain}

    results = Results(device.device_kind, versions())
    for key, found, _ in measure_all(works, lambda key: f"{key[0]}: {key[1]}"):
        results.measurements[key] = found
        if output:
            output.save(results.document(), finished=len(results.measurements) == len(works))

    title = f"fused_moe on {results.device}: {cases[0].passes}, {args.routing} routing"
    console.print(title, soft_wrap=True)
    for (scheme, shape), group in itertools.groupby(cases, lambda case: (case.scheme, case.shape)):
        console.print(f"\n{shape.name} in {scheme}: {shape.sizes}", style="bold")
        console.print(_table(list(group), results))
    for (contender, case), found in results.measurements.items():
        if found.failure:
            console.print(f"{contender} failed on {case}: {found.failure}", soft_wrap=True)
    return int(any(results.measurements[OURS, case].failure for case in cases))


def _table(cases: Sequence[Case], results: Results) -> Table:
    with_ragged_dot = (RAGGED_DOT, cases[0]) in results.measurements
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    headers = ["tokens", "backend", "µs", "TFLOP/s", "of\nfloor", "error", "scratch\nMB"]
    for header in headers + ["ragged_dot\nµs"] * with_ragged_dot:
        table.add_column(header, justify="right", overflow="fold")
    for case in cases:
        cells = _figures(case, results.measurements[OURS, case], results.device)
        if with_ragged_dot:
            cells.append(_time(results.measurements[RAGGED_DOT, case]))
        table.add_row(str(case.tokens), *cells)
    return table


def _figures(case: Case, found: Measurement, device: str) -> list[str]:
    if found.microseconds is None:
        return ["–", _time(found), "–", "–", "–", "–"]
    floor = floor_microseconds(case, device)
    teraflops = case.flops / found.microseconds / 1e6
    return [
        str(found.config),
        _time(found),
        f"{teraflops:.3f}" if teraflops < 1 else f"{teraflops:.1f}",
        "–" if floor is None else f"{floor / found.microseconds:.0%}",
        f"{found.error:.1e}",
        "–" if found.scratch_bytes is None else f"{found.scratch_bytes / 1e6:.1f}",
    ]


def _time(found: Measurement) -> str:
    if found.microseconds is None:
        return OUT_OF_MEMORY if found.failure == OUT_OF_MEMORY else "failed"
    return f"{found.microseconds:.1f}"
