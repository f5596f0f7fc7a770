"""Weights split over FSDP, tensor and several expert axes: what is held, sent and kept."""

import collections
import functools
import re

import jax
import pytest
from jax.sharding import PartitionSpec as P

from moe_jax import expert_parallel, fused_moe
from moe_jax.parallel import Normal
from tests.layers import assert_close, random_layer
from tests.parallel.meshes import (
    AUTO,
    CUBE,
    EXACT,
    EXPLICIT,
    FSDP,
    awkward_layer,
    collectives,
    lay_out,
    make_mesh,
    on_mesh,
    on_one_device,
    share_held,
)
from tests.stand_in import STAND_IN


@pytest.mark.parametrize(
    ("kind", "sizes", "axes", "options"),
    [
        (AUTO, {"fsdp": 8}, FSDP, {"backend": "xla"}),
        (EXPLICIT, {"fsdp": 2, "expert": 4}, FSDP, {"backend": STAND_IN}),
        (AUTO, CUBE, FSDP, {"dispatch": "prefill"}),
        (EXPLICIT, {"expert": 4, "context": 2}, {"axis": ("context", "expert")}, {}),
        (AUTO, {"tensor": 8}, {"axis": None}, {"backend": STAND_IN}),
    ],
    ids=["fsdp", "fsdp x expert", "fsdp x expert x tensor", "two expert axes", "tensor"],
)
def test_each_device_holds_an_eighth_and_the_answers_are_one_devices(kind, sizes, axes, options):
    mesh, layer = make_mesh(kind, **sizes), awkward_layer(64, inner=256)
    placed = lay_out(layer, mesh, **axes)
    compiled = on_mesh(mesh, **axes, **{"backend": "reference"} | options).lower(placed).compile()

    actual = compiled(placed)

    assert_close(actual, on_one_device()(layer), EXACT)
    w13, w2 = placed.experts.w13, placed.experts.w2
    assert share_held([w13, w2]) == share_held([actual["w13"], actual["w2"]]) == 1 / 8
    expected = []
    for shard in (w13.size // 8, w2.size // 8) if "fsdp" in sizes else ():
        expected += [("all-gather", "f32", shard * sizes["fsdp"])] * 2
        expected += [("reduce-scatter", "f32", shard)]
    assert collectives(compiled, smallest=w2.size // 8) == sorted(expected)


def loss_of(run, layer):
    return lambda x, experts: (run(x, layer.routing, experts).astype("float32") ** 2).sum()


def mixed_precision():
    layer = random_layer(16, 24, 256, 8)
    return layer._replace(x=layer.x.astype("bfloat16"))


def lowered_collectives(function, *arguments):
    """(kind, dtype, shape) as JAX writes them: on a CPU, XLA then widens those of 16 bits."""
    text = jax.jit(function).lower(*arguments).as_text()
    kinds = "all_gather|all_reduce|reduce_scatter|all_to_all"
    found = re.findall(rf'"stablehlo\.({kinds})".*?-> tensor<([\dx]*)(\w+)>', text, re.DOTALL)
    return [(kind, dtype, shape) for kind, shape, dtype in found]


@pytest.mark.parametrize("call", ["fsdp_axis", "split by the caller", "fused_moe"])
def test_weights_are_cast_then_gathered_for_each_pass_and_summed_in_float32(call):
    mesh, layer = make_mesh(data=2, fsdp=4), mixed_precision()
    x, _, experts = lay_out(layer, mesh, axis=None, **FSDP)
    run = {
        "fsdp_axis": functools.partial(expert_parallel, mesh=mesh, axis=None, **FSDP),
        "split by the caller": functools.partial(expert_parallel, mesh=mesh, axis=None),
        "fused_moe": fused_moe,
    }[call]
    loss = loss_of(functools.partial(run, backend=STAND_IN), layer)

    with jax.set_mesh(mesh):
        found = lowered_collectives(jax.grad(loss, (0, 1)), x, experts)
        kept = jax.tree.leaves(jax.eval_shape(lambda *a: jax.vjp(loss, *a)[1], x, experts))

    assert collections.Counter(found) == {
        ("all_gather", "bf16", "8x2x256x24x"): 2,
        ("all_gather", "bf16", "8x24x256x"): 2,
        ("reduce_scatter", "f32", "2x2x256x24x"): 1,
        ("reduce_scatter", "f32", "2x24x256x"): 1,
        ("all_reduce", "f32", "2x2x256x24x"): 1,
        ("all_reduce", "f32", "2x24x256x"): 1,
    }
    # Over all devices, the cast shards and the activations come to less than the parameters.
    assert sum(a.size * a.dtype.itemsize for a in kept) < 3 * layer.experts.w2.nbytes


@pytest.mark.parametrize("backend", ["xla", STAND_IN])
def test_a_checkpoint_around_the_layer_adds_no_gather(backend):
    mesh, layer = make_mesh(AUTO, fsdp=2, expert=4), mixed_precision()
    run = functools.partial(expert_parallel, mesh=mesh, backend=backend, **FSDP)
    step = jax.value_and_grad(jax.checkpoint(loss_of(run, layer)), (0, 1))
    found = lowered_collectives(step, *layer[::2])
    assert sum(kind == "all_gather" for kind, *_ in found) == 2 * 2


def test_under_a_scheme_only_the_codes_and_their_scales_are_gathered():
    mesh, layer = make_mesh(AUTO, fsdp=2, expert=4), mixed_precision()
    run = functools.partial(expert_parallel, mesh=mesh, scheme="int8_w8a16", **FSDP)
    found = lowered_collectives(jax.grad(loss_of(run, layer), 1), *layer[::2])
    gathered = [(dtype, shape) for kind, dtype, shape in found if kind == "all_gather"]
    # Both matrices in both passes: words of packed codes, and a scale for each row.
    assert collections.Counter(dtype for dtype, _ in gathered) == {"ui32": 4, "f32": 4}
    assert {shape for dtype, shape in gathered if dtype == "f32"} == {"2x2x1x256x", "2x1x24x"}
    assert {dtype for kind, dtype, _ in found if kind == "reduce_scatter"} == {"f32"}


def test_on_automatic_axes_the_compiler_gathers_weights_after_their_cast():
    mesh, layer = make_mesh(AUTO, fsdp=8), mixed_precision()
    x, _, experts = lay_out(layer._replace(x=layer.x.astype("float16")), mesh, **FSDP)
    loss = loss_of(functools.partial(fused_moe, backend="reference"), layer)
    compiled = jax.jit(jax.value_and_grad(loss, (0, 1))).lower(x, experts).compile()
    assert {c.dtype for c in collectives(compiled) if c.kind == "all-gather"} == {"f16"}


def test_gradients_of_weights_that_are_not_split_are_summed_in_float32():
    mesh, layer = make_mesh(AUTO, data=8), mixed_precision()
    with jax.set_mesh(mesh):
        found = lowered_collectives(jax.grad(loss_of(fused_moe, layer), 1), *layer[::2])
    assert sorted(found) == [
        ("all_reduce", "f32", "8x24x256x"),
        ("all_reduce", "f32", "8x2x256x24x"),
    ]


def test_forward_mode_passes_through_the_gather():
    mesh, layer = make_mesh(fsdp=2), random_layer(8)
    x, routing, experts = lay_out(layer, mesh, **FSDP)

    @jax.jit
    def change(x, routing, experts):
        run = functools.partial(fused_moe, x, routing, backend="reference")
        return jax.jvp(run, (experts,), (experts,))

    assert_close(change(x, routing, experts), change(*layer), EXACT)


@pytest.mark.parametrize(
    ("dispatch", "axes"),
    [
        ("standard", {}),
        ("prefill", FSDP),
        ("all_gather", {}),
        (Normal(fp8=True), {"axis": ("fsdp", "expert")}),
    ],
    ids=str,
)
def test_a_policy_can_keep_the_exchanges_from_being_repeated(dispatch, axes):
    mesh, layer = make_mesh(AUTO, fsdp=2, expert=4), random_layer(256, experts=8)
    run = functools.partial(expert_parallel, mesh=mesh, dispatch=dispatch, backend=STAND_IN, **axes)

    def exchanges(remat):
        loss = remat(lambda x, weights: loss_of(run, with_weights(weights))(x, layer.experts))
        found = lowered_collectives(
            jax.value_and_grad(loss, (0, 1)), layer.x, layer.routing.weights
        )
        return sum(
            kind in ("all_to_all", "all_reduce") or shape.count("x") < 3 for kind, _, shape in found
        )

    def with_weights(weights):
        return layer._replace(routing=type(layer.routing)(layer.routing.ids, weights))

    names = jax.checkpoint_policies.save_only_these_names("moe_dispatch", "moe_combine")
    spared = exchanges(functools.partial(jax.checkpoint, policy=names))
    assert exchanges(lambda loss: loss) == spared < exchanges(jax.checkpoint)


def test_with_no_expert_axis_a_capacity_still_counts():
    layer, mesh = random_layer(16, experts=4), make_mesh(data=2)
    options = {"axis": None, "dispatch": Normal(capacity=20), "backend": "reference"}
    _, aux = expert_parallel(*layer, mesh=mesh, return_aux=True, **options)
    assert aux.dropped == 2 * (8 * 3 - 20)


@pytest.mark.parametrize(
    ("experts", "hidden", "spec"),
    [(8, 24, P("fsdp", None, None)), (5, 24, P(None, "fsdp", None)), (5, 5, P(None, None, "fsdp"))],
)
def test_fsdp_splits_the_first_of_e_h_and_i_that_divides(experts, hidden, spec):
    layer = random_layer(16, hidden, experts=experts, bias=True)
    placed = lay_out(layer, make_mesh(fsdp=8), **FSDP).experts
    assert placed.w2.sharding.spec == spec and share_held([placed.w13, placed.w2]) == 1 / 8
