"""Draw the loss curves that `benchmarks.train_schemes` saved.

python -m benchmarks.loss_chart benchmarks/results/train_schemes.json --out docs/losses.svg
"""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from jaxtyping import Float
from matplotlib.figure import Figure

from benchmarks.chart import save
from moe_jax.bench.options import path_argument

_POINTS = 50  # Of a curve. Each is the mean of the steps since the one before.


def draw(curves: dict[str, Float[np.ndarray, "seeds steps"]]) -> Figure:
    """The curves would hide each other, so a second panel has their distances from bf16's."""
    figure = Figure(figsize=(10, 3.4), layout="constrained")
    whole, apart = figure.subplots(1, 2, sharex=True)
    steps = np.arange(curves["bf16"].shape[1])
    windows = np.array_split(steps, min(_POINTS, len(steps)))
    ends = [window[-1] + 1 for window in windows]
    means = {name: np.stack([it[:, w].mean(1) for w in windows], 1) for name, it in curves.items()}
    plain = means["bf16"].mean(0)

    spread = means["bf16"].min(0) - plain, means["bf16"].max(0) - plain
    apart.fill_between(ends, *spread, color="0.85", label="the spread of bf16's seeds")
    for name, losses in means.items():
        whole.plot(ends, losses.mean(0), label=name)
        apart.plot(ends, losses.mean(0) - plain)
    whole.set(title="Training loss, the mean of the seeds", ylabel="nats a byte", xlabel="step")
    apart.set(title="The same, less bf16's", xlabel="step")
    for axes in (whole, apart):
        axes.legend(frameon=False)
        axes.spines[["top", "right"]].set_visible(False)
    return figure


def _curves_in(path: Path) -> dict[str, np.ndarray]:
    match json.loads(path.read_bytes()):
        case {"curves": {"bf16": _} as curves}:
            return {name: np.array(losses, float) for name, losses in curves.items()}
    raise ValueError(f"{path} holds no curves from benchmarks.train_schemes")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("file", type=path_argument)
    parser.add_argument("--out", type=path_argument, required=True, help="an .svg or .png file")
    args = parser.parse_args(argv)
    try:
        curves = _curves_in(args.file)
        save(lambda: draw(curves), args.out)
    except (OSError, ValueError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
