"""A Mixture-of-Experts layer for JAX on GPUs."""

from typing import TYPE_CHECKING, Any

from moe_jax.activation import Activation
from moe_jax.backends.base import Backend
from moe_jax.experts import Experts
from moe_jax.lora import LoRA
from moe_jax.parallel import expert_parallel
from moe_jax.plan import Plan, make_plan, permute, unpermute
from moe_jax.quant.array import QuantizedArray
from moe_jax.quant.prequantized import quantized_array
from moe_jax.quantization import dequantize, quantize
from moe_jax.routing.balance import (
    load_balance_loss,
    sequence_balance_loss,
    update_selection_bias,
    z_loss,
)
from moe_jax.routing.capacity import apply_capacity
from moe_jax.routing.record import Routing
from moe_jax.runner.fused import fused_moe
from moe_jax.runner.grouped import grouped_matmul, grouped_mlp
from moe_jax.runner.registry import choose_backend, register_backend
from moe_jax.runner.route import route
from moe_jax.tiling import Tiling
from moe_jax.tuning.record import Tuning

if TYPE_CHECKING:
    from moe_jax.nn import MoE, save_adapter, save_pretrained

__all__ = [
    "Activation",
    "Backend",
    "Experts",
    "LoRA",
    "MoE",
    "Plan",
    "QuantizedArray",
    "Routing",
    "Tiling",
    "Tuning",
    "apply_capacity",
    "choose_backend",
    "dequantize",
    "expert_parallel",
    "fused_moe",
    "grouped_matmul",
    "grouped_mlp",
    "load_balance_loss",
    "make_plan",
    "permute",
    "quantize",
    "quantized_array",
    "register_backend",
    "route",
    "save_adapter",
    "save_pretrained",
    "sequence_balance_loss",
    "unpermute",
    "update_selection_bias",
    "z_loss",
]


def __getattr__(name: str) -> Any:
    if name in ("MoE", "save_adapter", "save_pretrained"):
        from moe_jax import nn  # Flax is slow to import, and the other names do not need it.

        return getattr(nn, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
