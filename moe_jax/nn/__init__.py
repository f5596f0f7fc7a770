"""The layer as a Flax NNX module."""

from moe_jax.nn.moe import MoE
from moe_jax.nn.restoring import restore
from moe_jax.nn.saving import save_adapter, save_pretrained
from moe_jax.nn.state import MoEAux
from moe_jax.nn.variables import QuantizedWeights, RouterState

__all__ = [
    "MoE",
    "MoEAux",
    "QuantizedWeights",
    "RouterState",
    "restore",
    "save_adapter",
    "save_pretrained",
]
