"""The layer's state, how its parts see it, and what the layer reports beside its output."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal, TypeVar

from flax import nnx
from jax.sharding import NamedSharding
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from moe_jax.experts import Experts, Prepared, scheme_of
from moe_jax.exporting import register_record
from moe_jax.quant.trained import with_master
from moe_jax.quantization import rounded_for_training
from moe_jax.routing.record import Routing

Part = TypeVar("Part")


@dataclasses.dataclass(frozen=True)
class Entry:
    """One array of the state, before it has a value.

    Attributes:
        kind: "matrices" [..., outputs, inputs] and "biases" start from the layer's initialisers,
            and "gains" at 1. Not trained are "offsets", float32 zeros, and a "table" of expert ids.
        sharding: None means whole on every device.
        choices: the number of experts that a table picks from.
    """

    kind: Literal["matrices", "biases", "gains", "offsets", "table"]
    shape: tuple[int, ...]
    sharding: NamedSharding | None = None
    choices: int = 0


# By the attribute's name, which is also its name in saved state. None is an entry not in use.
Entries = dict[str, Entry | None]


def part_of(layer: nnx.Module, part: type[Part]) -> Part:
    """The dataclass `part`, each field holding the value of the layer's attribute of that name.

    A part is made for each use, so the layer's state stays flat and its attributes assignable.
    """
    fields = dataclasses.fields(part)  # type: ignore[arg-type]
    return part(*(_value(getattr(layer, field.name)) for field in fields))


def _value(attribute: Any) -> Any:
    return attribute.get_value() if isinstance(attribute, nnx.Variable) else attribute


def with_casts(
    experts: Experts, casts: Sequence[Any], dtype: DTypeLike, scheme: str | None
) -> Experts:
    """What a call in `dtype` takes for parameters whose `casts` `prepared` may have made."""
    if scheme is not None and scheme_of(casts[0]) != scheme:
        return rounded_for_training(experts, scheme)

    def with_cast(matrices: Any, cast: Any) -> Any:
        if scheme is not None:
            return with_master(cast, matrices)
        is_usable = cast is not None and not scheme_of(cast) and cast.dtype == dtype
        return Prepared(matrices, cast) if is_usable else matrices

    w13, w2 = map(with_cast, (experts.w13, experts.w2), casts)
    return dataclasses.replace(experts, w13=w13, w2=w2)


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
