"""Time the jobs that trainers run, each over a plainer one in the same run.

    python -m benchmarks.trainers --out trainers.json
    python -m benchmarks.trainers --jobs fine-tuning --out fine_tuning.json

Every job is first checked against the `xla` backend.
"""

import argparse
import functools
import os
import sys
from collections.abc import Sequence
from typing import Any

from benchmarks import fine_tuning_jobs, trainer_jobs, turns
from benchmarks.contenders import JaxContender, in_own_dtypes
from benchmarks.markdown import markdown_table
from benchmarks.profiles import Profiled
from moe_jax.bench.cases import Case, parse_shape
from moe_jax.bench.layer import fused_moe_work
from moe_jax.bench.output import end_on_ctrl_c, has_keys, output_argument
from moe_jax.bench.trial import Work

SHAPES = ("qwen3-30b", "olmoe", "deepseek-v3-ep8")
SETS = {
    "training": trainer_jobs.JOBS,
    "schemes": trainer_jobs.SCHEME_JOBS,
    "fine-tuning": fine_tuning_jobs.JOBS,
}
JOBS = {key: job for jobs in SETS.values() for key, job in jobs.items()}

Key = tuple[str, int]


def work_of(key: Key, case: Case) -> Work:
    job, bare = JOBS[key], fused_moe_work(case, "auto")
    weights = functools.partial(job.weights, case.shape)
    # A large batch's weights are far larger than L2, and each rotation would hold their gradients.
    batches = bare.batches if case.tokens <= 128 else lambda: bare.batches()[:1]
    by_xla = functools.partial(job.checked_by or job.step, case.shape, "xla")
    reference = in_own_dtypes(by_xla, weights, batches)
    step = functools.partial(job.step, case.shape, "auto")
    return Work(weights, batches, step, reference, job.tolerance, bare.config, bare.seconds)


def contender(key: Key, profiles: bool) -> JaxContender:
    """It is made in a process of its own, before JAX starts there."""
    os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} {JOBS[key].xla_flags}".strip()
    work = functools.partial(work_of, key)
    return Profiled(f"{key[0]} at {key[1]}", work) if profiles else JaxContender(work)


def table(rows: Sequence[dict[str, Any]]) -> str:
    """In µs for each pass through a layer, and in brackets over the job that it is set against."""
    times = {(row["job"], row["tokens"], row["shape"]): row["microseconds"] for row in rows}
    shapes = list(dict.fromkeys(row["shape"] for row in rows))

    def cell(name: str, tokens: int, shape: str) -> str:
        own, other = times[name, tokens, shape], times.get((JOBS[name, tokens].over, tokens, shape))
        return (
            "failed" if own is None else f"{own:.0f}" + (f" ({own / other:.2f})" if other else "")
        )

    keys = dict.fromkeys((row["job"], row["tokens"]) for row in rows)
    body = [[name, str(tokens), *(cell(name, tokens, s) for s in shapes)] for name, tokens in keys]
    return markdown_table(["Job", "Tokens", *shapes], body)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--jobs", choices=SETS, default="training")
    add("--shapes", nargs="+", type=parse_shape, default=list(map(parse_shape, SHAPES)))
    add("--profile", action="store_true", help="also print each kernel's time")
    output = output_argument(has_keys("device", "versions", "jobs"))
    add("--out", type=output, help="a JSON file, saved after each case")
    args = parser.parse_args(argv)
    # Four layers of the largest shape, their gradients and the check need most of an 80 GB card.
    os.environ |= {
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        "XLA_PYTHON_CLIENT_MEM_FRACTION": "0.95",
    }

    keys = {f"{name} at {tokens}": (name, tokens) for name, tokens in SETS[args.jobs]}
    jobs = [
        turns.Job(
            label,
            functools.partial(contender, key, args.profile),
            [Case(shape, key[1], backward=JOBS[key].backward) for shape in args.shapes],
        )
        for label, key in keys.items()
    ]
    document: dict[str, Any] = {"device": None, "versions": {}, "jobs": []}
    for event in turns.take_turns(jobs, turns.Patience()):
        if isinstance(event, turns.Ready):
            document |= {"device": event.device, "versions": event.versions}
            continue
        (name, tokens), found = keys[event.name], event.measurement
        each = found.microseconds and round(found.microseconds / JOBS[name, tokens].calls, 2)
        row = {"job": name, "tokens": tokens, "shape": event.case.shape.name}
        document["jobs"].append(row | found._replace(microseconds=each)._asdict())
        if args.out:
            args.out.save(document, finished=len(document["jobs"]) == len(jobs) * len(args.shapes))
    print(table(document["jobs"]))
    return int(any(row["failure"] for row in document["jobs"]))


if __name__ == "__main__":
    end_on_ctrl_c()
    sys.exit(main())
