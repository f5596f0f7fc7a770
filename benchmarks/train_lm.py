"""Train a small byte-level MoE language model on each backend, and compare the loss curves.

    python -m benchmarks.train_lm --backends mosaic xla --out train_lm.json

Every run sees the same batches of this repository's text. Each backend starts from the weights of
two seeds. Backends agree if their curves are closer than one backend's are from seed to seed.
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

_SEEDS = (0, 1)


def loss_curves(
    backends: Sequence[str], steps: int, batch_size: int
) -> dict[str, Float[np.ndarray, "seeds steps"]]:
    batches = lm.batches_of(lm.TRAINING_TEXT, steps, batch_size)
    programs = lm.compiled_for_each([lm.Settings(name) for name in backends], lm.train, batches)
    return {
        backend: np.stack([train(lm.initial_state(seed), batches)[1] for seed in _SEEDS])
        for backend, train in zip(backends, programs, strict=True)
    }


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--backends", nargs="+", default=["mosaic", "xla"], help="default: mosaic xla")
    add("--steps", type=positive, default=300, help="default: %(default)s")
    add("--batch", type=positive, default=16, help="sequences in a step (default: %(default)s)")
    output = output_argument(has_keys("device", "versions", "batch", "seeds", "losses"))
    add("--out", type=output, help="a JSON file for the curves")
    args = parser.parse_args(argv)

    try:
        curves = loss_curves(args.backends, args.steps, args.batch)
    except ValueError as error:
        parser.error(str(error))
    baseline = args.backends[-1]
    noise = np.abs(curves[baseline][0] - curves[baseline][1]).mean()
    gaps = {name: np.abs(curve - curves[baseline]).mean() for name, curve in curves.items()}

    rows = []
    for name, curve in curves.items():
        last = curve[:, -max(1, args.steps // 10) :].mean(1)
        rows.append([name, *(f"{loss:.4f}" for loss in (curve[0, 0], *last, gaps[name]))])
    header = ["Backend", "First loss", *(f"Last tenth, seed {seed}" for seed in _SEEDS)]
    print(markdown_table([*header, f"Mean distance from {baseline}"], rows))
    print(f"\nThe mean distance between the seeds' curves on {baseline} is {noise:.4f}.")
    if args.out:
        losses = {name: curve.astype(float).round(4).tolist() for name, curve in curves.items()}
        machine = {"device": jax.devices()[0].device_kind, "versions": versions("flax")}
        document = {**machine, "batch": args.batch, "seeds": _SEEDS, "losses": losses}
        args.out.save(document, indent=None)
    return int(not all(gap <= noise for gap in gaps.values()))


if __name__ == "__main__":
    end_on_ctrl_c()
    sys.exit(main())
