"""Print saved results as Markdown: our figures, and each peer's time over ours.

python -m benchmarks.report benchmarks/results/forward.json
"""

import argparse
import dataclasses
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks.contenders import SGLANG, TORCH
from benchmarks.stored import stored_times
from moe_jax.bench.cases import STANDARD_TOKENS, Case
from moe_jax.bench.floor import floor_microseconds, weight_read_microseconds
from moe_jax.bench.results import OURS, Measurement, Results

# What we are held to where no peer runs beside us.
_MARLIN = "vllm-marlin"
_OUR_FP8 = "our fp8_block"
_READING = "reading the weights"

# (peer, scheme, backward) -> tokens -> the geometric mean over the standard shapes to reach.
_TARGETS = {
    (SGLANG, "bf16", False): {1: 0.97, 16: 0.98, 128: 0.98, 1024: 1.08, 8192: 1.12},
    (TORCH, "bf16", True): {1024: 1.20, 8192: 1.15},
    (SGLANG, "fp8_block", False): {1: 0.95, 16: 0.98, 128: 1.00, 1024: 1.20, 8192: 1.45},
    (_MARLIN, "int4_w4a16", False): {1: 0.90, 16: 0.92, 128: 1.15, 1024: 1.60, 8192: 1.80},
    (_OUR_FP8, "int8_channel", False): dict.fromkeys(STANDARD_TOKENS, 1.0),
    (_OUR_FP8, "int8_block", False): dict.fromkeys(STANDARD_TOKENS, 1.0),
    (_READING, "int8_w8a16", False): {16: 1 / 1.3},
    (_READING, "mxfp4", False): {16: 1 / 1.3},
}
_TRITON_TARGETS = dict.fromkeys(STANDARD_TOKENS[1:], 0.85)


def report(results: Results) -> str:
    """The results of one run, whose cases differ only in scheme, shape and tokens."""
    if not results.measurements:
        return "Nothing was measured."
    return "\n\n".join(_sections(results))


def markdown_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """The first column is aligned to the left and the others to the right."""
    rule = ["---", *["---:"] * (len(header) - 1)]
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, rule, *rows))


def _sections(results: Results) -> Iterator[str]:
    cases = list(dict.fromkeys(case for _, case in results.measurements))
    first = cases[0]
    software = ", ".join(f"{name} {version}" for name, version in results.versions.items())
    yield f"{results.device}; {first.passes}, {first.routing} routing; {software}."

    for scheme in dict.fromkeys(case.scheme for case in cases):
        names = dict.fromkeys(name for name, case in results.measurements if case.scheme == scheme)
        for name in names if OURS not in names else [OURS]:
            yield f"{name} in {scheme}:"
            yield _figures(results, name, scheme)
        if OURS in names:
            peers = [name for name in names if name != OURS]
            yield from _comparisons(results, peers, [c for c in cases if c.scheme == scheme])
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


def _comparisons(results: Results, peers: Sequence[str], cases: Sequence[Case]) -> Iterator[str]:
    """The cases share one scheme."""
    scheme, backward = cases[0].scheme, cases[0].backward
    targets = {key[0]: row for key, row in _TARGETS.items() if key[1:] == (scheme, backward)}
    backends = {results.measurements.get((OURS, case), Measurement()).config for case in cases}
    if backends - {None} == {"triton"}:  # A case that failed names no backend.
        targets = {SGLANG: _TRITON_TARGETS} if (scheme, backward) == ("bf16", False) else {}

    def measured(name: str, scheme: str) -> dict[Case, float | None]:
        keys = {case: (name, dataclasses.replace(case, scheme=scheme)) for case in cases}
        found = results.measurements
        return {case: found.get(key, Measurement()).microseconds for case, key in keys.items()}

    for peer in dict.fromkeys([*peers, *targets]):
        if peer in peers:
            title, theirs = f"{peer}'s time over ours, in the same run", measured(peer, scheme)
        elif peer == _OUR_FP8:
            title = f"Our time in fp8_block over ours in {scheme}"
            theirs = measured(OURS, "fp8_block")
        elif peer == _READING:
            title = "The time to read the weights over ours"
            theirs = {case: weight_read_microseconds(case, results.device) for case in cases}
        else:
            title = f"{peer}'s stored time, from another run, over ours"
            theirs = {case: stored_times(case, results.device).get(peer) for case in cases}
        if any(theirs.values()):
            yield f"{title} (its µs in brackets):"
            yield _ratios(measured(OURS, scheme), theirs, targets.get(peer, {}))


def _ratios(
    ours: dict[Case, float | None], theirs: dict[Case, float | None], targets: dict[int, float]
) -> str:
    ratios = {case: theirs[case] / ours[case] for case in ours if ours[case] and theirs[case]}
    cells = {
        (case.shape, case.tokens): f"{ratio:.2f} ({theirs[case]:.0f})"
        for case, ratio in ratios.items()
    }
    shapes = list(dict.fromkeys(case.shape for case in ours))
    counts = sorted({case.tokens for case in ours})

    def mean(tokens: int) -> str:
        column = [ratio for case, ratio in ratios.items() if case.tokens == tokens]
        if not column:
            return "–"
        partial = f" ({len(column)} of {len(shapes)} shapes)" if len(column) < len(shapes) else ""
        return f"**{statistics.geometric_mean(column):.2f}**{partial}"

    rows = [[shape.name, *(cells.get((shape, n), "–") for n in counts)] for shape in shapes]
    rows.append(["geometric mean", *map(mean, counts)])
    if targets:
        rows.append(["target", *(f"{targets[n]:.2f}" if n in targets else "–" for n in counts)])
    return markdown_table(["Shape", *(f"T = {n}" for n in counts)], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description="Print saved results as Markdown.")
    parser.add_argument("files", nargs="+", type=Path, help="from compare, or moe-jax bench --json")
    try:
        print("\n\n".join(report(Results.load(path)) for path in parser.parse_args().files))
    except (OSError, ValueError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
