"""Time moe_jax and its peers on one card in one run, save the results, and print the ratios.

pip download --no-deps sglang==1.0.1
python -m benchmarks.compare --sglang-wheel sglang-1.0.1-*.whl --out forward.json
python -m benchmarks.compare --backward --out backward.json
"""

import argparse
import functools
import os
import sys
import tempfile
import time
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks.contenders import CUBLAS, SGLANG, TORCH, Settings, build
from benchmarks.peers.sglang.wheel import unpack
from benchmarks.report import report
from benchmarks.turns import Job, Patience, Ready, take_turns
from moe_jax.bench.cases import DTYPES, STANDARD_SHAPES, STANDARD_TOKENS, Case
from moe_jax.bench.choices import choices
from moe_jax.bench.layer import RAGGED_DOT
from moe_jax.bench.options import add_case_options, chosen_cases, positive
from moe_jax.bench.results import OURS, Results

_TRAINING_TOKENS = (1024, 8192)


class Peer(NamedTuple):
    name: str
    schemes: tuple[str, ...]
    has_backward: bool


_PEERS = {
    "sglang": Peer(SGLANG, ("bf16", "fp8-block", "int4"), has_backward=False),
    "torch": Peer(TORCH, ("bf16",), has_backward=True),
    "cublas": Peer(CUBLAS, ("bf16",), has_backward=False),
    "ragged_dot": Peer(RAGGED_DOT, ("bf16",), has_backward=True),
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add_case_options(parser)
    add = parser.add_argument
    add("--out", type=Path, required=True, help="the JSON file, rewritten after each case")
    add(
        "--peers",
        nargs="*",
        choices=_PEERS,
        help="default: sglang, or torch with --backward; with none, stored times stand in",
    )
    add("--sglang-wheel", type=Path, help="the wheel of sglang 1.0.1, or a trimmed copy")
    add(
        "--scheme",
        choices=_PEERS["sglang"].schemes,
        default="bf16",
        help="default: %(default)s; the others time SGLang alone",
    )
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


def _contenders(args: argparse.Namespace) -> list[str]:
    usual = ["torch" if args.backward else "sglang"]
    names = [OURS] if args.scheme in DTYPES else []
    for key in dict.fromkeys(usual if args.peers is None else args.peers):
        peer = _PEERS[key]
        if args.scheme not in peer.schemes:
            raise ValueError(f"{key} has no {args.scheme}, only {', '.join(peer.schemes)}")
        if args.backward and not peer.has_backward:
            raise ValueError(f"{key} has no backward pass")
        names.append(peer.name)
    if not names:
        raise ValueError(f"--scheme {args.scheme} needs --peers sglang")
    if SGLANG in names and args.sglang_wheel is None:
        raise ValueError("sglang needs --sglang-wheel: pip download --no-deps sglang==1.0.1")
    return names


def _jobs(names: Sequence[str], cases: Sequence[Case], settings: Settings) -> Iterator[Job]:
    """A job for each contender and shape. SGLang's compiles in a pool of its own, so it has one."""
    for name in names:
        job = functools.partial(Job, name, functools.partial(build, name, settings))
        if name == SGLANG:
            yield job(cases)
            continue
        for shape in dict.fromkeys(case.shape for case in cases):
            yield job([case for case in cases if case.shape == shape])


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
    cases = chosen_cases(args, args.scheme, STANDARD_SHAPES, tokens)
    results = Results(device=args.device, versions={})
    with tempfile.TemporaryDirectory() as folder:
        settings = Settings(args.device, args.backend, Path(folder))
        try:  # Find bad input now, and not after a minute of compiling.
            names = _contenders(args)
            if SGLANG in names:
                unpack(args.sglang_wheel, settings.sglang_root)
            for case in cases:
                choices(case)
            results.save(args.out)
        except zipfile.BadZipFile as error:
            parser.error(f"{args.sglang_wheel}: {error}")
        except (OSError, ValueError) as error:
            parser.error(str(error))
        _share(args.device)
        jobs = list(_jobs(names, cases, settings))
        _record(jobs, Patience(compiling=args.compile_timeout), results, args.out)
    print(report(results))
    return int(any(found.failure for found in results.measurements.values()))


if __name__ == "__main__":
    sys.exit(main())
