"""Experts that are split over a mesh stay split, and get the bits that one device gives."""

import contextlib
import functools

import jax
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding

from moe_jax import Experts, dequantize, quantize, quantized_array
from moe_jax.nn import QuantizedWeights
from tests.layers import normal

P = jax.P
E, H, I = 4, 128, 256  # noqa: E741
SPECS = Experts(P("expert", None, "tensor", "fsdp"), P("expert", "fsdp", "tensor"))
both_kinds = pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto], ids=str)


def mesh_of(kind):
    return jax.make_mesh((2, 2, 2), ("expert", "tensor", "fsdp"), (kind,) * 3)


def place(tree, specs, mesh):
    return jax.device_put(tree, jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs))


def make_experts(*stack, inner=I):
    return Experts(normal(0, (*stack, E, 2, inner, H)), normal(1, (*stack, E, H, inner)))


def ways(array):
    return array.size // array.addressable_shards[0].data.size


def assert_same_bits(actual, expected):
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), actual, expected)


@both_kinds
@pytest.mark.parametrize(
    ("scheme", "options", "is_jitted"),
    [
        ("fp8_tensor", {"input_scales": (1.0, 2.0)}, False),
        ("int8_block", {}, True),
        ("int4_w4a16", {"zero_points": True}, True),
        ("nvfp4", {}, False),
    ],
)
def test_every_conversion_leaves_the_experts_split(kind, scheme, options, is_jitted):
    def convert(experts):
        quantized = quantize(experts, scheme, **options)
        again = quantized_array(**quantized.w2.unpacked())
        return quantized, again, dequantize(quantized), quantized.w13.to_dense()

    mesh, experts = mesh_of(kind), make_experts()
    run = jax.jit(convert) if is_jitted else convert

    with jax.set_mesh(mesh) if is_jitted else contextlib.nullcontext():
        quantized, again, plain, w13 = results = run(place(experts, SPECS, mesh))

    assert_same_bits(results, run(experts))
    large = quantized.w13.data, quantized.w2.data, again.data, plain.w13, plain.w2, w13
    assert [ways(array) for array in large] == [8] * len(large)
    assert all(ways(leaf) >= 2 for leaf in jax.tree.leaves(results))


@both_kinds
def test_no_device_gathers_the_experts_on_the_way(kind):
    mesh = mesh_of(kind)
    round_trip = jax.jit(lambda experts: dequantize(quantize(experts, "mxfp4")))
    program = round_trip.lower(place(make_experts(), SPECS, mesh)).compile().as_text()
    assert "all-gather" not in program


@both_kinds
def test_a_stack_of_layers_with_joined_rows_and_partial_tiles(kind):
    mesh, experts = mesh_of(kind), make_experts(2, inner=40)
    joined = Experts(experts.w13.reshape(2, E, 80, H), experts.w2, normal(2, (2, E, 80)))
    rows = P(None, "expert", "tensor")
    specs = Experts(rows, P(None, "expert", None, "tensor"), rows)
    convert = jax.jit(jax.vmap(functools.partial(quantize, scheme="int4_w4a16")))

    quantized = convert(place(joined, specs, mesh))

    assert_same_bits(quantized, convert(joined))
    assert min(map(ways, jax.tree.leaves(quantized))) >= 2


def test_a_second_eager_call_compiles_nothing(caplog):
    experts = place(make_experts(), SPECS, mesh_of(AxisType.Explicit))

    def convert():
        quantized = quantize(experts, "nvfp4")
        return dequantize(quantized), quantized_array(**quantized.w2.unpacked()).to_dense()

    convert()
    with jax.log_compiles():
        convert()
        assert not caplog.records
        jax.jit(lambda: 0)()
        assert caplog.records


@both_kinds
def test_flax_describes_a_quantised_variable_on_a_mesh(kind):
    def make():
        return nnx.List([QuantizedWeights(quantize(make_experts(), "mxfp4").w2)])

    with jax.set_mesh(mesh_of(kind)):
        abstract = nnx.eval_shape(make)[0].get_value()

    assert (abstract.scheme, abstract.shape) == ("mxfp4", (E, H, I))
