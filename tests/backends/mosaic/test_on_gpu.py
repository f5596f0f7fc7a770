"""The whole backend on a GPU: its choice, and its one-token path under transforms."""

import functools
import operator

import jax
import pytest

from moe_jax import (
    Routing,
    choose_backend,
    fused_moe,
    quantize,
)
from tests.big_layers import big_layer
from tests.layers import assert_close, assert_conforms, random_layer, with_gradients

pytestmark = pytest.mark.gpu


@pytest.mark.filterwarnings("ignore:.*slow xla backend")
def test_auto_picks_mosaic_only_where_it_can():
    layer = jax.device_put(random_layer(dtype="bfloat16"))
    assert choose_backend(layer.x, layer.experts).name == "mosaic"
    assert_close(with_gradients(layer), with_gradients(layer, backend="mosaic"), 0)

    for other in (random_layer(), random_layer(hidden=20, dtype="bfloat16")):
        assert choose_backend(other.x, other.experts).name != "mosaic"
        assert_conforms(other)


def test_auto_serves_arrays_that_live_on_the_cpu():
    assert_conforms(jax.device_put(random_layer(dtype="bfloat16"), jax.devices("cpu")[0]))


@pytest.mark.parametrize("scheme", ["fp8_block", "int8_channel"])
def test_single_tokens_with_8_bit_experts_of_their_own(scheme):
    x, routing, experts = big_layer(3, 392, 136, 12, 2)
    lone = jax.tree.map(
        lambda array: array[:, None], (x, Routing(routing.ids % 4, routing.weights))
    )
    stacks = jax.tree.map(lambda array: array.reshape(3, 4, *array.shape[1:]), experts)
    layers = *lone, jax.vmap(functools.partial(quantize, scheme=scheme))(stacks)
    run = functools.partial(fused_moe, backend="mosaic")

    together = jax.vmap(run)(*layers)

    for index in range(3):
        alone = run(*jax.tree.map(operator.itemgetter(index), layers))
        assert_close(together[index], alone, 0)


def test_one_8_bit_token_on_a_mesh():
    x, routing, experts = big_layer(1, 392, 136, 4, 2)
    run = functools.partial(fused_moe, experts=quantize(experts, "fp8_block"), backend="mosaic")
    mesh = jax.sharding.Mesh(jax.devices()[:1], ["data"])
    on_mesh = jax.shard_map(run, mesh=mesh, in_specs=jax.P("data"), out_specs=jax.P("data"))
    assert_close(jax.jit(on_mesh)(x, routing), run(x, routing), 0)
