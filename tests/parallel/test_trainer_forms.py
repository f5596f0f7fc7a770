"""A trainer's weights on a mesh, as they lie: either layout, pairs, casts and stacks."""

import functools
import math
import re

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from moe_jax import expert_parallel, fused_moe
from moe_jax.experts import Prepared, map_matrices
from moe_jax.parallel import Placement, move_experts, sum_copies
from tests.layers import TOLERANCE, assert_close, experts_in_form, in_form, random_layer
from tests.parallel.meshes import (
    AUTO,
    CUBE,
    EXACT,
    EXPLICIT,
    FSDP,
    awkward_layer,
    lay_out,
    make_mesh,
    needs_mosaic,
    on_mesh,
    on_one_device,
    output_and_gradients,
    share_held,
)
from tests.stand_in import STAND_IN


def as_given(layer, form):
    return layer._replace(experts=experts_in_form(layer.experts, form))


@pytest.mark.parametrize(
    ("dispatch", "form", "kind", "sizes"),
    [
        ("standard", "in_out parts", EXPLICIT, CUBE),
        ("normal", "in_out pair", AUTO, CUBE),
        ("prefill", "in_out", EXPLICIT, {"fsdp": 4, "expert": 2}),
        ("low_latency", "pair", EXPLICIT, CUBE),
        ("all_gather", "in_out", AUTO, {"fsdp": 2, "expert": 4}),
    ],
)
def test_gradients_come_back_in_the_weights_form_and_split(dispatch, form, kind, sizes):
    mesh, layer, own = make_mesh(kind, **sizes), awkward_layer(), {"activation": jax.nn.mish}
    step = on_mesh(mesh, dispatch=dispatch, backend="reference", **FSDP, **own)

    actual = step(lay_out(as_given(layer, form), mesh, **FSDP))

    assert_close(actual, in_form(jax.device_get(on_one_device(**own)(layer)), form), EXACT)
    assert share_held([actual["w13"], actual["w2"]]) == 1 / 8


@pytest.mark.parametrize(("kind", "dispatch"), [(EXPLICIT, "normal"), (AUTO, "prefill")])
def test_prepared_weights_compute_with_the_copy_and_train_the_master(kind, dispatch):
    mesh, layer = make_mesh(kind, **CUBE), awkward_layer()

    def run(x, routing, experts):  # A master that is used in place of its copy gives no answer.
        stale = map_matrices(lambda w: Prepared(w + 9, w.astype("float16")), experts)
        options = {"mesh": mesh, "dispatch": dispatch, "backend": STAND_IN, **FSDP}
        return expert_parallel(x.astype("float16"), routing, stale, **options)

    placed = lay_out(as_given(layer, "in_out pair"), mesh, **FSDP)
    actual = jax.jit(functools.partial(output_and_gradients, run))(placed)

    expected = in_form(jax.device_get(on_one_device()(layer)), "in_out pair")
    assert_close(actual, expected, TOLERANCE["float16"])
    assert share_held([actual["w13"], actual["w2"]]) == 1 / 8


@needs_mosaic
def test_the_kernels_get_the_weights_with_no_transposed_or_joined_copy():
    mesh, layer = make_mesh(**CUBE), random_layer(16, 256, 256, 8, 2)
    layer = as_given(layer._replace(x=layer.x.astype("bfloat16")), "in_out pair")
    step = on_mesh(mesh, backend="mosaic", activation=jax.nn.mish, **FSDP)

    text = step.trace(lay_out(layer, mesh, **FSDP)).lower(lowering_platforms=("cuda",)).as_text()

    moved = re.findall(r"stablehlo\.(?:transpose|concatenate).*-> tensor<([\dx]+)x\w+>", text)
    sizes = [math.prod(map(int, shape.split("x"))) for shape in moved]
    assert "mosaic_gpu" in text and max(sizes, default=0) < layer.experts.w2.size // 8


def test_placed_experts_keep_their_form():
    mesh, placement = make_mesh(**CUBE), Placement.initial(4, spare=2)
    layer = as_given(random_layer(8, experts=4, bias=True), "in_out pair")

    physical = move_experts(lay_out(layer, mesh, **FSDP).experts, None, placement, mesh=mesh)
    sums = sum_copies(physical, placement, mesh=mesh)

    times = np.float32([2, 2, 1, 1])
    assert_close(sums, jax.tree.map(lambda a: (a.T * times).T[np.arange(6) % 4], layer.experts), 0)
    assert share_held([sums.w13, sums.w2]) == 1 / 8


@pytest.mark.parametrize(
    ("kind", "sizes", "axes"),
    [
        (EXPLICIT, {"data": 8}, None),
        (AUTO, {"data": 8}, None),
        (AUTO, {"data": 2, "expert": 4}, {}),
        (EXPLICIT, CUBE, FSDP),
    ],
)
def test_a_scan_saves_no_second_stack_of_the_weights(kind, sizes, axes):
    mesh, layer = make_mesh(kind, **sizes), random_layer(256, 24, 40, 8, dtype="bfloat16")
    x, routing, experts = lay_out(layer, mesh, **{"axis": None} if axes is None else axes)
    run = fused_moe if axes is None else functools.partial(expert_parallel, mesh=mesh, **axes)

    def stacked(array):
        sharding = NamedSharding(mesh, P(None, *array.sharding.spec))
        return jax.ShapeDtypeStruct((3, *array.shape), array.dtype, sharding=sharding)

    def loss(x, stack):
        def block(x, experts):
            return run(x, routing, experts, backend=STAND_IN), None

        return jax.lax.scan(block, x, stack)[0].sum()

    with jax.set_mesh(mesh):
        program = jax.make_jaxpr(jax.grad(loss, (0, 1)))(x, jax.tree.map(stacked, experts))

    forward = next(equation for equation in program.eqns if equation.primitive.name == "scan")
    saved = [variable.aval.shape for variable in forward.outvars]
    assert len(saved) > 2 and not [shape for shape in saved if 24 in shape and {20, 40} & {*shape}]
