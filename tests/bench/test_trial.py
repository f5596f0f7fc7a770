import math
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from moe_jax.bench.cases import Case, parse_shape
from moe_jax.bench.layer import fused_moe_work
from moe_jax.bench.results import OUT_OF_MEMORY, describe
from moe_jax.bench.timing import SECONDS, microseconds, rotated, with_few_outputs
from moe_jax.bench.trial import Work, compile_all, measure


def draw_weights():
    return jnp.eye(8) + 1


def draw_batches():
    return [jnp.full((4, 8), value) for value in (1.0, 2.0, 3.0)]


def products(weights, x):
    return x @ weights, x.T @ x


def test_no_rotated_call_is_dropped_or_shares_work_on_the_weights():
    def step(weights, x):
        return x @ (weights @ weights)

    weights, batches = draw_weights(), draw_batches()
    program = jax.jit(rotated(step)).lower(weights, batches).compile()

    assert program.as_text().count(" dot(") == 2 * len(batches)
    np.testing.assert_allclose(program(weights, batches), [step(weights, x) for x in batches])


@pytest.mark.parametrize("seconds", [0.001, 0.06])
def test_timing_is_per_launch_and_lasts_long_enough(monkeypatch, seconds):
    done, launches = jnp.zeros(()), []
    monkeypatch.setattr(time, "perf_counter", lambda: sum(launches))

    def launch():
        launches.append(seconds * (50 if len(launches) in (0, 5) else 1))  # Warm-up; an outlier.
        return done

    assert microseconds(launch) == pytest.approx(seconds * 1e6)
    assert sum(launches[2:]) >= SECONDS


def test_only_right_answers_are_timed_and_a_failure_spares_the_rest():
    def scaled(factor):
        return lambda weights, x: (x @ weights, factor * (x.T @ x))

    def broken(weights, x):
        raise NotImplementedError("no such kernel")

    steps = {"broken": broken, "off": scaled(1.1), "nan": scaled(np.nan), "close": scaled(1.01)}
    draws = draw_weights, draw_batches
    trials = compile_all({key: Work(*draws, steps[key], products, 0.02, key) for key in steps})
    found = {key: measure(trial) for key, trial in trials.items()}

    assert found["broken"].failure == "NotImplementedError: no such kernel"
    assert "error 0.1 exceeds 0.02" in found["off"].failure
    assert "error inf exceeds" in found["nan"].failure
    assert [key for key in found if found[key].microseconds] == ["close"]
    assert found["close"].error == pytest.approx(0.01, rel=1e-3)


def test_cases_with_the_same_weights_share_the_program_that_draws_them():
    first, second = (fused_moe_work(Case(parse_shape("8x8x2x1"), n), "xla") for n in (1, 2))
    toy = Work(draw_weights, draw_batches, products, products, 0.02, "toy")

    trials = compile_all({"a": toy, "b": toy._replace(config="other")}, threads=1)

    assert first.weights is second.weights and first.batches is not second.batches
    assert trials["a"].result().weights is trials["b"].result().weights


def test_running_out_of_memory_is_told_from_other_failures():
    error = jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate")

    assert describe(error) == OUT_OF_MEMORY
    assert describe(ValueError("bad")) == "ValueError: bad"


def test_late_news_from_the_device_does_not_bias_the_time(monkeypatch):
    clock = {"device": 0.0}
    monkeypatch.setattr(time, "perf_counter", lambda: math.ceil(clock["device"] * 1e3) / 1e3)

    def launch():
        clock["device"] += 610e-6
        return jnp.zeros(())

    assert microseconds(launch) == pytest.approx(610, rel=0.025)


def test_a_rotation_with_few_outputs_still_makes_every_call():
    weights, batches = draw_weights(), draw_batches()
    program = (
        jax.jit(with_few_outputs(rotated(lambda w, x: x @ w))).lower(weights, batches).compile()
    )

    numbers, last = program(weights, batches)

    np.testing.assert_allclose(numbers, [9, 18])
    np.testing.assert_allclose(last, batches[-1] @ weights)
