"""How evenly `rebalance` spreads a real model's routing: the busiest rank's load over the mean.

    python -m benchmarks.dispatch_balance

Each layer gets a placement of its own, and its slots are dealt to the copies by `to_physical`.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

import jax
import numpy as np
from jaxtyping import Int

from benchmarks.markdown import markdown_table
from moe_jax.bench.choices import recording
from moe_jax.parallel import Placement, rebalance

_GRANITE = Path(__file__).parent / "data/granite_routing.npz"
_to_physical = jax.jit(Placement.to_physical)


def imbalance(placement: Placement, ids: Int[np.ndarray, "T k"], ranks: int) -> float:
    per_rank = len(placement.physical_to_logical) // ranks
    loads = np.bincount(np.ravel(_to_physical(placement, ids)) // per_rank, minlength=ranks)
    return loads.max() / loads.mean()


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--routing", default=_GRANITE, help="ids [layers, tokens, k]")
    parser.add_argument("--ranks", type=int, default=8, help="default: %(default)s")
    parser.add_argument("--spare", type=int, default=8, help="default: %(default)s")
    args = parser.parse_args(argv)
    try:
        layers = recording(args.routing).astype(np.int32)
    except ValueError as error:
        parser.error(str(error))
    experts, half = int(layers.max()) + 1, layers.shape[1] // 2

    def placed(counted: Int[np.ndarray, "T k"]) -> Placement:
        if not len(counted):
            return Placement.initial(experts)
        return rebalance(np.bincount(counted.ravel(), minlength=experts), args.ranks, args.spare)

    comparisons = [
        ("nothing (no rebalancing)", slice(0), "all", slice(None)),
        ("all", slice(None), "all", slice(None)),
        ("even tokens", slice(0, None, 2), "odd tokens", slice(1, None, 2)),
        ("first half", slice(half), "second half", slice(half, None)),
        ("nothing (no rebalancing)", slice(0), "second half", slice(half, None)),
    ]
    rows = []
    for counted_name, counted, run_name, run in comparisons:
        ratios = [imbalance(placed(ids[counted]), ids[run], args.ranks) for ids in layers]
        rows.append(
            [counted_name, run_name, *(f"{r:.3f}" for r in np.quantile(ratios, [0, 0.5, 1]))]
        )
    print(markdown_table(["Counted", "Run", "Best layer", "Median", "Worst layer"], rows))


if __name__ == "__main__":
    main()
