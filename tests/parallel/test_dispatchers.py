"""The formats that `dispatch` delivers, as seen by a caller who brings their own experts."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

from moe_jax import Routing, grouped_mlp
from moe_jax.parallel import (
    AllGather,
    LowLatency,
    Normal,
    Prefill,
    Standard,
    get_dispatch_layout,
    notify,
    run_experts,
)
from tests.layers import assert_close, normal, random_layer, relative_error
from tests.parallel.meshes import EXACT, lay_out, make_mesh, on_one_device, output_and_gradients

TRANSPORTS = ["dense", "ragged"]

# Two ranks of two experts and three tokens. Slots sent: rank 0 [3, 1], rank 1 [0, 2].
IDS = np.int32([[1, 0], [2, -1], [0, 4], [-1, -1], [3, -1], [-7, 2]])
WEIGHTS = np.float32(np.arange(1, 13).reshape(6, 2))
X = np.float32(np.arange(6)[:, None] + np.zeros(4))  # A row holds its token's number.


def on_two_ranks(function, *arguments):
    """Each result with a first axis for the rank."""

    def stacked(*arguments):
        return jax.tree.map(lambda array: array[None], function(*arguments))

    mesh, spec = make_mesh(jax.sharding.AxisType.Auto, expert=2), P("expert")
    mapped = jax.shard_map(stacked, mesh=mesh, in_specs=spec, out_specs=spec)
    return jax.device_get(jax.jit(mapped)(*arguments))


def dispatched(dispatcher, ids=IDS, **options):
    run = functools.partial(dispatcher.dispatch, num_experts=4, **options)
    return on_two_ranks(run, X, Routing(ids, WEIGHTS))


@pytest.mark.parametrize("tokens", [5, 700])
def test_the_layout_counts_tokens_once_a_rank_and_slots_once_an_expert(tokens):
    ids = np.random.default_rng(0).integers(-2, 14, (tokens, 3))
    in_rank = np.array([[any(e // 2 == rank for e in row) for rank in range(6)] for row in ids])

    layout = jax.jit(lambda ids: get_dispatch_layout(ids, 12, 6, ranks_per_node=3))(ids)

    np.testing.assert_array_equal(layout.token_in_rank, in_rank)
    np.testing.assert_array_equal(layout.tokens_per_rank, in_rank.sum(0))
    assert layout.tokens_per_node.tolist() == [in_rank[:, n : n + 3].any(1).sum() for n in (0, 3)]
    assert layout.tokens_per_expert.tolist() == [(ids == e).sum() for e in range(12)]
    assert jax.eval_shape(lambda: get_dispatch_layout(ids, 12, 6)).tokens_per_node is None


def test_notify_tells_each_rank_what_it_will_receive():
    counts = on_two_ranks(lambda ids: notify(get_dispatch_layout(ids, 4, 2).tokens_per_expert), IDS)
    assert counts.tolist() == [[[2, 1], [0, 0]], [[1, 0], [1, 1]]]


def test_standard_keeps_the_tokens_and_makes_the_ids_local():
    out = on_two_ranks(lambda: Standard().dispatch(X, Routing(IDS, WEIGHTS), 4).routing)
    assert out.ids[1].tolist() == [[-1, -1], [0, -1], [-1, -1], [-1, -1], [1, -1], [-1, 0]]
    np.testing.assert_array_equal(out.weights, np.where(out.ids < 0, 0, WEIGHTS))


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_normal_sends_a_token_once_to_each_rank(transport):
    out = dispatched(Normal(transport=transport, expert_alignment=2))

    assert out.format == "normal" and out.rows.shape == (2, 6, 4)
    assert out.rows[0, :2, 0].tolist() == [0, 2] and out.rows[1, [0, 3, 4], 0].tolist() == [1, 4, 5]
    nothing = [-1, -1]
    assert out.routing.ids[0].tolist() == [[1, 0], [0, -1], *[nothing] * 4]
    assert out.routing.ids[1].tolist() == [[0, -1], nothing, nothing, [1, -1], [-1, 0], nothing]
    assert out.routing.weights[1].tolist() == [[3, 0], [0, 0], [0, 0], [9, 0], [0, 12], [0, 0]]
    assert out.counts.tolist() == [[2, 2], [2, 2]]


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_prefill_groups_the_rows_by_expert_then_source_then_token(transport):
    out = dispatched(Prefill(transport=transport), weight_on_input=True)

    assert out.format == "prefill" and out.group_list.tolist() == [[2, 1], [2, 1]]
    assert out.rows[:, :3, 0].tolist() == [[0, 2, 0], [1, 5, 4]]
    assert out.weights[:, :3].tolist() == [[2, 5, 1], [3, 12, 9]]


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_low_latency_fills_the_start_of_each_experts_buffer(transport):
    out = dispatched(LowLatency(transport=transport, max_tokens=5))

    assert out.format == "low_latency" and out.rows.shape == (2, 2, 10, 4) and out.weights is None
    assert out.masked_m.tolist() == [[2, 1], [2, 1]]
    assert out.rows[:, 0, :2, 0].tolist() == [[0, 2], [1, 5]]
    assert out.rows[:, 1, 0, 0].tolist() == [0, 4]
    assert out.expected_m == (3 * 2 * 2 + 4) // 4


def test_low_latency_sends_a_repeated_expert_one_row_or_counts_what_cannot_fit():
    shared = dispatched(LowLatency(), np.zeros_like(IDS))
    apart = dispatched(LowLatency(), np.zeros_like(IDS), weight_on_input=True)
    assert shared.masked_m.tolist() == apart.masked_m.tolist() == [[6, 0], [0, 0]]
    assert shared.handle.dropped.tolist() == [0, 0] and apart.handle.dropped.tolist() == [3, 3]


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize("kind", [Normal, Prefill, LowLatency])
def test_a_round_trip_restores_each_row_and_the_handle_moves_other_rows_alike(kind, transport):
    dispatcher, other = kind(transport=transport), normal(0, (6, 7))

    def there_and_back(x, routing, other):
        first = dispatcher.dispatch(x, routing, 4)
        again = dispatcher.redispatch(other, first.handle)
        assert first.reply(first.rows).format == dispatcher.format
        return [dispatcher.combine(out.reply(out.rows)) for out in (first, again)]

    results = on_two_ranks(there_and_back, X, Routing(IDS, WEIGHTS), other)

    times = np.float32([1, 1, 1, 0, 1, 1] if kind is Normal else [3, 3, 5, 0, 9, 12])[:, None]
    assert_close([y.reshape(6, -1) for y in results], [times * X, times * other], EXACT)


@pytest.mark.parametrize("check_vma", [True, False])
def test_a_callers_own_experts_between_the_calls_have_the_right_gradients(check_vma):
    mesh, layer = make_mesh(expert=2), random_layer(700, experts=4, bias=True)

    @jax.shard_map(mesh=mesh, in_specs=P("expert"), out_specs=P("expert"), check_vma=check_vma)
    def run(x, routing, experts):
        out = Prefill().dispatch(x, routing, 4)
        return Prefill().combine(out.reply(grouped_mlp(out.rows, experts, out.group_list)))

    actual = jax.jit(functools.partial(output_and_gradients, run))(lay_out(layer, mesh))
    assert_close(actual, on_one_device()(layer), EXACT)


@pytest.mark.parametrize("kind", [Normal, Prefill, LowLatency, AllGather])
def test_fp8_has_a_scale_for_every_128_columns_and_a_straight_gradient(kind):
    dispatcher, ids = kind(fp8=True), np.int32([[2], [3], [2], [0], [1], [0]])
    x = normal(0, (6, 300)) * np.float32([1e-3, 1e4, 1]).repeat(128)[:300]
    x[1] = 0

    def there_and_back(x, ids):
        def run(x):
            out = dispatcher.dispatch(x, Routing(ids, jnp.ones_like(x[:, :1])), 4)
            is_mine = out.local_routing().ids.reshape(*out.rows.shape[:-1], 1) >= 0
            return dispatcher.combine(out.reply(jnp.where(is_mine, out.rows, 0))), out.fp8

        y, pull_back, fp8 = jax.vjp(run, x, has_aux=True)
        return y, pull_back(x)[0], fp8

    y, dx, fp8 = on_two_ranks(there_and_back, x, ids)

    assert fp8.values.dtype == jnp.float8_e4m3fn and fp8.scales.shape[-1] == 3
    for columns in np.split(np.arange(300), [128, 256]):
        scale = np.maximum(np.abs(x[:, columns]).max(1, keepdims=True), 1e-10) / 448
        rounded = (x[:, columns] / scale).astype(jnp.float8_e4m3fn).astype("float32") * scale
        assert relative_error(y.reshape(x.shape)[:, columns], rounded) < EXACT
    np.testing.assert_array_equal(dx.reshape(x.shape), x)


@pytest.mark.parametrize(
    ("misuse", "error", "message"),
    [
        (lambda out: Prefill().combine(out.reply(out.rows)), ValueError, "made by Normal"),
        (lambda out: Normal().combine(out.rows), TypeError, "reply"),
        (lambda out: out.reply(out.rows[:2]), ValueError, r"needs \[6, H\]"),
        (lambda out: Normal().redispatch(X, out.handle), ValueError, r"floats \[3, H\]"),
        (lambda out: run_experts(out, random_layer(experts=4).experts), ValueError, "owns 2 of"),
        (lambda out: notify(jnp.zeros(3, int)), ValueError, "3 counts do not divide"),
    ],
)
def test_misuse_between_the_calls_is_named(misuse, error, message):
    with pytest.raises(error, match=message):
        on_two_ranks(lambda *a: misuse(Normal().dispatch(*a, 4)), X, Routing(IDS, WEIGHTS))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Normal().dispatch(X, Routing(IDS, WEIGHTS), 4), "inside jax.shard_map"),
        (lambda: Normal(transport="nccl"), "'dense' or 'ragged'"),
        (lambda: Normal(expert_alignment=0), "expert_alignment=0"),
        (lambda: Prefill(capacity=1.5), "capacity=1.5"),
        (lambda: Normal(headroom=0), "headroom=0 must be a number above 0"),
        (lambda: AllGather(headroom=float("nan")), "headroom=nan"),
        (lambda: Prefill(headroom="2"), "headroom='2'"),
        (lambda: Standard(capacity=9, headroom=1.5), "only one of the two"),
        (lambda: LowLatency(max_tokens=0), "max_tokens=0"),
        (lambda: get_dispatch_layout(IDS, 6, 4), "6 experts do not divide"),
        (lambda: get_dispatch_layout(IDS, 4, 4, ranks_per_node=3), "do not fill nodes"),
    ],
)
def test_bad_settings_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
