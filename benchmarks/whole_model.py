"""Time one AdamW step of a whole model: Flax around moe_jax, beside transformers on PyTorch.

    python -m benchmarks.whole_model --out whole_model.json

The model has the shape of Granite 3.1 1b-a400m, random float32 parameters and bf16 compute. A step
takes 4 × 2048 tokens. Both sides compile at once, each in its own process, and only then fill the
device in turn.
"""

import argparse
import functools
import importlib
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from benchmarks.markdown import markdown_table
from benchmarks.turns import Job, Patience, Ready, take_turns
from moe_jax.bench.output import end_on_ctrl_c, has_keys, output_argument
from moe_jax.bench.results import OURS

PYTORCH = "transformers-grouped-mm"
# Each module has a `Trainer`: a contender that has `start` and `peak_bytes` in place of `measure`.
_MODULES = {OURS: "benchmarks.granite_flax", PYTORCH: "benchmarks.peers.granite_torch"}
_SPANS, _STEPS_IN_A_SPAN = 5, 4
EMBEDDING, RESIDUAL, LOGITS = 12, 0.22, 1 / 6  # Granite's own multipliers.


class Sizes(NamedTuple):
    layers: int = 24
    hidden: int = 1024
    intermediate: int = 512
    experts: int = 32
    top_k: int = 8
    heads: int = 16
    kv_heads: int = 8
    vocab: int = 49152
    batch: int = 4
    length: int = 2048


TINY = Sizes(1, 32, 16, 4, 2, heads=2, kv_heads=1, vocab=64, batch=2, length=8)


class Timing(NamedTuple):
    """Every step sees the same batch, so the last loss must be below the first."""

    microseconds: float
    peak_bytes: int | None
    first_loss: float
    last_loss: float
    failure: str | None = None


def time_steps(step: Callable[[], Any], peak_bytes: Callable[[], int | None]) -> Timing:
    """`step` updates the model, and gives the loss without waiting for the device."""
    first, spans = float(step()), []
    for _ in range(_SPANS):
        began = time.perf_counter()
        last = float([step() for _ in range(_STEPS_IN_A_SPAN)][-1])
        spans.append(time.perf_counter() - began)
    if not last < first:
        raise ArithmeticError(f"the loss went from {first} to {last}")
    return Timing(1e6 * statistics.median(spans) / _STEPS_IN_A_SPAN, peak_bytes(), first, last)


def _contender(name: str) -> Any:
    trainer = importlib.import_module(_MODULES[name]).Trainer()
    trainer.measure = lambda sizes: time_steps(trainer.start(sizes), trainer.peak_bytes)
    return trainer


def _cells(found: dict[str, Any], ours: dict[str, Any]) -> list[str]:
    if found["failure"]:
        return [" ".join(found["failure"].split()), "–", "–", "–"]
    return [
        f"{found['microseconds'] / 1e3:.1f}",
        "–" if ours["failure"] else f"{found['microseconds'] / ours['microseconds']:.2f}",
        "–" if found["peak_bytes"] is None else f"{found['peak_bytes'] / 1e9:.1f}",
        f"{found['first_loss']:.3f} to {found['last_loss']:.3f}",
    ]


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--alone", action="store_true", help="leave PyTorch out")
    add("--tiny", action="store_true", help="a model small enough for a CPU")
    add("--wait", action="store_true", help="once compiled, say so and wait for a line on stdin")
    output = output_argument(has_keys("devices", "versions", "sizes", "steps"))
    add("--out", type=output, help="a JSON file, saved after each side")
    args = parser.parse_args(argv)

    sizes, names = TINY if args.tiny else Sizes(), [OURS] if args.alone else [OURS, PYTORCH]
    jobs = [Job(name, functools.partial(_contender, name), [sizes]) for name in names]
    devices, versions, steps = {}, {}, {}
    document = {"devices": devices, "versions": versions, "sizes": sizes._asdict(), "steps": steps}
    for count, event in enumerate(take_turns(jobs, Patience(measuring=120)), 1):
        if isinstance(event, Ready):
            devices[event.name] = event.device
            versions |= event.versions
        else:
            steps[event.name] = event.measurement._asdict()
            if args.out:
                args.out.save(document, finished=len(steps) == len(jobs))
        if args.wait and count == len(jobs):  # Each has compiled by now, or failed to.
            print("compiled", flush=True)
            sys.stdin.readline()

    rows = [[name, *_cells(steps[name], steps[OURS])] for name in names]
    print(markdown_table(["Trainer", "Step, ms", "Over ours", "Peak memory, GB", "Loss"], rows))
    return int(any(found["failure"] for found in steps.values()))


if __name__ == "__main__":
    end_on_ctrl_c()
    sys.exit(main())
