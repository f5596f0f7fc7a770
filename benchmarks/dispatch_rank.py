"""Time one rank of 8 with its collectives cut out, over the same slots with no dispatcher.

    python -m benchmarks.dispatch_rank --out dispatch_rank.json --profile

The rank plays against a mirror: what it sends to rank r arrives as if from rank r, for its own
experts. So it does all of a rank's work in `expert_parallel`, rounds included, and its answers
must be those of `fused_moe` on the ids modulo L.
"""

import argparse
import contextlib
import dataclasses
import functools
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from benchmarks import turns
from benchmarks.contenders import JaxContender, in_own_dtypes
from benchmarks.markdown import markdown_table
from benchmarks.profiles import Profiled
from moe_jax import Activation, Experts, Routing, fused_moe
from moe_jax.backends.base import Options
from moe_jax.bench.cases import Case, parse_shape
from moe_jax.bench.layer import Layer, fused_moe_work, with_gradients
from moe_jax.bench.options import token_count
from moe_jax.bench.output import end_on_ctrl_c, has_keys, output_argument
from moe_jax.bench.trial import Work
from moe_jax.parallel import Normal, Prefill
from moe_jax.parallel.dispatcher import HEADROOM
from moe_jax.parallel.rank import Settings, layer_on_rank

RANKS, AXIS, BARE = 8, "mirrored", "no dispatcher"
SHAPES = ("qwen3-30b", "olmoe", "deepseek-v3-ep8")
DISPATCHERS = {"normal": Normal, "prefill": Prefill}
# Each with whether the gradients are timed too.
JOBS = [(BARE, False), ("normal", False), (BARE, True), ("normal", True), ("prefill", True)]


@contextlib.contextmanager
def mirrored(local_experts: int) -> Iterator[None]:
    def all_to_all(rows: Array, *_: Any, **__: Any) -> Array:
        rows = jax.lax.optimization_barrier(rows)  # Nothing fuses across a real exchange.
        if rows.dtype != jnp.int32 or len(rows) == RANKS:
            return rows
        # Ids, and not counts. Unshifted, most would arrive as another rank's and cost nothing.
        return rows - jnp.arange(len(rows))[:, None] // (len(rows) // RANKS) * local_experts

    def for_the_ranks(function: Callable[[Any], Any], value: int) -> Callable[[Any], Any]:
        return lambda axis: value if axis == AXIS else function(axis)  # Kernels have axes too.

    with mock.patch.multiple(
        jax.lax,
        all_to_all=all_to_all,
        pmin=lambda array, _: array,
        axis_size=for_the_ranks(jax.lax.axis_size, RANKS),
        axis_index=for_the_ranks(jax.lax.axis_index, 0),
    ):
        yield


def _bare(backend: str, x: Array, routing: Routing, experts: Experts) -> Array:
    own = Routing(routing.ids % len(experts.w2), routing.weights)
    return fused_moe(x, own, experts, backend=backend)


def work_of(name: str, headroom: float, backend: str, case: Case) -> Work:
    """The case's E is that of all ranks, unless its name says that it is one rank's."""
    count = case.shape.experts * (RANKS if case.shape.name.endswith(f"-ep{RANKS}") else 1)
    if count % RANKS:
        raise ValueError(f"{count} experts do not divide among {RANKS} ranks.")
    whole, own = (
        fused_moe_work(dataclasses.replace(case, shape=case.shape._replace(experts=n)), backend)
        for n in (count, count // RANKS)
    )

    def on_rank(x: Array, routing: Routing, experts: Experts) -> Array:
        dispatcher = DISPATCHERS[name](headroom=headroom)
        options = Options(Activation(), False, True)
        settings = Settings(dispatcher, AXIS, 1, options, True, backend)
        return layer_on_rank(x, routing, experts, settings)[0]

    def step(layer: Layer, experts: Experts, batch: PyTree) -> PyTree:
        with mirrored(count // RANKS):
            return with_gradients(layer, experts, batch)

    by_kernels = functools.partial(with_gradients, functools.partial(_bare, backend))
    bare_in_bf16 = in_own_dtypes(by_kernels, own.weights, whole.batches)
    by_reference = functools.partial(with_gradients, functools.partial(_bare, "reference"))
    return own._replace(
        # Each rotation holds its gradients, and takes long to compile.
        batches=lambda: whole.batches()[: 2 if case.backward else None],
        step=functools.partial(
            step, functools.partial(_bare, backend) if name == BARE else on_rank
        ),
        reference=by_reference if name == BARE else bare_in_bf16,
    )


def table(rows: Sequence[dict[str, Any]]) -> str:
    """In µs, and in brackets over the same pass with no dispatcher."""
    times = {(row["job"], row["backward"], row["shape"]): row["microseconds"] for row in rows}
    shapes = list(dict.fromkeys(row["shape"] for row in rows))

    def cell(name: str, backward: bool, shape: str) -> str:
        own, bare = times[name, backward, shape], times[BARE, backward, shape]
        if own is None:
            return "failed"
        return f"{own:.0f}" + (f" ({own / bare:.2f})" if bare and name != BARE else "")

    body = [[job[0], _passes(job[1]), *(cell(*job, shape) for shape in shapes)] for job in JOBS]
    return markdown_table(["Dispatcher", "Passes", *shapes], body)


def _passes(backward: bool) -> str:
    return "training" if backward else "forward"


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--shapes", nargs="+", type=parse_shape, default=list(map(parse_shape, SHAPES)))
    add("--tokens", type=token_count, default=8192, help="of the rank; default: %(default)s")
    add("--headroom", type=float, default=HEADROOM, help="default: %(default)s")
    add("--backend", default="auto", help="default: %(default)s")
    add("--profile", action="store_true", help="also print each kernel's time")
    output = output_argument(has_keys("device", "versions", "tokens", "headroom", "jobs"))
    add("--out", type=output, help="a JSON file, saved after each case")
    args = parser.parse_args(argv)
    Normal(headroom=args.headroom)  # A bad one is refused before any process starts.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"

    # A process for each case, since the mirror is patched in for all of a process's threads.
    jobs, names = [], {}
    for shape in args.shapes:
        for name, backward in JOBS:
            job = f"{name}, {_passes(backward)}"
            label = f"{shape.name}, {job}"
            work, names[label] = functools.partial(work_of, name, args.headroom, args.backend), name
            kind = functools.partial(Profiled, job) if args.profile else JaxContender
            case = Case(shape, args.tokens, backward=backward)
            jobs.append(turns.Job(label, functools.partial(kind, work), [case]))

    document: dict[str, Any] = {"device": None, "versions": {}, "jobs": []}
    document |= {"tokens": args.tokens, "headroom": args.headroom}
    for event in turns.take_turns(jobs, turns.Patience()):
        if isinstance(event, turns.Ready):
            document |= {"device": event.device, "versions": event.versions}
            continue
        case, found = event.case, event.measurement
        row = {"job": names[event.name], "backward": case.backward, "shape": case.shape.name}
        document["jobs"].append(row | found._asdict())
        if found.failure:
            print(f"{event.name} failed: {found.failure}", file=sys.stderr)
        if args.out:
            args.out.save(document, finished=len(document["jobs"]) == len(jobs))
    print(table(document["jobs"]))
    return int(any(row["failure"] for row in document["jobs"]))


if __name__ == "__main__":
    end_on_ctrl_c()
    sys.exit(main())
