"""What one GPU can show of expert parallelism. Each test also runs on a CPU."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

from moe_jax import Activation, Routing
from moe_jax.backends.base import Options
from moe_jax.parallel import LowLatency, Normal, Prefill
from moe_jax.parallel.layer import as_dispatcher
from moe_jax.parallel.rank import Settings, layer_on_rank
from tests.layers import TOLERANCE, assert_close, in_float32, normal, on_gpu
from tests.parallel.meshes import (
    DISPATCHERS,
    assert_matches_one_device,
    awkward_layer,
    cotangent,
    on_one_device,
)
from tests.parallel.ragged import emulated_ragged_all_to_all
from tests.stand_in import STAND_IN

RANKS = 8
PLATFORMS = ["cpu", on_gpu("gpu")]


@functools.partial(jax.jit, static_argnums=(0, 1))
def on_simulated_ranks(dispatcher, backend, layer, dy):
    """The output and the gradients, with `vmap` playing the ranks."""
    settings = Settings(dispatcher, "expert", 1, Options(Activation(), False, True), True, backend)

    def one_rank(x, routing, dy, experts):
        def run(x, weights, experts):
            return layer_on_rank(x, Routing(routing.ids, weights), experts, settings)[0]

        y, pull_back = jax.vjp(run, x, routing.weights, experts)
        dx, dweights, dexperts = pull_back(dy)
        return {"y": y, "x": dx, "weights": dweights}, {"w13": dexperts.w13, "w2": dexperts.w2}

    def by_rank(tree):
        return jax.tree.map(lambda array: array.reshape(RANKS, -1, *array.shape[1:]), tree)

    def joined(tree):
        return jax.tree.map(jnp.concatenate, tree)

    per_token, experts = (layer.x, layer.routing, dy), by_rank(layer.experts)
    on_ranks = jax.vmap(one_rank, axis_name="expert")
    if dispatcher.format != "standard":
        tokens, weights = joined(on_ranks(*by_rank(per_token), experts))
        return tokens | weights
    # Every rank holds every token and the whole y, so each gets an equal part of dy.
    copies = jax.tree.map(lambda a: jax.lax.broadcast(a, (RANKS,)), (*per_token[:2], dy / RANKS))
    tokens, weights = on_ranks(*copies, experts)
    sums = {name: tokens[name].sum(0) for name in ("x", "weights")}
    return {"y": tokens["y"][-1]} | sums | joined(weights)


def simulated_layer():
    """So crowded that all but low_latency need several rounds."""
    return awkward_layer(256, 16, 4, 128, 64, dtype="bfloat16", bias=False)


@pytest.mark.parametrize(
    ("dispatch", "backend"),
    [
        ("normal", STAND_IN),
        *(on_gpu(dispatch, "mosaic") for dispatch in DISPATCHERS),
    ],
)
def test_eight_simulated_ranks_match_the_reference(dispatch, backend):
    layer, dispatcher = simulated_layer(), as_dispatcher(dispatch)

    actual = on_simulated_ranks(dispatcher, backend, layer, cotangent(layer.x.shape))

    assert_close(actual, on_one_device()(in_float32(layer)), TOLERANCE["bfloat16"])


def one_device_mesh(platform):
    return jax.make_mesh((1,), ("expert",), devices=jax.devices(platform)[:1])


@pytest.mark.parametrize("platform", PLATFORMS)
def test_the_emulation_and_the_real_ragged_exchange_move_the_same_rows(platform):
    rows, background = normal(0, (9, 8)), normal(1, (12, 8))
    starts, sizes, landings = np.int32([[6, 0, 2, 3], [3, 2, 0, 1], [1, 9, 5, 6]])
    expected = background.copy()
    expected[[1, 2, 3, 9, 10, 6]] = rows[[6, 7, 8, 0, 1, 3]]

    for exchange in (jax.lax.ragged_all_to_all, emulated_ragged_all_to_all):
        mapped = jax.shard_map(
            functools.partial(exchange, axis_name="expert"),
            mesh=one_device_mesh(platform),
            in_specs=P("expert"),
            out_specs=P("expert"),
        )
        arguments = jax.device_put(
            (rows, background, starts, sizes, landings, sizes),
            jax.NamedSharding(one_device_mesh(platform), P("expert")),
        )
        np.testing.assert_array_equal(jax.jit(mapped)(*arguments), expected)


@pytest.mark.parametrize("platform", PLATFORMS)
@pytest.mark.parametrize(
    ("dispatcher", "tolerance"),
    [
        (Normal(transport="ragged"), 1e-5),
        (Prefill(transport="ragged"), 1e-5),
        (LowLatency(transport="ragged", fp8=True), 6e-2),  # fp8 keeps 4 bits of each value.
    ],
    ids=["normal", "prefill", "low_latency_fp8"],
)
def test_the_ragged_transport_on_one_device(dispatcher, tolerance, platform):
    layer = awkward_layer(24, 4, bias=False)
    mesh = one_device_mesh(platform)
    assert_matches_one_device(layer, mesh, tolerance, dispatch=dispatcher, backend="reference")
