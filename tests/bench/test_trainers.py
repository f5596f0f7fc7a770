"""The trainers' jobs run, and do the work that their names say."""

import jax
import jax.numpy as jnp

from benchmarks import trainers
from benchmarks.trainer_jobs import MICRO_BATCHES
from moe_jax import LoRA
from moe_jax.bench.cases import Case, parse_shape
from moe_jax.bench.trial import relative_error
from tests.layers import assert_close

SHAPE = parse_shape("16x8x4x2")


def outputs_of(name):
    work = trainers.work_of((name, 8192), Case(SHAPE, 6, backward=True))
    return jax.jit(lambda: work.step(work.weights(), work.batches()[0]))()


def test_the_scan_and_the_unrolled_layers_give_the_same():
    (y, (dx, _, stack)), (expected, (expected_dx, _, layers)) = map(
        outputs_of, ["scan, training", "unrolled, training"]
    )
    assert_close((y, dx), (expected, expected_dx), 2e-2)
    assert_close(stack, jax.tree.map(lambda *arrays: jnp.stack(arrays), *layers), 3e-2)


def test_the_sums_are_those_of_the_micro_batches():
    def each(batch):
        work = trainers.work_of(("Flax, float32 parameters", 8192), Case(SHAPE, 6, backward=True))
        xs = jnp.stack([jnp.roll(batch.x, shift, axis=1) for shift in range(MICRO_BATCHES)])
        step = lambda x: work.step(work.weights(), batch._replace(x=x))[1][0]  # noqa: E731
        return jax.tree.map(lambda grads: grads.sum(0), jax.lax.map(step, xs))

    batch = trainers.work_of(("bare, training", 8192), Case(SHAPE, 6, backward=True)).batches()[0]
    assert_close(outputs_of("Flax, float32 sums of micro-batches")[1], jax.jit(each)(batch), 1e-2)


def test_micro_batches_in_fp8_differ_by_its_rounding():
    plain, rounded = (
        outputs_of(name)[1]["w2"]
        for name in ("Flax, float32 sums of micro-batches", "micro-batches in fp8_block")
    )
    assert 0.01 < relative_error(rounded, plain) < 0.1


def test_only_the_factors_are_trained_and_every_token_takes_an_adapter():
    def outputs(name, tokens, backward):
        work = trainers.work_of((name, tokens), Case(SHAPE, 64, backward=backward))
        return jax.jit(lambda: work.step(work.weights(), work.batches()[0]))()

    _, (_, _, dlora) = outputs("LoRA on int4_w4a16", 8192, True)
    assert type(dlora) is LoRA and all(factor.any() for factor in jax.tree.leaves(dlora))
    plain, adapted = (outputs(f"{n}, forward", 16, False) for n in ("no adapter", "8 adapters"))
    assert (plain != adapted).any(axis=1).all()


def test_the_table_sets_each_job_against_its_own_base():
    times = {"bare, training": 100, "unrolled, training": 200, "mish, training": 110}
    times |= {"scan, training": 210, "Flax, bf16 parameters": None}
    rows = [
        {"job": job, "tokens": 8192, "shape": "s", "microseconds": t} for job, t in times.items()
    ]
    cells = [line.split(" | ")[-1] for line in trainers.table(rows).splitlines()[2:]]
    assert cells == ["100 |", "200 |", "110 (1.10) |", "210 (1.05) |", "failed |"]
