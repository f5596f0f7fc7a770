"""Small layers whose every value is nonzero."""

import jax
import jax.numpy as jnp
from flax import nnx

from moe_jax.nn import MoE
from tests.routing.oracle import normal

EVERYTHING = {
    "score": "sigmoid",
    "scale": 1.5,
    "use_bias": True,
    "use_router_bias": True,
    "use_selection_bias": True,
    "shared_size": 12,
    "use_shared_gate": True,
}


def make_layer(seed=0, **options):
    """H=16, I=8, E=6, k=2."""
    layer = MoE(16, 8, 6, 2, bias_init=nnx.initializers.normal(0.3), rngs=nnx.Rngs(seed), **options)
    if layer.selection_bias is not None:
        layer.selection_bias.set_value(jnp.asarray(0.1 * normal(6, seed=seed)))
    return layer


@jax.jit
def call(layer, x, **arguments):
    return layer(x, return_aux=True, **arguments)
