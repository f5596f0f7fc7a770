"""The router's kernel: its per-lane code on a CPU, its lowering, and the whole on a GPU."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from moe_jax import Routing, route
from moe_jax.routing.selection import Selection
from tests.cards import on_card
from tests.routing.hard_cases import RULES, assert_same_routing, hard_logits
from tests.routing.oracle import normal, route_slowly


class MappedWarp:
    """`Warp` for a `vmap` over 32 lanes. It notes the loads that would fault on a GPU."""

    exp, log, log1p, reciprocal = map(staticmethod, (jnp.exp, jnp.log, jnp.log1p, jnp.reciprocal))

    def __init__(self, lane):
        self.lane, self.faults = lane, False

    def max(self, value):
        return lax.pmax(value, "lane")

    def min(self, value):
        return lax.pmin(value, "lane")

    def shuffle(self, value, source):
        return lax.all_gather(value, "lane")[source]

    def load(self, array, row, column, count):
        start = row * array.shape[1] + column
        self.faults |= (column < 0) | (column + count > array.shape[1]) | (start % count != 0)
        # One size for all arrays, so that the gather is compiled once.
        memory = jnp.asarray(np.resize(array, 2**17))
        return [memory[start + i] for i in range(count)]


def route_by_lanes(logits, top_k, *, score, bias, num_groups, top_groups, **options):
    from moe_jax.backends.mosaic.router.kernel import route_token

    selection = Selection(top_k, num_groups, top_groups, options.get("group_score"))
    rule = None if bias is None else bias[None], selection, score, options.get("renormalize", True)

    def thread(token, lane):
        warp = MappedWarp(lane)
        return *route_token(warp, logits, token, *rule), warp.faults

    warps = jax.vmap(jax.vmap(thread, (None, 0), axis_name="lane"), (0, None))
    ids, weights, faults = map(np.asarray, warps(jnp.arange(len(logits)), jnp.arange(32)))
    assert not faults.any()
    return Routing(ids[:, :top_k], options.get("scale", 1) * weights[:, :top_k])


def jit_route(logits, backend, rule):
    lowered = jax.jit(functools.partial(route, backend=backend, **rule)).lower(logits)
    on_cpu = jax.default_backend() == "cpu"  # There, optimising takes longer than it saves.
    return lowered.compile({"xla_backend_optimization_level": 0} if on_cpu else {})(logits)


def count_kernels(function, *arguments):
    lowered = jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",))
    return lowered.as_text().count("moe_route_mosaic_gpu")


@pytest.mark.parametrize("name", RULES)
def test_the_lanes_agree_with_xla_on_hard_rows_and_with_a_loop_on_plain_ones(name):
    experts, rule = RULES[name]
    hard, plain = hard_logits(experts), 2 * normal(20, experts, seed=2)

    routing = route_by_lanes(np.concatenate([plain, hard]), **rule)

    first, rest = (jax.tree.map(lambda a, s=s: a[s], routing) for s in (np.s_[:20], np.s_[20:]))
    assert_same_routing(first, Routing(*route_slowly(plain, **rule)))
    assert_same_routing(rest, jit_route(hard, "xla", rule))


@pytest.mark.parametrize("name", ["qwen2", "deepseek-v4", "every lane a slot", "top two unbiased"])
def test_the_lanes_weigh_given_ids_as_xla_does(name):
    from moe_jax.backends.mosaic.router.kernel import weigh_token

    experts, rule = RULES[name]
    logits, k, rng = 3 * normal(20, experts), rule["top_k"], np.random.default_rng(0)
    ids = np.where(rng.random((20, k)) < 0.3, -1, rng.integers(experts, size=(20, k)))
    ids[0] = -1

    def thread(token, lane):
        warp, expert = MappedWarp(lane), jnp.asarray(ids)[token, jnp.minimum(lane, k - 1)]
        settings = k, rule["score"], rule.get("renormalize", True)
        return weigh_token(warp, logits, token, expert, *settings), warp.faults

    warps = jax.vmap(jax.vmap(thread, (None, 0), axis_name="lane"), (0, None))
    weights, faults = warps(jnp.arange(20), jnp.arange(32))
    assert not np.any(faults)
    expected = jit_route(logits, "xla", rule | {"ids": ids, "scale": 1.0})
    assert_same_routing(Routing(ids, weights[:, :k]), expected)


def test_a_lane_sorts_any_number_of_keys():
    from moe_jax.backends.mosaic.router.top_k import MOST_KEYS, _sorting_network

    for size in range(1, MOST_KEYS + 1):
        keys = normal(size, 2000)
        expected = np.sort(keys, axis=0)
        for i, j in _sorting_network(size):
            keys[[i, j]] = np.sort(keys[[i, j]], axis=0)
        np.testing.assert_array_equal(keys, expected)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("deepseek-v3", "bfloat16"), ("top two unbiased", "float16"), ("qwen2", "float64")],
)
def test_the_kernel_lowers(name, dtype):
    experts, rule = RULES[name]
    with jax.enable_x64(dtype == "float64"):
        logits = jax.ShapeDtypeStruct((3, 7, experts), dtype)
        assert count_kernels(functools.partial(route, backend="mosaic", **rule), logits) == 1


@pytest.mark.parametrize(
    ("experts", "options"),
    [(1025, {"top_k": 1}), (64, {"top_k": 33}), (66, {"top_k": 1, "num_groups": 33})],
)
def test_calls_past_its_limits_are_left_to_xla(experts, options):
    logits = jax.ShapeDtypeStruct((3, experts), "float32")
    assert count_kernels(functools.partial(route, backend="mosaic", **options), logits) == 0


def test_it_lowers_with_its_derivative_on_a_mesh_and_within_a_map():
    mesh = jax.make_mesh((2,), ("data",), devices=jax.devices("cpu")[:2])
    spec = jax.P("data")
    logits = jax.ShapeDtypeStruct((6, 8), "float32", sharding=jax.NamedSharding(mesh, spec))
    step = jax.grad(lambda z: route(z, 2, bias=np.ones(8), backend="mosaic").weights[:, 0].sum())
    assert count_kernels(step, logits) == 1
    assert count_kernels(jax.shard_map(step, mesh=mesh, in_specs=spec, out_specs=spec), logits) == 1


@pytest.mark.parametrize(("kind", "kernels"), [("NVIDIA H100", 1), ("NVIDIA A100", 0)])
@pytest.mark.parametrize("backend", ["auto", "mosaic"])
def test_only_hopper_gets_the_kernel_and_like_layers_share_it(backend, kind, kernels):
    def model(logits):
        return [route(logits + layer, 1, backend=backend) for layer in range(3)]

    with on_card(kind):
        assert count_kernels(model, jax.ShapeDtypeStruct((1, 8), "float32")) == kernels


@pytest.mark.parametrize("backend", ["auto", "mosaic"])
def test_arrays_on_the_cpu_are_routed_there(backend):
    logits = jax.device_put(normal(5, 12), jax.devices("cpu")[0])
    expected = Routing(*route_slowly(logits, 3))
    assert_same_routing(jit_route(logits, backend, {"top_k": 3}), expected)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "name",
    ["qwen3", "deepseek-v3", "deepseek-v2", "deepseek-v4", "biased softmax", "every lane a slot"],
)
def test_the_kernel_agrees_with_xla_on_hard_rows(name):
    experts, rule = RULES[name]
    logits = hard_logits(experts)
    assert_same_routing(jit_route(logits, "mosaic", rule), jit_route(logits, "xla", rule))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "tokens", "dtype"),
    [("deepseek-v3", 8192, "float32"), ("qwen3", 1, "bfloat16"), ("qwen2", 1001, "float16")],
)
def test_batch_sizes_and_dtypes(name, tokens, dtype):
    experts, rule = RULES[name]
    logits = normal(tokens, experts).astype(jnp.dtype(dtype))
    assert count_kernels(functools.partial(route, **rule), logits) == 1
    assert_same_routing(jit_route(logits, "auto", rule), jit_route(logits, "xla", rule))
