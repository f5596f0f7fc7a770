"""Headroom and two levels: smaller buffers, fewer rows between hosts, and the same answers."""

import contextlib
import functools
import re
import types
from unittest import mock

import jax
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from moe_jax import Routing, expert_parallel, fused_moe
from moe_jax.parallel import AllGather, Normal, Prefill, Standard, run_experts
from moe_jax.parallel.axes import warn_if_ragged_across_hosts
from tests.layers import assert_close, random_layer
from tests.parallel.meshes import (
    EXACT,
    awkward_layer,
    hard_routings,
    lay_out,
    make_mesh,
    on_mesh,
    on_one_device,
)
from tests.stand_in import STAND_IN

HOSTS = ("host", "local")


@pytest.mark.parametrize(
    ("dispatch", "sizes", "axis"),
    [
        (Normal(headroom=1), {"host": 2, "local": 4}, HOSTS),
        (Normal(headroom=0.5, transport="ragged"), {"a": 2, "host": 2, "b": 2}, ("host", "b", "a")),
    ],
    ids=["two levels", "ragged within a host"],
)
def test_small_buffers_take_more_rounds_and_drop_nothing(dispatch, sizes, axis):
    mesh, layer = make_mesh(**sizes), awkward_layer(512)
    step = on_mesh(mesh, axis=axis, dispatch=dispatch, backend="reference")
    for case in hard_routings(layer).values():
        assert_close(step(lay_out(case, mesh, axis=axis)), on_one_device()(case), EXACT)


def test_a_lone_rank_counts_its_rows_as_well_as_its_slots():
    layer = random_layer(64, experts=8)
    layer.routing.ids[:, 1:] = -1
    options = {"dispatch": Normal(headroom=0.5), "backend": "reference"}
    y = expert_parallel(*layer, mesh=make_mesh(expert=1), **options)
    assert_close(y, fused_moe(*layer, backend="reference"), EXACT)


def exchanges(dispatch, tokens=512, axis="expert", **sizes):
    """The rows of each exchange of tokens or answers, and how many ranks take part in it."""
    mesh = make_mesh(AxisType.Auto, **sizes)
    run = functools.partial(
        expert_parallel, mesh=mesh, axis=axis, dispatch=dispatch, backend="reference"
    )
    text = jax.jit(run).lower(*random_layer(tokens * mesh.size, experts=64, k=4)).as_text()
    pattern = r"all_to_all.*split_count = (\d+).*-> tensor<(\d+)x24x"
    return {(int(rows), int(ranks)) for ranks, rows in re.findall(pattern, text)}


def test_headroom_is_a_multiple_of_the_rows_that_even_routing_sends():
    owners = random_layer(4096, experts=64, k=4).routing.ids // 8
    even = 512 * np.mean([len(set(token)) for token in owners])

    ((rows, _),) = exchanges(Normal(headroom=1.25), expert=8)

    assert rows == pytest.approx(1.25 * even, rel=0.01)
    assert exchanges(Prefill(headroom=1.25), expert=8) == {(1.25 * 512 * 4, 8)}


def test_a_token_crosses_once_to_each_host():
    owners = random_layer(4096, experts=64, k=4).routing.ids // 16
    even = 512 * np.mean([len(set(token)) for token in owners])

    rows = {
        ranks: rows for rows, ranks in exchanges(Normal(headroom=1.25), axis=HOSTS, host=4, local=2)
    }

    assert set(rows) == {4, 2} and rows[4] == pytest.approx(1.25 * even, rel=0.01)


@pytest.mark.parametrize("dispatch", [Standard(headroom=np.inf), Normal(headroom=8)], ids=str)
def test_with_room_for_any_routing_there_is_no_loop(dispatch):
    run = functools.partial(expert_parallel, mesh=make_mesh(expert=8), backend=STAND_IN)

    def has_loop(dispatch):
        program = jax.make_jaxpr(functools.partial(run, dispatch=dispatch))
        return "while[" in str(program(*random_layer(512, experts=8)))

    assert has_loop(type(dispatch)()) and not has_loop(dispatch)


def test_a_lone_dispatch_takes_two_hops_too_and_fp8_is_rounded_once():
    mesh, layer = make_mesh(host=2, local=2), awkward_layer(32)

    def answers(dispatcher, axis):
        @jax.shard_map(mesh=mesh, in_specs=P(HOSTS), out_specs=P(HOSTS))
        def run(x, routing, experts):
            arrived = dispatcher.dispatch(x, routing, 8, axis=axis)
            return dispatcher.combine(run_experts(arrived, experts, backend="reference"))

        return jax.jit(run)(*lay_out(layer, mesh, axis=HOSTS))

    actual = answers(Normal(fp8=True), HOSTS)

    assert_close(actual, answers(AllGather(fp8=True), HOSTS), EXACT)
    assert_close(actual, fused_moe(*layer, backend="reference"), 0.06)


def test_a_capacity_holds_across_two_levels():
    x, routing, experts = random_layer(64, experts=8)
    crowded, mesh = Routing(routing.ids % 2, routing.weights), make_mesh(host=2, local=2)
    options = {"mesh": mesh, "axis": HOSTS, "return_aux": True, "backend": "reference"}

    y, aux = expert_parallel(x, crowded, experts, dispatch=Normal(capacity=6), **options)

    kept = Routing(np.where(np.arange(64)[:, None] % 16 < 2, crowded.ids, -1), routing.weights)
    assert aux.dropped == 4 * (48 - 6)
    assert_close(y, fused_moe(x, kept, experts, backend="reference"), EXACT)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("dispatcher", "axes", "crosses"),
    [
        (Prefill(transport="ragged"), HOSTS, True),
        (Normal(transport="ragged"), ("host",), True),
        (Normal(transport="ragged"), HOSTS[::-1], True),
        (Normal(transport="ragged"), HOSTS, False),
        (Prefill(transport="ragged"), ("local",), False),
        (Prefill(), HOSTS, False),
    ],
)
@pytest.mark.parametrize(
    "places",
    [[(0, 0), (0, 1), (1, 2), (1, 3)], [(0, 0), (0, 0), (0, 1), (0, 1)]],
    ids=["a process for each GPU", "a process for each host"],
)
def test_a_ragged_exchange_across_hosts_warns_of_its_cost(dispatcher, axes, crosses, places):
    devices = [types.SimpleNamespace(slice_index=s, process_index=p) for s, p in places]
    mesh = mock.Mock(jax.sharding.Mesh, devices=np.reshape(devices, (2, 2)), axis_names=HOSTS)
    expectation = (
        pytest.warns(UserWarning, match="31 times") if crosses else contextlib.nullcontext()
    )
    with expectation:
        warn_if_ragged_across_hosts(mesh, dispatcher._ragged_axes(axes))
