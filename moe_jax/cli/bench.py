"""`moe-jax bench`: time `fused_moe` beside `lax.ragged_dot` and the hardware's floor."""

import argparse
import itertools
from collections.abc import Sequence

import jax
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
from moe_jax.bench.results import OURS, Measurement, Results, is_results, versions
from moe_jax.bench.trial import Work
from moe_jax.cli import ranks
from moe_jax.cli.progress import measure_all, plain_table, scratch_cell, time_cell

_CPU_SHAPES = (parse_shape("256x128x16x2"),)
_CPU_TOKENS = (16, 512)


def add_options(parser: argparse.ArgumentParser) -> None:
    add_case_options(parser)
    add_layer_options(parser)
    add_schemes_option(parser)
    add = parser.add_argument
    add("--no-ragged-dot", action="store_true", help="leave out lax.ragged_dot, which is slow")
    add("--json", dest="out", metavar="FILE", help="save the results, as each case finishes")
    ranks.add_options(parser)


def main(args: argparse.Namespace, console: Console) -> int:
    ranks.check_options(args)
    output = None if args.out is None else Output(args.out, is_results)
    device, schemes = jax.devices()[0], chosen_schemes(args)
    if device.platform == "cpu":
        cases = chosen_cases(args, schemes, _CPU_SHAPES, _CPU_TOKENS)
    elif args.ranks:
        cases = chosen_cases(args, schemes, ranks.GPU_SHAPES, ranks.GPU_TOKENS)
    else:
        cases = chosen_cases(args, schemes, STANDARD_SHAPES, STANDARD_TOKENS)
    works = ranks.works_of(args, cases) if args.ranks else _works_of(args, cases)

    results = Results(device.device_kind, versions())
    for key, found, _ in measure_all(works, lambda key: f"{key[0]}: {key[1]}"):
        results.measurements[key] = found
        if output:
            output.save(results.document(), finished=len(results.measurements) == len(works))

    call = f"expert_parallel on {args.ranks} ×" if args.ranks else "fused_moe on"
    console.print(
        f"{call} {results.device}: {cases[0].passes}, {args.routing} routing", soft_wrap=True
    )
    status = ranks.report(console, results) if args.ranks else _report(console, cases, results)
    for (contender, case), found in results.measurements.items():
        if found.failure:
            console.print(f"{contender} failed on {case}: {found.failure}", soft_wrap=True)
    return status


def _works_of(args: argparse.Namespace, cases: Sequence[Case]) -> dict[tuple[str, Case], Work]:
    works = {(OURS, case): fused_moe_work(case, args.backend) for case in cases}
    plain = [case for case in cases if not case.is_quantized and not args.no_ragged_dot]
    return works | {(RAGGED_DOT, case): ragged_dot_work(case) for case in plain}


def _report(console: Console, cases: Sequence[Case], results: Results) -> int:
    for (scheme, shape), group in itertools.groupby(cases, lambda case: (case.scheme, case.shape)):
        console.print(f"\n{shape.name} in {scheme}: {shape.sizes}", style="bold")
        console.print(_table(list(group), results))
    return int(any(results.measurements[OURS, case].failure for case in cases))


def _table(cases: Sequence[Case], results: Results) -> Table:
    with_ragged_dot = (RAGGED_DOT, cases[0]) in results.measurements
    headers = ["tokens", "backend", "µs", "TFLOP/s", "of\nfloor", "error", "scratch\nMB"]
    table = plain_table(headers + ["ragged_dot\nµs"] * with_ragged_dot)
    for case in cases:
        cells = _figures(case, results.measurements[OURS, case], results.device)
        if with_ragged_dot:
            cells.append(time_cell(results.measurements[RAGGED_DOT, case]))
        table.add_row(str(case.tokens), *cells)
    return table


def _figures(case: Case, found: Measurement, device: str) -> list[str]:
    if found.microseconds is None:
        return ["–", time_cell(found), "–", "–", "–", "–"]
    floor = floor_microseconds(case, device)
    teraflops = case.flops / found.microseconds / 1e6
    return [
        str(found.config),
        time_cell(found),
        f"{teraflops:.3f}" if teraflops < 1 else f"{teraflops:.1f}",
        "–" if floor is None else f"{floor / found.microseconds:.0%}",
        f"{found.error:.1e}",
        scratch_cell(found),
    ]
