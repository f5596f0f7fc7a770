"""Time `grouped_matmul` beside `lax.ragged_dot`, on the product that opens an MoE layer.

    python -m benchmarks.grouped_matmul --out grouped_matmul.json

The product is [T·k, H] by [E, H, 2I], with the group sizes of the case's routing. `--backward`
adds the gradients of both sides.
"""

import argparse
import functools
import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PyTree

import moe_jax
from benchmarks.markdown import markdown_table
from moe_jax.bench.cases import SHAPES, TOLERANCE, Case
from moe_jax.bench.choices import choices
from moe_jax.bench.layer import RAGGED_DOT, normal
from moe_jax.bench.options import add_case_options, chosen_cases
from moe_jax.bench.output import end_on_ctrl_c, output_argument
from moe_jax.bench.results import OURS, Measurement, Results, is_results, versions
from moe_jax.bench.timing import seconds_for
from moe_jax.bench.trial import Work, compile_all, measure

Product = Callable[[Array, Array, Array], Array]

# `lax.ragged_dot` needs E times the memory, which rules out most larger cases.
_SHAPES = (SHAPES["mixtral"], SHAPES["qwen3-30b"])
_TOKENS = (1024, 8192)


class Batch(NamedTuple):
    lhs: Float[Array, "M K"]
    sizes: Int[Array, " G"]
    d_out: Float[Array, "M N"] | None


def _rhs(case: Case) -> Float[Array, "G K N"]:
    _, hidden, inner, count, _ = case.shape
    return normal(0, (count, hidden, 2 * inner), case.scheme, fan_in=hidden)


def _batches(case: Case) -> list[Batch]:
    _, hidden, inner, count, _ = case.shape
    lhs = normal(1, (case.rotations, case.slots, hidden), case.scheme)
    d_out = normal(2, (case.slots, 2 * inner), case.scheme) if case.backward else None
    sizes = [np.bincount(ids.ravel(), minlength=count) for ids in choices(case)[0]]
    return [Batch(lhs[i], jnp.asarray(sizes[i]), d_out) for i in range(case.rotations)]


def _step(product: Product, rhs: Array, batch: Batch) -> PyTree:
    if batch.d_out is None:
        return product(batch.lhs, rhs, batch.sizes)
    out, pull_back = jax.vjp(lambda lhs, rhs: product(lhs, rhs, batch.sizes), batch.lhs, rhs)
    return out, pull_back(batch.d_out)


def _work(case: Case, product: Product, config: str) -> Work:
    reference = functools.partial(moe_jax.grouped_matmul, backend="reference")
    steps = (functools.partial(_step, function) for function in (product, reference))
    return Work(
        functools.partial(_rhs, case),
        functools.partial(_batches, case),
        *steps,
        TOLERANCE[case.scheme],
        config,
        seconds_for(case.tokens),
    )


def _cells(case: Case, found: Measurement) -> list[str]:
    if found.microseconds is None:
        return [" ".join(str(found.failure).split()), "–"]
    flops = case.flops * 2 / 3  # The first product's share of the layer's work.
    return [f"{found.microseconds:.1f}", f"{flops / found.microseconds / 1e6:.1f}"]


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add_case_options(parser)
    parser.add_argument("--backend", default="auto", help="default: %(default)s")
    parser.add_argument(
        "--out", type=output_argument(is_results), help="a JSON file, saved after each case"
    )
    args = parser.parse_args(argv)

    cases = chosen_cases(args, ["bf16"], _SHAPES, _TOKENS)
    products = {
        OURS: (functools.partial(moe_jax.grouped_matmul, backend=args.backend), args.backend),
        RAGGED_DOT: (jax.lax.ragged_dot, RAGGED_DOT),
    }
    works = {(name, case): _work(case, *products[name]) for name in products for case in cases}
    results = Results(jax.devices()[0].device_kind, versions())
    for key, trial in compile_all(works).items():
        results.measurements[key] = measure(trial)
        if args.out:
            args.out.save(results.document(), finished=len(results.measurements) == len(works))

    rows = []
    for case in cases:
        ours, theirs = (_cells(case, results.measurements[name, case]) for name in products)
        rows.append([case.shape.name, str(case.slots), *ours, *theirs])
    header = ["Shape", "Rows", "grouped_matmul, µs", "TFLOP/s", "lax.ragged_dot, µs", "TFLOP/s"]
    print(markdown_table(header, rows))
    return int(any(results.measurements[OURS, case].failure for case in cases))


if __name__ == "__main__":
    end_on_ctrl_c()
    sys.exit(main())
