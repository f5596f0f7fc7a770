"""Time moe_jax and its peers on one card in one run, save the results, and print the ratios.

pip download --no-deps sglang==1.0.1
pip install humming-kernels==0.1.21.post1
python -m benchmarks.compare --sglang-wheel sglang-1.0.1-*.whl --sections all --out results
python -m benchmarks.compare --sections backward int4 --out results
python -m benchmarks.compare --schemes int4,mxfp4 --shapes olmoe --out weight_only.json
"""

import argparse
import dataclasses
import os
import sys
import tempfile
import time
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from benchmarks.contenders import HUMMING, SGLANG, Settings
from benchmarks.jobs import jobs_for
from benchmarks.peers.sglang.wheel import unpack
from benchmarks.report import report
from benchmarks.sections import PEERS, SECTIONS, Entry, Section, has_humming
from benchmarks.turns import Job, Patience, Ready, take_turns
from moe_jax.bench.cases import check_size
from moe_jax.bench.choices import choices
from moe_jax.bench.options import add_case_options, add_schemes_option, path_argument, positive
from moe_jax.bench.output import Output
from moe_jax.bench.results import Results, is_results
from moe_jax.quant.schemes import BLOCK_SIDE

Files = Mapping[Path, Sequence[Entry]]  # What each file of results is to hold.


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add_case_options(parser)
    add_schemes_option(parser)
    add = parser.add_argument
    add(
        "--sections",
        nargs="+",
        choices=["all", *SECTIONS],
        metavar="NAME",
        help=f"all, or some of: {' '.join(SECTIONS)}; --shapes, --tokens and --peers apply",
    )
    add(
        "--out",
        type=path_argument,
        required=True,
        help="the JSON file, saved after each case; with --sections, a folder for one each",
    )
    add(
        "--peers",
        nargs="*",
        choices=PEERS,
        help="default: sglang and, if installed, humming; with --backward, torch. Stored times "
        "stand in for the rest",
    )
    add("--sglang-wheel", type=path_argument, help="the wheel of sglang 1.0.1, or a trimmed copy")
    add("--backend", default="auto", help="ours (default: %(default)s)")
    add("--device", choices=("cuda", "cpu"), default="cuda", help="cpu is for smoke tests only")
    add(
        "--processes",
        type=positive,
        default=min(os.cpu_count() or 1, 16),
        help="about how many compile at once (default: %(default)s)",
    )
    add(
        "--compile-timeout",
        type=positive,
        default=Patience().compiling,
        metavar="SECONDS",
        help="default: %(default)s",
    )
    return parser


def _sections(args: argparse.Namespace) -> dict[Path, Section]:
    if args.sections is None:
        section = SECTIONS["backward" if args.backward else "forward"]
        return {args.out: section._replace(schemes=args.schemes or ["bf16"], routing=args.routing)}
    if args.schemes or args.backward or args.routing != "uniform":
        raise ValueError("A section has its own --schemes, --backward and --routing")
    names = SECTIONS if "all" in args.sections else args.sections
    return {args.out / f"{name}.json": SECTIONS[name] for name in names}


def _files(args: argparse.Namespace) -> Files:
    given = {axis: vars(args)[axis] for axis in ("shapes", "tokens") if vars(args)[axis]}
    sections = _sections(args)
    files = {path: own._replace(**given).entries(args.peers) for path, own in sections.items()}
    names = {name for entries in files.values() for name, _ in entries}
    for key in args.peers or ():
        peer = PEERS[key]
        if not peer.has_backward and all(section.backward for section in sections.values()):
            raise ValueError(f"{key} has no backward pass")
        if peer.name not in names:
            raise ValueError(
                f"{key} takes none of these cases. It has {', '.join(peer.schemes)}, and "
                f"quantised ones only if H and I are multiples of {BLOCK_SIDE}"
            )
    if SGLANG in names and args.sglang_wheel is None:
        raise ValueError("sglang needs --sglang-wheel: pip download --no-deps sglang==1.0.1")
    if HUMMING in names and not has_humming():
        raise ValueError("humming needs: pip install humming-kernels==0.1.21.post1")
    return files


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


def _part(results: Results, entries: Sequence[Entry]) -> Results:
    found = {key: results.measurements[key] for key in entries if key in results.measurements}
    return Results(results.device, results.versions, found)


def _record(
    jobs: Sequence[Job],
    patience: Patience,
    results: Results,
    files: Files,
    outputs: Mapping[Path, Output],
) -> None:
    began = time.monotonic()
    for event in take_turns(jobs, patience):
        if isinstance(event, Ready):
            results.device = event.device
            results.versions |= event.versions
            news = "compiled"
        else:
            found = results.measurements[event.name, event.case] = event.measurement
            news = f"{event.case}: {found.failure or f'{found.microseconds} µs'}"
            for path, entries in files.items():
                if (event.name, event.case) in entries:
                    part = _part(results, entries)
                    finished = len(part.measurements) == len(entries)
                    outputs[path].save(part.document(), finished=finished)
        print(f"[{time.monotonic() - began:4.0f} s] {event.name} {news}", file=sys.stderr)


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    args = parser.parse_args(argv)
    results = Results(device=args.device, versions={})
    with tempfile.TemporaryDirectory() as folder:
        settings = Settings(args.device, args.backend, Path(folder))
        try:  # Find bad input now, and not after a minute of compiling.
            files = _files(args)
            entries = [entry for own in files.values() for entry in own]
            if any(name == SGLANG for name, _ in entries):
                unpack(args.sglang_wheel, settings.sglang_root)
            for _, case in entries:
                check_size(case.shape, case.tokens)
                choices(dataclasses.replace(case, tokens=1))
            if args.sections:
                args.out.mkdir(parents=True, exist_ok=True)
            outputs = {path: Output(path, is_results) for path in files}
        except zipfile.BadZipFile as error:
            parser.error(f"{args.sglang_wheel}: {error}")
        except (OSError, ValueError) as error:
            parser.error(str(error))
        _share(args.device)
        jobs = list(jobs_for(entries, settings, args.processes))
        _record(jobs, Patience(compiling=args.compile_timeout), results, files, outputs)
    print("\n\n".join(report(_part(results, own)) for own in files.values()))
    return int(any(found.failure for found in results.measurements.values()))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:  # It has stopped the jobs and removed their folder on its way here.
        sys.exit(130)
