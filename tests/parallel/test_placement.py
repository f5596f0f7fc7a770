"""Redundant experts: choosing their places, moving the weights there, and training them."""

import functools
import pathlib

import jax
import numpy as np
import pytest
from jax.sharding import AxisType

from moe_jax.parallel import Placement, expert_parallel, move_experts, rebalance, sum_copies
from tests.layers import assert_close, random_layer
from tests.parallel.meshes import (
    EXACT,
    awkward_layer,
    lay_out,
    make_mesh,
    on_one_device,
    output_and_gradients,
    share_held,
)

GRANITE_ROUTING = pathlib.Path(__file__).parents[2] / "benchmarks/data/granite_routing.npz"
PLACES = [5, 0, 3, 0, 1, 7, 2, 6, 0, 4, 0, 5]


def pick(tree, experts):
    return jax.tree.map(lambda array: np.asarray(array)[np.asarray(experts)], tree)


def test_the_tables_list_each_experts_places():
    placement = Placement.initial(3, spare=2)
    assert placement.physical_to_logical.tolist() == [0, 1, 2, 0, 1]
    assert placement.logical_to_physical.tolist() == [[0, 3, -1], [1, 4, -1], [2, -1, -1]]
    assert placement.copies.tolist() == [2, 2, 1]


def test_copies_take_turns_and_skipped_slots_stay_skipped():
    ids = np.int32([[0, 2], [-1, 0], [0, 3], [1, 1]])
    physical = jax.jit(Placement.to_physical)(Placement.initial(3, spare=2), ids)
    assert physical.tolist() == [[0, 2], [-1, 3], [0, -1], [1, 4]]


@pytest.mark.parametrize("shape", [(3, 200, 2), (1200,)])
def test_copies_take_turns_in_a_large_batch_of_any_shape(shape):
    ids = np.random.default_rng(0).integers(3, size=shape, dtype=np.int32)
    physical = np.asarray(jax.jit(Placement.to_physical)(Placement.initial(3, spare=2), ids))
    for expert, places in enumerate([[0, 3], [1, 4], [2]]):
        served = physical[ids == expert]
        np.testing.assert_array_equal(served, np.resize(places, len(served)))


def test_spare_places_go_to_the_largest_load_a_copy():
    placement = rebalance([90, 40, 10, 20], num_ranks=1, spare=3)
    assert placement.copies.tolist() == [3, 2, 1, 1]


@pytest.mark.parametrize(("ranks", "spare"), [(2, 2), (3, 6), (4, 6), (3, 12)])
def test_no_rank_gets_two_copies_of_an_expert(ranks, spare):
    uneven = np.random.default_rng(0).pareto(1, (20, 6))
    for counts in (*uneven, np.zeros(6), np.ones(6), np.eye(6)[2]):
        held = np.reshape(rebalance(counts, ranks, spare).physical_to_logical.tolist(), (ranks, -1))
        assert all(len(set(experts)) == len(experts) for experts in held), held


def test_a_group_of_experts_and_its_copies_stay_on_one_node():
    counts = np.random.default_rng(0).gamma(2, size=64) * np.repeat([9, 8, 7, 6, 4, 3, 2, 1], 8)

    placement = rebalance(counts, num_ranks=8, spare=16, ranks_per_node=4, num_groups=8)

    first, second = (
        set(node) for node in (placement.physical_to_logical // 8).reshape(2, -1).tolist()
    )
    assert len(first) == len(second) == 4 and not first & second
    loads = np.asarray(placement.rank_loads(counts, 8))
    assert loads.max() < 1.03 * loads.mean() < 0.75 * counts[:32].sum() / 4
    by_default = rebalance(counts, 8, ranks_per_node=4).physical_to_logical.reshape(2, -1)
    assert np.ptp(by_default // 32, axis=1).tolist() == [0, 0]


def test_rebalancing_evens_out_granites_real_routing():
    to_physical = jax.jit(Placement.to_physical)
    for ids in np.load(GRANITE_ROUTING)["ids"].astype(np.int32):
        counts = np.bincount(ids.ravel(), minlength=32)
        placement = rebalance(counts, num_ranks=8, spare=8)
        loads = np.bincount(np.asarray(to_physical(placement, ids)).ravel() // 5, minlength=8)

        assert counts.reshape(8, 4).sum(1).max() > 1.15 * loads.mean()
        assert loads.max() <= 1.1 * loads.mean()
        np.testing.assert_allclose(placement.rank_loads(counts, 8), loads, atol=5)


@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto])
def test_weights_move_between_placements_and_are_never_gathered(kind):
    mesh, layer = make_mesh(kind, expert=4, tensor=2), random_layer(8, experts=8, bias=True)
    experts, old = lay_out(layer, mesh).experts, None
    for new in (Placement.of(PLACES, 8), Placement.initial(8, spare=4), None):
        compiled = move_experts.lower(experts, old, new, mesh=mesh).compile()
        experts, old = compiled(experts, old, new), new

        places = np.arange(8) if new is None else new.physical_to_logical
        jax.tree.map(np.testing.assert_array_equal, experts, pick(layer.experts, places))
        assert experts.w2.addressable_shards[0].data.shape == (len(places) // 4, 24, 8)
        assert "all-gather" not in compiled.as_text()


@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto])
def test_weights_move_along_a_tuple_of_axes_and_keep_their_fsdp_split(kind):
    mesh, axis = make_mesh(kind, inner=2, fsdp=2, outer=2), ("outer", "inner")
    layer, placement = random_layer(8, experts=8, bias=True), Placement.of(PLACES, 8)
    experts = lay_out(layer, mesh, axis=axis, fsdp_axis="fsdp").experts

    physical = move_experts(experts, None, placement, mesh=mesh, axis=axis)
    sums = sum_copies(physical.w2, placement, mesh=mesh, axis=axis)

    jax.tree.map(np.testing.assert_array_equal, physical, pick(layer.experts, PLACES))
    copies = np.bincount(PLACES)[:, None, None]
    assert_close(sums, pick(copies * layer.experts.w2, PLACES), EXACT)
    assert share_held(physical) == share_held(sums) == 1 / 8


@pytest.mark.parametrize("dispatch", ["standard", "normal"])
def test_every_copy_gets_its_logical_experts_gradient(dispatch):
    mesh, layer, placement = make_mesh(expert=2, tensor=2), awkward_layer(), Placement.of(PLACES, 8)
    placed = lay_out(layer._replace(experts=pick(layer.experts, PLACES)), mesh)
    run = functools.partial(
        expert_parallel, mesh=mesh, dispatch=dispatch, placement=placement, backend="reference"
    )

    actual = jax.jit(functools.partial(output_and_gradients, run))(placed)
    own = {name: actual[name] for name in vars(layer.experts)}

    expected = on_one_device()(layer)
    expected |= pick({name: expected[name] for name in own}, PLACES)
    assert_close(actual | sum_copies(own, placement, mesh=mesh), expected, EXACT)
    assert np.asarray(own["w2"]).any((1, 2)).all(), "a copy served nothing"


def test_counts_are_of_logical_experts():
    layer, placement = random_layer(8, experts=8), Placement.of(PLACES, 8)
    physical = layer._replace(experts=pick(layer.experts, PLACES))
    _, aux = expert_parallel(
        *physical, mesh=make_mesh(expert=4), placement=placement, return_aux=True
    )
    np.testing.assert_array_equal(aux.counts, np.bincount(layer.routing.ids.ravel(), minlength=8))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda _: Placement.of([0, 0, 2, 5], 3), r"\[1, 5\] are missing or unknown"),
        (lambda _: rebalance([1, 2, 3], 2), "3 experts.*do not divide among 2"),
        (lambda _: rebalance([1, np.nan], 2), "finite"),
        (lambda _: rebalance([1, 2, 3], 2, spare=-1), "spare=-1"),
        (lambda _: rebalance([1] * 8, 4, num_groups=2), "needs ranks_per_node"),
        (lambda _: rebalance([1] * 8, 4, ranks_per_node=3), "do not fill nodes"),
        (lambda _: rebalance([1] * 8, 4, ranks_per_node=1, num_groups=2), "4 nodes in 2 whole"),
        (lambda _: rebalance([1] * 7, 4, 1, ranks_per_node=2), "7 experts cannot be shared"),
        (lambda _: Placement.initial(4).rank_loads(np.ones((3, 4)), 2), r"\(3, 4\).*\(4,\)"),
        (lambda _: Placement.initial(4).rank_loads([5], 2), r"\(1,\).*\(4,\)"),
        (lambda on: move_experts(np.zeros(6), Placement.initial(4), None, **on), "needs 4 experts"),
        (lambda on: sum_copies(np.zeros(4), Placement.initial(4, 2), **on), "needs 6 experts"),
        (
            lambda on: expert_parallel(
                *random_layer(experts=4), placement=Placement.initial(4, 2), **on
            ),
            "6 places, but there are 4 experts",
        ),
    ],
)
def test_bad_placements_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call({"mesh": make_mesh(expert=2)})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda on: move_experts(np.zeros(8), None, PLACES, **on), "new must be a Placement"),
        (lambda on: move_experts(np.zeros(12), PLACES, None, **on), "old must be a Placement"),
        (lambda on: sum_copies(np.zeros(12), PLACES, **on), "placement must be a Placement"),
        (lambda on: expert_parallel(*random_layer(), placement=PLACES, **on), "not list"),
        (lambda _: Placement.initial(4).to_physical(np.ones((3, 2))), "ids are float32"),
    ],
)
def test_arguments_of_the_wrong_type_are_named(call, message):
    with pytest.raises(TypeError, match=message):
        call({"mesh": make_mesh(expert=2)})


def test_without_a_placement_there_are_no_copies_to_sum():
    assert sum_copies(np.arange(4), None, mesh=make_mesh(expert=2)).tolist() == [0, 1, 2, 3]
