"""Print saved results as Markdown: our figures, and each peer's time over ours.

python -m benchmarks.report benchmarks/results/forward.json
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

from benchmarks.markdown import markdown_table
from benchmarks.standings import LEGEND, standings_of, table
from moe_jax.bench.cases import Case
from moe_jax.bench.floor import floor_microseconds
from moe_jax.bench.results import OURS, Results


def report(results: Results) -> str:
    """The results of one run, whose cases differ only in scheme, shape and tokens."""
    if not results.measurements:
        return "Nothing was measured."
    return "\n\n".join(_sections(results))


def _sections(results: Results) -> Iterator[str]:
    cases = list(dict.fromkeys(case for _, case in results.measurements))
    first = cases[0]
    software = ", ".join(f"{name} {version}" for name, version in results.versions.items())
    yield f"{results.device}; {first.passes}, {first.routing} routing; {software}."

    compared = {next(iter(row.ours)).scheme: row for row in standings_of(results)}
    for scheme in dict.fromkeys(case.scheme for case in cases):
        names = dict.fromkeys(name for name, case in results.measurements if case.scheme == scheme)
        for name in names if OURS not in names else [OURS]:
            yield f"{name} in {scheme}:"
            yield _figures(results, name, scheme)
        if scheme in compared and compared[scheme].rivals:
            yield LEGEND
            yield table(compared[scheme])
    failures = [
        f"- {name} failed on {case}: {' '.join(found.failure.split())}"
        for (name, case), found in results.measurements.items()
        if found.failure
    ]
    if failures:
        yield "\n".join(failures)


def _figures(results: Results, name: str, scheme: str) -> str:
    rows = []
    for (contender, case), found in results.measurements.items():
        if (contender, case.scheme) != (name, scheme) or found.microseconds is None:
            continue
        floor = floor_microseconds(case, results.device)
        rows.append(
            [
                case.shape.name,
                str(case.tokens),
                str(found.config),
                f"{found.microseconds:.1f}",
                f"{case.flops / found.microseconds / 1e6:.1f}",
                "–" if floor is None else f"{floor / found.microseconds:.0%}",
                f"{found.error:.1e}",
                _scratch(case, found.scratch_bytes),
            ]
        )
    header = ["Shape", "Tokens", "Run as", "µs", "TFLOP/s", "Of floor", "Error"]
    return markdown_table([*header, "Scratch, MB (× 2·T·k·(H + I))"], rows)


def _scratch(case: Case, size: int | None) -> str:
    """Also as a multiple of what the two products' outputs take, in 16 bits."""
    outputs = 2 * case.slots * (case.shape.hidden + case.shape.intermediate)
    return "–" if size is None else f"{size / 1e6:.1f} ({size / outputs:.2f})"


def main() -> None:
    parser = argparse.ArgumentParser(description="Print saved results as Markdown.")
    parser.add_argument("files", nargs="+", type=Path, help="from compare, or moe-jax bench --json")
    try:
        print("\n\n".join(report(Results.load(path)) for path in parser.parse_args().files))
    except (OSError, ValueError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
