"""Small layers whose every value is nonzero."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from moe_jax import Activation
from moe_jax.nn import MoE

EVERYTHING = {
    "score": "sigmoid",
    "scale": 1.5,
    "use_bias": True,
    "use_router_bias": True,
    "use_selection_bias": True,
    "shared_size": 12,
    "use_shared_gate": True,
}

# The rules and structures that EVERYTHING lacks, to be added to it.
AND_THE_REST = {
    "use_router_norm": True,
    "logit_cap": 0.5,
    "use_expert_scale": True,
    "identity_experts": 3,
    "latent_size": 10,
    "use_latent_norm": True,
    "norm_eps": 0.05,
    "use_shared_bias": True,
    "shared_scale": 0.5,
    "shared_activation": Activation(limit=0.7),
}


def abstract_layer(**options):
    """H=16, I=8, E=6, k=2."""
    return nnx.eval_shape(lambda: MoE(16, 8, 6, 2, rngs=nnx.Rngs(0), **options))


def make_layer(seed=0, **options):
    """The values come from NumPy, as compiling JAX's generators would take most of the time."""
    rng = np.random.default_rng(seed)

    def draw(leaf):
        if leaf.dtype == jnp.int32:
            return jnp.asarray(rng.integers(6, size=leaf.shape, dtype=np.int32))
        return jnp.asarray(rng.normal(scale=0.3, size=leaf.shape).astype(leaf.dtype))

    return jax.tree.map(draw, abstract_layer(**options))


@jax.jit
def call(layer, x, **arguments):
    return layer(x, return_aux=True, **arguments)
