"""Plans, placements and dispatchers on wide ids, under JAX's strict modes, and exported."""

import functools

import jax
import numpy as np
import pytest

from moe_jax import Routing, expert_parallel, grouped_matmul, grouped_mlp, make_plan, unpermute
from moe_jax.parallel import (
    Normal,
    Placement,
    get_dispatch_layout,
    move_experts,
    run_experts,
    sum_copies,
)
from tests.layers import assert_close, normal, random_layer
from tests.parallel.meshes import DISPATCHERS, EXACT, make_mesh

WIDE_IDS = np.int64([[2**32, 1], [2**32 + 1, -(2**32)]])


def test_ids_past_int32_are_skipped():
    assert make_plan(WIDE_IDS, 2).counts.tolist() == [0, 1]
    assert get_dispatch_layout(WIDE_IDS, 2, 2).tokens_per_rank.tolist() == [0, 1]
    assert Placement.initial(2).to_physical(WIDE_IDS).tolist() == [[-1, 1], [-1, -1]]


def test_a_lone_dispatch_skips_ids_past_int32():
    x, routing, experts = random_layer(2, experts=2, k=2)

    def answers(ids):
        @jax.shard_map(mesh=make_mesh(expert=1), in_specs=(), out_specs=jax.P("expert"))
        def run():
            arrived = Normal().dispatch(x, Routing(ids, routing.weights), 2)
            return Normal().combine(run_experts(arrived, experts, backend="reference"))

        return jax.jit(run)()

    assert_close(answers(WIDE_IDS), answers(np.int32([[-1, 1], [-1, -1]])), EXACT)


def test_loads_are_predicted_from_counts_past_int32():
    loads = Placement.initial(2, spare=2).rank_loads(np.int64([2**33, 2**32]), 4)
    assert loads.tolist() == [2**32, 2**31, 2**32, 2**31]


@pytest.fixture
def strict():
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        yield


@pytest.mark.parametrize("dispatch", [*DISPATCHERS, Normal(fp8=True, capacity=9)], ids=str)
@pytest.mark.parametrize("tokens", [7, 2800])
def test_expert_parallel_traces_in_the_strict_modes(strict, dispatch, tokens):
    x, routing, experts = random_layer(tokens, experts=8, dtype="bfloat16", bias=True)
    options = {"dispatch": dispatch, "placement": Placement.initial(6, spare=2)}
    options["combine"] = tokens > 7 or dispatch in ("normal", Normal(fp8=True, capacity=9))

    def loss(x, experts):
        mesh = make_mesh(expert=4, tensor=2)
        return expert_parallel(x, routing, experts, mesh=mesh, **options).sum()

    assert jax.eval_shape(jax.grad(loss), x, experts).dtype == x.dtype


def test_the_other_calls_trace_in_the_strict_modes(strict):
    x, routing, experts = random_layer(8, experts=4, dtype="bfloat16", bias=True)
    mesh, placement = make_mesh(expert=2), Placement.initial(4, spare=2)

    def everything(x, routing, experts):
        physical = move_experts(experts, None, placement, mesh=mesh)
        return (
            sum_copies(physical, placement, mesh=mesh),
            placement.rank_loads(make_plan(routing.ids, 4).counts, 2),
            get_dispatch_layout(routing.ids, 4, 4, ranks_per_node=2),
            unpermute(x.repeat(3, 0), make_plan(routing.ids, 4), routing.weights.astype(x.dtype)),
            grouped_mlp(x, experts, np.uint8([[3, 2], [1, 4]]), groups_as="pairs"),
            grouped_mlp(x, experts, np.int16([1, 2, 4, 8]), groups_as="ends"),
            grouped_matmul(x, experts.w2, np.uint32([1] * 5), group_offset=np.int8(1)),
        )

    assert jax.eval_shape(everything, x, routing, experts)[-1].dtype == x.dtype


def test_the_records_cross_a_serialised_function():
    pytest.importorskip("flatbuffers")
    layer, placement = random_layer(8, experts=4), Placement.initial(3, spare=1)

    @jax.jit
    def records(ids, placement):
        run = functools.partial(expert_parallel, mesh=make_mesh(expert=1), backend="reference")
        _, aux = run(*layer, placement=placement, return_aux=True)
        return aux, make_plan(ids, 4, block_size=2), get_dispatch_layout(ids, 4, 2)

    arguments = layer.routing.ids, placement
    revived = jax.export.deserialize(jax.export.export(records)(*arguments).serialize())
    jax.tree.map(np.testing.assert_array_equal, revived.call(*arguments), records(*arguments))


@pytest.mark.parametrize(
    "call",
    [
        lambda x, routing, _: make_plan(routing.ids, 4),
        lambda x, _, experts: grouped_mlp(x, experts, [1] * 4),
        lambda x, _, experts: grouped_matmul(x, experts.w2, [1] * 4),
        lambda *layer: expert_parallel(*layer, mesh=make_mesh(expert=2)),
    ],
)
def test_a_symbolic_batch_is_refused_with_the_way_out(call):
    layer = random_layer(experts=4)
    tokens = jax.export.symbolic_args_specs(layer[:2], "b, _")
    with pytest.raises(ValueError, match="once for each batch size"):
        jax.export.export(jax.jit(call))(*tokens, layer.experts)


def scratch(function, *arguments):
    return jax.jit(function).lower(*arguments).compile().memory_analysis().temp_size_in_bytes


def test_summing_copies_takes_scratch_for_the_spare_places_alone():
    grads = normal(0, (288, 32, 32))
    run = functools.partial(sum_copies, mesh=make_mesh(expert=8))
    # The spare places' sums before and after their exchange, and this rank's part of `grads`.
    assert scratch(run, grads, Placement.initial(256, spare=32)) < (2 * 32 + 36) * grads[0].nbytes


def test_a_layouts_scratch_does_not_grow_with_the_experts():
    ids = np.zeros((4096, 8), np.int32)
    assert scratch(lambda ids: get_dispatch_layout(ids, 1024, 8), ids) < 8 * ids.nbytes
