"""Time one rank's packing and unpacking beside a plain copy of the rows that really travel.

    python -m benchmarks.dispatch --out dispatch.json

Packing is all that `dispatch` does on the device, from the ids on; unpacking is all that
`combine` does. One device plays a rank of 8, with the collectives cut out: what it would send
becomes an output of the timed program, and what it would receive an input.
"""

import argparse
import contextlib
import dataclasses
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from benchmarks.markdown import markdown_table
from moe_jax import Routing
from moe_jax.bench.output import end_on_ctrl_c, has_keys, output_argument
from moe_jax.bench.timing import microseconds, rotated
from moe_jax.parallel import CombineInput, Dispatcher, LowLatency, Normal

RANKS, EXPERTS, TOP_K, TOP_RANKS = 8, 256, 8, 4  # DeepSeek-V3, with a group of experts to a rank.
_TOLERANCE = 1e-2
_LAPS = 32
_TOKENS_IN_ROTATION = 2048  # With the rows made of them, several times an H100's L2 cache.


class Case(NamedTuple):
    dispatcher: Dispatcher
    tokens: int


class Batch(NamedTuple):
    """The inputs of one timed call."""

    x: Float[Array, "T H"]
    routing: Routing
    arrivals: list[Array]  # The result of each collective in `dispatch`.
    answers: CombineInput
    returns: list[Array]  # Likewise for `combine`.


@dataclasses.dataclass
class Wire:
    """Stands in for the collectives of rank 0.

    With no `script` it is a mirror: what goes to rank r comes back as if from rank r.
    """

    script: Iterator[Array] | None = None
    sent: list[PyTree] = dataclasses.field(default_factory=list)
    received: list[Array] = dataclasses.field(default_factory=list)

    def all_to_all(self, rows: Array, *_: Any, **__: Any) -> Array:
        return self._carry(rows, lambda: rows)

    def ragged_all_to_all(self, rows: Array, output: Array, *lists: Array, **_: Any) -> Array:
        def mirrored() -> Array:
            starts, sizes, remote_starts, _ = lists
            within = jnp.arange(len(output))[:, None] - remote_starts
            source = jnp.where((within >= 0) & (within < sizes), starts + within, 0).sum(1)
            return rows[source]

        return self._carry(rows, mirrored)  # The lists have been through `all_to_all` already.

    def _carry(self, sent: PyTree, mirrored: Callable[[], Array]) -> Array:
        self.sent.append(sent)
        self.received.append(next(self.script) if self.script else mirrored())
        return self.received[-1]

    @contextlib.contextmanager
    def connected(self) -> Iterator["Wire"]:
        with mock.patch.multiple(
            jax.lax,
            all_to_all=self.all_to_all,
            ragged_all_to_all=self.ragged_all_to_all,
            axis_size=lambda _: RANKS,
            axis_index=lambda _: 0,
        ):
            yield self


def draw_routing(seed: int, tokens: int) -> Routing:
    """Each token picks 4 ranks at random, and then 8 of their experts."""
    rng = np.random.default_rng(seed)
    allowed = rng.random((tokens, RANKS)).argsort(1) < TOP_RANKS
    scores = rng.random((tokens, EXPERTS)) + allowed.repeat(EXPERTS // RANKS, axis=1)
    ids = scores.argsort(1)[:, -TOP_K:].astype(np.int32)
    return Routing(ids, rng.uniform(0.2, 1, ids.shape).astype(np.float32))


@functools.partial(jax.jit, static_argnums=(0, 1))
def rehearse(dispatcher: Dispatcher, hidden: int, routing: Routing) -> Batch:
    """Run against the mirror, with experts that answer each row with itself."""
    x = jax.random.normal(jax.random.key(0), (len(routing.ids), hidden), jnp.bfloat16)
    with Wire().connected() as there:
        dispatched = dispatcher.dispatch(x, routing, EXPERTS)
    answers = dispatched.reply(dispatched.rows)
    with Wire().connected() as back:
        dispatcher.combine(answers)
    return Batch(x, routing, there.received, answers, back.received)


def pack(dispatcher: Any, batch: Batch) -> PyTree:
    with Wire(iter(batch.arrivals)).connected() as wire:
        dispatched = dispatcher.dispatch(batch.x, batch.routing, EXPERTS)
    made = {"sent": wire.sent, **vars(dispatched), "handle": dispatched.handle.route.slot_rows}
    if dispatcher.format == "normal" or dispatcher.transport == "ragged":
        del made["rows"]  # The collective wrote them.
    return _computed(made, batch)


def unpack(dispatcher: Dispatcher, batch: Batch) -> PyTree:
    with Wire(iter(batch.returns)).connected() as wire:
        y = dispatcher.combine(batch.answers)
    packs_answers = dispatcher.format != "normal" and dispatcher.transport == "dense"
    return y, wire.sent if packs_answers else None


def _computed(tree: PyTree, batch: Batch) -> list[Array]:
    """The arrays that are not the step's inputs, which it would have to copy to return."""
    given = {id(leaf) for leaf in jax.tree.leaves(batch)}
    fresh = {id(leaf): leaf for leaf in jax.tree.leaves(tree) if id(leaf) not in given}
    return [leaf for leaf in fresh.values() if isinstance(leaf, jax.Array)]


def looped(step: Callable[[PyTree], PyTree]) -> Callable[[Sequence[PyTree]], PyTree]:
    """`step` on each batch in turn, `_LAPS` times over.

    A launch costs the host longer than a few of these steps take, so one launch must hold many.
    """
    lap = functools.partial(rotated(lambda _, batch: step(batch)), None)

    def run(batches: Sequence[PyTree]) -> tuple[Array, list[PyTree]]:
        def again(_: Array, state: tuple[Array, PyTree]) -> tuple[Array, list[PyTree]]:
            # Tied to a counter, the batches look new in each lap, so no work leaves the loop.
            laps, fresh = jax.lax.optimization_barrier((state[0], batches))
            return laps + 1, lap(fresh)

        shapes = jax.eval_shape(lap, batches)
        blank = jax.tree.map(lambda shape: jax.lax.empty(shape.shape, shape.dtype), shapes)
        return jax.lax.fori_loop(0, _LAPS, again, (0, blank))

    return run


def time_step(step: Callable[[PyTree], PyTree], batches: Sequence[PyTree]) -> tuple[float, PyTree]:
    """Microseconds a call, and the first batch's result."""
    run = jax.jit(looped(step)).lower(batches).compile()
    return microseconds(lambda: run(batches)) / len(batches) / _LAPS, run(batches)[1][0]


def measure(case: Case, hidden: int) -> dict[str, Any]:
    dispatcher, tokens = case
    routings = [
        draw_routing(i, tokens) for i in range(np.clip(_TOKENS_IN_ROTATION // tokens, 2, 8))
    ]
    batches = [rehearse(dispatcher, hidden, routing) for routing in routings]
    if dispatcher.format == "normal":
        owners = routings[0].ids // (EXPERTS // RANKS)
        shares = np.array([len(set(row)) for row in owners])
        rows = int(shares.sum())
    else:
        shares, rows = routings[0].weights.sum(1), routings[0].ids.size

    packing, _ = time_step(functools.partial(pack, dispatcher), batches)
    unpacking, (y, _) = time_step(functools.partial(unpack, dispatcher), batches)
    expected = np.asarray(batches[0].x, np.float32) * shares[:, None]
    error = np.linalg.norm(np.asarray(y, np.float32) - expected) / np.linalg.norm(expected)
    if not error < _TOLERANCE:
        raise AssertionError(f"{dispatcher} brought the tokens back with an error of {error:.1e}.")

    # As whole words, which XLA moves fastest, and inverted, or it would not move them at all.
    payloads = [batch.returns[-1][:rows].view(jnp.uint32) for batch in batches]
    copy, _ = time_step(jnp.invert, payloads)
    names = {"dispatcher": dispatcher.format, "transport": dispatcher.transport}
    times = {"pack_us": packing, "unpack_us": unpacking, "copy_us": copy}
    return (
        names | {"tokens": tokens, "rows": rows} | times | {"ratio": (packing + unpacking) / copy}
    )


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--hidden", type=int, default=7168, help="default: %(default)s")
    parser.add_argument("--normal-tokens", type=int, default=4096, help="default: %(default)s")
    parser.add_argument("--low-latency-tokens", type=int, default=128, help="default: %(default)s")
    parser.add_argument(
        "--transports",
        nargs="+",
        choices=["dense", "ragged"],
        help="default: dense for normal, ragged for low_latency",
    )
    output = output_argument(has_keys("device", "hidden", "cases"))
    parser.add_argument("--out", type=output, help="a JSON file, saved after each case")
    args = parser.parse_args(argv)

    cases = [Case(Normal(transport=t), args.normal_tokens) for t in args.transports or ["dense"]]
    for transport in args.transports or ["ragged"]:
        cases.append(Case(LowLatency(transport=transport), args.low_latency_tokens))
    results = []
    for case in cases:
        results.append(measure(case, args.hidden))
        if args.out:
            report = {
                "device": jax.devices()[0].device_kind,
                "hidden": args.hidden,
                "cases": results,
            }
            args.out.save(report, finished=len(results) == len(cases))

    header = ["Dispatcher", "Transport", "Tokens", "Rows", "Pack, µs", "Unpack, µs", "Copy, µs"]
    cells = [[f"{v:.2f}" if isinstance(v, float) else str(v) for v in r.values()] for r in results]
    print(markdown_table([*header, "(Pack + unpack) / copy"], cells))
    return 0


if __name__ == "__main__":
    end_on_ctrl_c()
    sys.exit(main())
