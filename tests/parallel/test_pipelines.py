"""The layer as one stage of a pipeline: under a `vmap` or a `shard_map` over a mesh axis."""

import functools

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from moe_jax import expert_parallel, fused_moe
from tests.layers import assert_close
from tests.parallel.meshes import (
    AUTO,
    EXACT,
    EXPLICIT,
    awkward_layer,
    collectives,
    lay_out,
    make_mesh,
    output_and_gradients,
    share_held,
)
from tests.stand_in import STAND_IN

LAYER = awkward_layer(64, inner=128)
STAGES = jax.tree.map(lambda array: np.stack([array, array[::-1]]), LAYER)
REFERENCE = functools.partial(fused_moe, backend="reference")

by_vmap = functools.partial(jax.vmap, spmd_axis_name="stage")


def by_shard_map(run):
    def stage(*stacks):
        return run(*jax.tree.map(lambda stack: stack[0], stacks))[None]

    return jax.shard_map(stage, in_specs=P("stage"), out_specs=P("stage"), axis_names={"stage"})


def lay_out_stages(mesh, **axes):
    def stacked(stack, one):
        return jax.device_put(stack, NamedSharding(mesh, P("stage", *one.sharding.spec)))

    return jax.tree.map(stacked, STAGES, lay_out(LAYER, mesh, P(mesh.axis_names[1:]), **axes))


@functools.cache
def expected():
    return jax.jit(functools.partial(output_and_gradients, jax.vmap(REFERENCE)))(STAGES)


@pytest.mark.parametrize(
    ("over_stages", "kind", "backend"),
    [(by_vmap, AUTO, "xla"), (by_vmap, EXPLICIT, STAND_IN), (by_shard_map, EXPLICIT, STAND_IN)],
)
def test_fused_moe_gathers_nothing(over_stages, kind, backend):
    mesh = make_mesh(kind, stage=2, data=4)
    placed = lay_out_stages(mesh, axis=None)
    run = over_stages(functools.partial(fused_moe, backend=backend))

    with jax.set_mesh(mesh):
        compiled = jax.jit(functools.partial(output_and_gradients, run)).lower(placed).compile()

    assert_close(compiled(placed), expected(), EXACT)
    assert {collective.kind for collective in collectives(compiled)} == {"all-reduce"}


@pytest.mark.parametrize(("over_stages", "kind"), [(by_vmap, EXPLICIT), (by_shard_map, AUTO)])
def test_expert_parallel_gathers_only_a_ranks_own_experts(over_stages, kind):
    mesh = make_mesh(kind, stage=2, fsdp=2, expert=2)
    placed = lay_out_stages(mesh, fsdp_axis="fsdp")
    options = {"mesh": mesh, "fsdp_axis": "fsdp", "backend": STAND_IN}
    run = over_stages(functools.partial(expert_parallel, **options))

    with jax.set_mesh(mesh):
        compiled = jax.jit(functools.partial(output_and_gradients, run)).lower(placed).compile()
    actual = compiled(placed)

    assert_close(actual, expected(), EXACT)
    assert share_held([actual["w13"], actual["w2"]]) == 1 / 8
    assert (
        max(collective.size for collective in collectives(compiled)) == LAYER.experts.w13.size / 2
    )


@pytest.mark.parametrize("order", ["grad of vmap", "vmap of grad", "vmap of jvp"])
def test_stages_that_share_their_experts(order):
    def transformed(vmap):
        def run(x, experts):
            return (REFERENCE(x, LAYER.routing, experts) ** 2).sum()

        if order == "grad of vmap":
            return jax.grad(lambda x, experts: vmap(run, (0, None))(x, experts).sum(), 1)
        if order == "vmap of grad":
            return vmap(jax.grad(run, 1), (0, None))
        return vmap(lambda *inputs: jax.jvp(run, inputs, inputs), (0, None))

    with jax.set_mesh(make_mesh(AUTO, stage=2, data=2)):
        actual = jax.jit(transformed(by_vmap))(STAGES.x, LAYER.experts)
    assert_close(actual, jax.jit(transformed(jax.vmap))(STAGES.x, LAYER.experts), EXACT)


@pytest.mark.parametrize("over_stages", [by_vmap, by_shard_map])
def test_an_expert_axis_that_the_caller_has_mapped_is_named(over_stages):
    mesh = make_mesh(AUTO, stage=2)
    run = over_stages(functools.partial(expert_parallel, mesh=mesh, axis="stage"))
    with jax.set_mesh(mesh), pytest.raises(ValueError, match="has taken that axis"):
        jax.eval_shape(run, *STAGES)
