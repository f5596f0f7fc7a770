"""What the layer keeps beside its parameters, and what it reports beside its output."""

import dataclasses

from flax import nnx
from jaxtyping import Array, Float, Int

from moe_jax.exporting import register_record
from moe_jax.routing.record import Routing


class RouterState(nnx.Variable):
    """Saved with the layer but not trained: the selection bias and the hash table."""


class QuantizedWeights(nnx.Variable):
    """Saved with the layer but not trained: a `QuantizedArray` of expert matrices."""


# Their collections under Linen.
nnx.register_variable_name("router_state", RouterState)
nnx.register_variable_name("quantized_weights", QuantizedWeights)


@register_record
@dataclasses.dataclass(frozen=True)
class MoEAux:
    """What one call of `MoE` did. Padding counts nowhere, and the losses have no coefficient.

    Attributes:
        routing: the routing that the experts were given, after the capacity factor's drops.
        counts: the slots that asked for each expert, before any drops; int32.
        dropped: the slots lost to the capacity factor or to a dispatcher's capacity; int32.
        balance_loss: `load_balance_loss` over all tokens.
        sequence_balance_loss: the same within each sequence, which is x's last axis but one.
        z_loss: `z_loss` of the router's logits.
    """

    routing: Routing
    counts: Int[Array, " E"]
    dropped: Int[Array, ""]
    balance_loss: Float[Array, ""]
    sequence_balance_loss: Float[Array, ""]
    z_loss: Float[Array, ""]
