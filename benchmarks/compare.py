"""Time moe_jax and its peers on one card in one run, save the results, and print the ratios.

pip download --no-deps sglang==1.0.1
python -m benchmarks.compare --sglang-wheel sglang-1.0.1-*.whl --out forward.json
python -m benchmarks.compare --backward --out backward.json
python -m benchmarks.compare --schemes int4,int8_w8a16,mxfp4 --out weight_only.json
"""

import argparse
import functools
import itertools
import os
import sys
import tempfile
import time
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks.contenders import CUBLAS, SGLANG, TORCH, Settings, build
from benchmarks.peers.sglang.wheel import unpack
from benchmarks.report import report
from benchmarks.turns import Job, Patience, Ready, take_turns
from moe_jax.bench.cases import STANDARD_SHAPES, STANDARD_TOKENS, Case
from moe_jax.bench.choices import choices
from moe_jax.bench.layer import RAGGED_DOT
from moe_jax.bench.options import add_case_options, add_schemes_option, chosen_cases, positive
from moe_jax.bench.results import OURS, Results
from moe_jax.quant.schemes import BLOCK_SIDE

_TRAINING_TOKENS = (1024, 8192)


class Peer(NamedTuple):
    name: str
    schemes: tuple[str, ...]
    has_backward: bool

    def takes(self, case: Case) -> bool:
        is_tiled = case.shape.hidden % BLOCK_SIDE == case.shape.intermediate % BLOCK_SIDE == 0
        return case.scheme in self.schemes and (is_tiled or not case.is_quantized)


_PEERS = {
    "sglang": Peer(SGLANG, ("bf16", "fp8_block", "int4_w4a16"), has_backward=False),
    "torch": Peer(TORCH, ("bf16",), has_backward=True),
    "cublas": Peer(CUBLAS, ("bf16",), has_backward=False),
    "ragged_dot": Peer(RAGGED_DOT, ("bf16",), has_backward=True),
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add_case_options(parser)
    add_schemes_option(parser)
    add = parser.add_argument
    add("--out", type=Path, required=True, help="the JSON file, rewritten after each case")
    add(
        "--peers",
        nargs="*",
        choices=_PEERS,
        help="default: sglang, or torch with --backward; with none, stored times stand in",
    )
    add("--sglang-wheel", type=Path, help="the wheel of sglang 1.0.1, or a trimmed copy")
    add("--backend", default="auto", help="ours (default: %(default)s)")
    add("--device", choices=("cuda", "cpu"), default="cuda", help="cpu is for smoke tests only")
    add(
        "--compile-timeout",
        type=positive,
        default=Patience().compiling,
        metavar="SECONDS",
        help="default: %(default)s",
    )
    return parser


def _entries(args: argparse.Namespace, cases: Sequence[Case]) -> dict[str, list[Case]]:
    """The cases of each contender."""
    entries = {OURS: list(cases)}
    if args.peers is None:
        keys = ["torch" if args.backward else "sglang"]
        # In int4 SGLang's Triton kernel is behind Marlin, whose stored times are the target.
        cases = [case for case in cases if case.scheme != "int4_w4a16"]
    else:
        keys = args.peers
    for key in keys:
        peer = _PEERS[key]
        if args.backward and not peer.has_backward:
            raise ValueError(f"{key} has no backward pass")
        if own := [case for case in cases if peer.takes(case)]:
            entries[peer.name] = own
        elif args.peers:
            raise ValueError(
                f"{key} takes none of these cases. It has {', '.join(peer.schemes)}, and "
                f"quantised ones only if H and I are multiples of {BLOCK_SIDE}"
            )
    if SGLANG in entries and args.sglang_wheel is None:
        raise ValueError("sglang needs --sglang-wheel: pip download --no-deps sglang==1.0.1")
    return entries


def _jobs(entries: Mapping[str, Sequence[Case]], settings: Settings) -> Iterator[Job]:
    """A job for each contender, scheme and shape. SGLang compiles in its own pool, so has one."""
    for name, cases in entries.items():
        job = functools.partial(Job, name, functools.partial(build, name, settings))
        if name == SGLANG:
            yield job(cases)
            continue
        for _, group in itertools.groupby(cases, lambda case: (case.scheme, case.shape)):
            yield job(list(group))


def _share(device: str) -> None:
    """Set the environment that the jobs' processes inherit."""
    if device == "cuda":
        os.environ.update(
            JAX_PLATFORMS="cuda,cpu",  # Named, so that a missing GPU is an error.
            XLA_PYTHON_CLIENT_PREALLOCATE="false",
            XLA_PYTHON_CLIENT_MEM_FRACTION="0.9",
        )
    else:
        os.environ.update(JAX_PLATFORMS="cpu", TRITON_INTERPRET="1")


def _record(jobs: Sequence[Job], patience: Patience, results: Results, path: Path) -> None:
    began = time.monotonic()
    for event in take_turns(jobs, patience):
        if isinstance(event, Ready):
            results.device = event.device
            results.versions |= event.versions
            news = "compiled"
        else:
            found = results.measurements[event.name, event.case] = event.measurement
            news = f"{event.case}: {found.failure or f'{found.microseconds} µs'}"
            results.save(path)
        print(f"[{time.monotonic() - began:4.0f} s] {event.name} {news}", file=sys.stderr)


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    args = parser.parse_args(argv)
    tokens = _TRAINING_TOKENS if args.backward else STANDARD_TOKENS
    cases = chosen_cases(args, args.schemes or ["bf16"], STANDARD_SHAPES, tokens)
    results = Results(device=args.device, versions={})
    with tempfile.TemporaryDirectory() as folder:
        settings = Settings(args.device, args.backend, Path(folder))
        try:  # Find bad input now, and not after a minute of compiling.
            entries = _entries(args, cases)
            if SGLANG in entries:
                unpack(args.sglang_wheel, settings.sglang_root)
            for case in cases:
                choices(case)
            results.save(args.out)
        except zipfile.BadZipFile as error:
            parser.error(f"{args.sglang_wheel}: {error}")
        except (OSError, ValueError) as error:
            parser.error(str(error))
        _share(args.device)
        jobs = list(_jobs(entries, settings))
        _record(jobs, Patience(compiling=args.compile_timeout), results, args.out)
    print(report(results))
    return int(any(found.failure for found in results.measurements.values()))


if __name__ == "__main__":
    sys.exit(main())
