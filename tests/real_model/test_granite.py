"""Granite 3.1's MoE layers against transformers, on the activations of a real forward pass."""

import copy

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from moe_jax.nn import MoE
from moe_jax.routing.record import Routing

pytestmark = [pytest.mark.real_model, pytest.mark.timeout(1800)]

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
LAYERS = range(24)
TEXT = """The lighthouse keeper counted 317 steps to the lamp, as she had every night since 1962.
Le brouillard montait de la mer, und niemand wusste, wann das Schiff kommen würde.

def mean(values):
    return sum(values) / len(values)

If a train covers 120 km in 1.5 hours, its average speed is 80 km/h."""


@pytest.fixture(scope="module")
def torch():
    import torch  # Not at the top: collecting these tests must work without it.

    with torch.no_grad():
        yield torch


@pytest.fixture(scope="module")
def blocks(torch):
    """Each layer's MoE block, in bfloat16 as published, with the input [T, H] that it received."""
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
    tokens = transformers.AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt")
    seen = []
    hooks = [
        layer.block_sparse_moe.register_forward_pre_hook(
            lambda block, inputs: seen.append((block, inputs[0][0].clone()))
        )
        for layer in model.model.layers
    ]
    model.model(**tokens)
    for hook in hooks:
        hook.remove()
    return seen


@jax.jit
def call(layer, x, routing=None):
    return layer(x, routing=routing, return_aux=True)


def worst_token_error(y, expected):
    expected = expected.float().numpy()
    error = np.linalg.norm(np.asarray(y, np.float32) - expected, axis=-1)
    worst = (error / np.linalg.norm(expected, axis=-1)).max()
    print(f"worst relative error of {len(error)} tokens: {worst:.2e}")
    return worst


@pytest.mark.parametrize("number", LAYERS)
def test_float32_routes_and_computes_as_transformers_does(blocks, number):
    block, x = blocks[number]
    block, x = copy.deepcopy(block).float(), x.float()

    y, aux = call(MoE.from_pretrained(MODEL, layer=number, dtype=jnp.float32), x.numpy())

    _, _, ids = block.router(x)
    np.testing.assert_array_equal(np.sort(aux.routing.ids), np.sort(ids.numpy()))
    assert worst_token_error(y, block(x[None])[0]) < 1e-4


@pytest.mark.parametrize("number", LAYERS)
def test_bfloat16_matches_given_the_same_routing(blocks, number):
    block, x = blocks[number]
    _, weights, ids = block.router(x)
    routing = Routing(ids.int().numpy(), weights.float().numpy())

    layer = MoE.from_pretrained(MODEL, layer=number, dtype=jnp.bfloat16)
    y, _ = call(layer, x.float().numpy(), routing)

    assert y.dtype == jnp.bfloat16
    assert worst_token_error(y, block(x[None])[0]) < 2e-2
