from pathlib import Path

import jax
import numpy as np
import pytest

from moe_jax import Experts, quantize
from moe_jax.bench.cases import SHAPES, Case, Shape, parse_shape
from moe_jax.bench.choices import choices
from moe_jax.bench.floor import floor_microseconds, weight_read_microseconds
from moe_jax.quant.schemes import SCHEMES

H100 = "NVIDIA H100 80GB HBM3"
GRANITE = Path(__file__).parents[2] / "benchmarks" / "data" / "granite_routing.npz"


def busiest_over_mean(routing):
    ids, _ = choices(Case(SHAPES["granite"], 2048, routing=routing))
    return np.mean([np.bincount(batch.ravel()).max() for batch in ids]) / (2048 * 8 / 32)


def test_a_shape_is_spelled_hidden_intermediate_experts_k():
    assert parse_shape("64x32x8x2") == Shape(
        "64x32x8x2", hidden=64, intermediate=32, experts=8, top_k=2
    )


@pytest.mark.parametrize("routing", ["uniform", "skewed", str(GRANITE)])
def test_each_rotation_has_its_own_valid_routing(routing):
    ids, weights = choices(Case(SHAPES["granite"], 5, routing=routing))

    assert ids.shape == weights.shape == (16, 5, 8)
    assert (ids.dtype, weights.dtype) == (np.int32, np.float32)
    assert ids.min() >= 0 and ids.max() < 32
    assert (np.diff(np.sort(ids), axis=-1) > 0).all()
    assert len({batch.tobytes() for batch in ids}) == 16
    np.testing.assert_allclose(weights.sum(-1), 1, rtol=1e-5)


def test_skewed_routing_is_about_as_uneven_as_a_real_models():
    assert busiest_over_mean("uniform") < 1.2
    assert busiest_over_mean("skewed") == pytest.approx(busiest_over_mean(str(GRANITE)), rel=0.15)


def test_a_recording_is_replayed_in_order_and_repeats_when_it_runs_out():
    ids, _ = choices(Case(SHAPES["granite"], 4096, routing=str(GRANITE)))

    np.testing.assert_array_equal(ids[0], np.tile(np.load(GRANITE)["ids"][3], (2, 1)))


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"other": np.zeros(3)}, "Cannot read routing"),
        ({"ids": np.zeros((4, 8), int)}, r"shape \(4, 8\)"),
        ({"ids": np.zeros((1, 4, 8))}, "float64 ids"),
        ({"ids": np.zeros((1, 4, 2), int)}, "k=2 .* k=8"),
        ({"ids": np.full((1, 4, 8), 32)}, "to 32, .* E=32"),
    ],
)
def test_a_recording_that_does_not_fit_is_refused(tmp_path, arrays, message):
    np.savez(tmp_path / "ids.npz", **arrays)

    with pytest.raises(ValueError, match=message):
        choices(Case(SHAPES["granite"], 4, routing=str(tmp_path / "ids.npz")))


def test_one_tokens_floor_is_the_time_to_read_its_own_experts():
    two_experts = 2 * 3 * 4096 * 14336 * 2

    floor = floor_microseconds(Case(SHAPES["mixtral"], 1), H100)

    assert floor == pytest.approx(two_experts / 3.0e6, rel=1e-3)


@pytest.mark.parametrize(("backward", "passes"), [(False, 1), (True, 3)])
def test_a_large_batchs_floor_is_its_arithmetic(backward, passes):
    flops = passes * 2 * (8192 * 2) * 3 * 4096 * 14336

    floor = floor_microseconds(Case(SHAPES["mixtral"], 8192, backward=backward), H100)

    assert floor == pytest.approx(flops / 717e6)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_weights_to_read_are_the_bytes_that_quantize_makes(scheme):
    shapes = (2, 2, 256, 384), (2, 384, 256)
    experts = Experts(*(jax.ShapeDtypeStruct(shape, "bfloat16") for shape in shapes))
    leaves = jax.tree.leaves(jax.eval_shape(lambda experts: quantize(experts, scheme), experts))

    time = weight_read_microseconds(Case(parse_shape("384x256x9x2"), 1, scheme), H100)

    assert time * 3.0e6 == pytest.approx(sum(leaf.size * leaf.dtype.itemsize for leaf in leaves))


@pytest.mark.parametrize(("dtype", "width"), [("bf16", 2), ("fp16", 2), ("fp32", 4)])
def test_floats_to_read_have_their_own_width(dtype, width):
    time = weight_read_microseconds(Case(parse_shape("384x256x9x2"), 1, dtype), H100)

    assert time * 3.0e6 == pytest.approx(2 * 3 * 384 * 256 * width)


@pytest.mark.parametrize(("scheme", "rate"), [("fp8_block", 1434e6), ("int4_w4a16", 717e6)])
def test_only_w8a8_gets_the_8_bit_rate(scheme, rate):
    floor = floor_microseconds(Case(SHAPES["mixtral"], 8192, scheme), H100)

    assert floor == pytest.approx(2 * (8192 * 2) * 3 * 4096 * 14336 / rate)


def test_there_is_no_floor_where_the_ceilings_are_unknown():
    assert floor_microseconds(Case(SHAPES["mixtral"], 1), "cpu") is None
    assert floor_microseconds(Case(SHAPES["mixtral"], 1, "fp32"), H100) is None
