"""Train the small language model through each scheme's rounding, and serve it in that scheme.

    python -m benchmarks.train_schemes --out train_schemes.json

The model trained in bf16 is served in every scheme too, rounded afterwards. Losses are in nats a
byte, on text that training has not seen. The status is 1 unless fp8's mean over the seeds is within
their spread of bf16's, and training for any other scheme beats rounding afterwards.
"""

import argparse
import sys
from collections.abc import Sequence

import jax
import numpy as np
from jaxtyping import Float

from benchmarks import language_model as lm
from benchmarks.markdown import markdown_table
from moe_jax.bench.options import positive
from moe_jax.bench.output import end_on_ctrl_c, has_keys, output_argument
from moe_jax.bench.results import versions
from moe_jax.quant.schemes import SCHEMES
from moe_jax.quant.trained import FP8_BACKWARD

_UNSEEN_BATCHES = 64

Curves = dict[str, Float[np.ndarray, "seeds steps"]]
Served = dict[tuple[str, str], Float[np.ndarray, " seeds"]]  # By what it is trained and served in.


def measure(
    backend: str, schemes: Sequence[str], steps: int, batch: int, seeds: int
) -> tuple[Curves, Served]:
    seen = lm.batches_of(lm.TRAINING_TEXT, steps, batch)
    unseen = lm.batches_of(lm.UNSEEN_TEXT, min(steps, _UNSEEN_BATCHES), batch)
    settings = [lm.Settings(backend, scheme) for scheme in (None, *schemes)]
    trainers = lm.compiled_for_each(settings, lm.train, seen)
    servers = lm.compiled_for_each(settings, lm.served_loss, unseen)

    curves, states, served = {}, {}, {}
    for name, train, serve in zip(("bf16", *schemes), trainers, servers, strict=True):
        runs = [train(lm.initial_state(seed), seen) for seed in range(seeds)]
        states[name], curves[name] = [it[0] for it in runs], np.stack([it[1] for it in runs])
        for trained in dict.fromkeys(("bf16", name)):
            served[trained, name] = np.array([serve(state, unseen) for state in states[trained]])
    return curves, served


def holds(scheme: str, served: Served) -> bool:
    loss, plain = served[scheme, scheme].mean(), served["bf16", "bf16"]
    if scheme in FP8_BACKWARD:
        return bool(abs(loss - plain.mean()) <= np.ptp(plain))
    return bool(loss < served["bf16", scheme].mean())


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add, usual = parser.add_argument, [*FP8_BACKWARD, "int4_w4a16"]
    add("--schemes", nargs="+", choices=SCHEMES, default=usual, help="default: %(default)s")
    add("--backend", default="auto", help="default: %(default)s")
    add("--steps", type=positive, default=1000, help="default: %(default)s")
    add("--seeds", type=positive, default=3, help="runs of each (default: %(default)s)")
    # With fewer than 32, an expert has too few rows for `mosaic` to sum its gradient in fp8.
    add("--batch", type=positive, default=32, help="sequences in a step (default: %(default)s)")
    output = output_argument(has_keys("device", "versions", "curves", "served"))
    add("--out", type=output, help="a JSON file for the curves and the losses")
    args = parser.parse_args(argv)

    try:
        curves, served = measure(args.backend, args.schemes, args.steps, args.batch, args.seeds)
    except ValueError as error:
        parser.error(str(error))
    rows = [[*key, *(f"{loss:.4f}" for loss in (*it, it.mean()))] for key, it in served.items()]
    header = ["Trained in", "Served in", *(f"Seed {seed}" for seed in range(args.seeds)), "Mean"]
    print(markdown_table(header, rows))
    if args.out:
        document = {
            "device": jax.devices()[0].device_kind,
            "versions": versions("flax"),
            "curves": {name: it.astype(float).round(4).tolist() for name, it in curves.items()},
            "served": [[*key, it.astype(float).round(4).tolist()] for key, it in served.items()],
        }
        args.out.save(document, indent=None)
    return int(not all(holds(scheme, served) for scheme in args.schemes))


if __name__ == "__main__":
    end_on_ctrl_c()
    sys.exit(main())
