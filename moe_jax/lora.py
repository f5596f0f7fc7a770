"""Low-rank updates to frozen experts, and the shapes they may come in."""

import dataclasses
import math
import numbers
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from moe_jax.experts import Experts, is_plain_float, scheme_of, sizes_of
from moe_jax.exporting import register_record
from moe_jax.routing.record import checked_ids, narrow_ids

FACTORS = ("up_a", "up_b", "down_a", "down_b")


@register_record
@dataclasses.dataclass(frozen=True)
class LoRA:
    """The layer acts as if w13 were w13 + scale·up_b·up_a, and w2 were w2 + scale·down_b·down_a.

    The factors are [outputs, inputs] in either layout of the experts. The rank r is any from 1 on,
    and the two pairs' may differ. For `adapter_ids`, each array has a leading axis of adapters.

    Attributes:
        up_a: [E, r, H], or [E, 2, r, H] if gate and up have their own.
        up_b: [E, 2, I, r], gate then up. [E, I, r] if not gated.
        down_a: [E, r, I].
        down_b: [E, H, r].
        scale: a static number, often written alpha / r.
    """

    up_a: Float[Array, "... r H"]
    up_b: Float[Array, "... I r"]
    down_a: Float[Array, "... r I"]
    down_b: Float[Array, "... H r"]
    scale: float = dataclasses.field(default=1.0, metadata={"static": True})

    def __post_init__(self) -> None:
        if not isinstance(self.scale, numbers.Real):
            raise TypeError(
                f"LoRA's scale is static, so it must be a Python number, not a "
                f"{type(self.scale).__name__}. Multiply the b's by one that is traced."
            )
        if not math.isfinite(self.scale):
            raise ValueError(f"LoRA's scale={self.scale} must be finite.")
        object.__setattr__(self, "scale", float(self.scale))


class Adapters(NamedTuple):
    """A layer's updates. The shared expert's are those of a stack of one."""

    routed: LoRA | None
    shared: LoRA | None


class Update(NamedTuple):
    """What is added to G matrices [N, K], short of the scale: b·a."""

    a: Float[Array, "G r K"]
    b: Float[Array, "G N r"]


def factors_of(lora: LoRA) -> dict[str, Any]:
    return {name: getattr(lora, name) for name in FACTORS}


def count_adapters(lora: LoRA) -> int | None:
    """A, or None if the factors have no axis of adapters."""
    return lora.down_a.shape[0] if lora.down_a.ndim == 4 else None


def virtual_ids(
    ids: Int[Array, "T k"], adapter_ids: Int[Array, " T"], num_experts: int, adapters: int
) -> Int[Array, "T k"]:
    """expert·(A + 1) + adapter, where adapter A is none. A skipped slot's is past all of those.

    One sort then orders the rows by expert and, within each, by adapter. So every (A + 1)-th of
    the virtual experts' bounds is a real expert's.
    """
    adapter = checked_ids(adapter_ids, adapters)[:, None]
    return checked_ids(ids, num_experts) * (adapters + 1) + adapter


def updates_of(lora: LoRA) -> tuple[Update, Update]:
    """Those of w13, as [parts·I, H], and of w2, for each expert or each virtual expert."""
    up_a, up_b, down_a, down_b = factors_of(lora).values()
    if count_adapters(lora) is not None:
        up_a, up_b, down_a, down_b = map(_by_virtual_expert, (up_a, up_b, down_a, down_b))
    if up_a.ndim == 4:  # Two updates of rank r are one of rank 2r, whose b is block-diagonal.
        is_own = jnp.eye(up_a.shape[1], dtype=bool)[None, :, None, :, None]
        up_a = up_a.reshape(len(up_a), -1, up_a.shape[-1])
        up_b = jnp.where(is_own, up_b[..., None, :], 0)
    return Update(up_a, up_b.reshape(len(up_b), -1, up_a.shape[1])), Update(down_a, down_b)


def checked_adapter_ids(
    x: Float[Array, "... H"], lora: LoRA | None, adapter_ids: Any
) -> Int[Array, "..."] | None:
    """The ids as an array, if they suit x and a `lora` that has passed `check_lora`."""
    adapters = None if lora is None else count_adapters(lora)
    if adapter_ids is None:
        if adapters is not None:
            raise ValueError(
                f"The LoRA holds {adapters} adapters, so adapter_ids must say which one each "
                "token takes, or -1 for none."
            )
        return None
    if adapters is None:
        found = "there is no LoRA" if lora is None else "the LoRA's factors have no such axis"
        raise ValueError(f"adapter_ids choose along a leading axis of adapters, but {found}.")
    ids = narrow_ids(adapter_ids)
    if not jnp.issubdtype(ids.dtype, jnp.integer):
        raise TypeError(f"adapter_ids is {ids.dtype}; it must be integers.")
    if ids.shape != x.shape[:-1]:
        raise ValueError(
            f"adapter_ids has shape {ids.shape}, but x of shape {x.shape} needs {x.shape[:-1]}: "
            "one for each token. jnp.broadcast_to gives a sequence's tokens the same one."
        )
    return ids


def check_lora(lora: LoRA | None, experts: Experts, *, gated: bool) -> None:
    """Raise unless it is None, or its factors agree with each other and with the experts."""
    if lora is None:
        return
    if not isinstance(lora, LoRA):
        raise TypeError(
            f"lora must be a LoRA(up_a, up_b, down_a, down_b), not {type(lora).__name__}."
        )
    for name, factor in factors_of(lora).items():
        if not hasattr(factor, "shape") or scheme_of(factor):
            raise TypeError(f"LoRA's {name} must be an array, not {type(factor).__name__}.")
        if not is_plain_float(factor.dtype):
            raise TypeError(
                f"LoRA's {name} is {factor.dtype}; it must be a float of 16 bits or more."
            )
        if factor.ndim < 3 or 0 in factor.shape:
            raise ValueError(
                f"LoRA's {name} has shape {factor.shape}; it must be a matrix for each expert, "
                "with a rank of at least 1."
            )
    count, hidden, inner = sizes_of(experts)
    stack = (count,) if count_adapters(lora) is None else (len(lora.down_a), count)
    parts, up_rank, down_rank = (2,) * gated, lora.up_a.shape[-2], lora.down_a.shape[-2]
    allowed: dict[str, dict[str, tuple[int, ...]]] = {
        "down_a": {"r, I": (down_rank, inner)},
        "down_b": {"H, r": (hidden, down_rank)},
        "up_a": {"r, H": (up_rank, hidden), f"{'2, ' * gated}r, H": (*parts, up_rank, hidden)},
        "up_b": {f"{'2, ' * gated}I, r": (*parts, inner, up_rank)},
    }
    for name, forms in allowed.items():
        if (shape := getattr(lora, name).shape) not in [(*stack, *it) for it in forms.values()]:
            axes = "A, E" if len(stack) == 2 else "E"
            needs = (f"[{axes}, {form}] = {(*stack, *sides)}" for form, sides in forms.items())
            raise ValueError(
                f"LoRA's {name} has shape {shape}, but experts of E={count}, H={hidden} and "
                f"I={inner}, and an activation with gated={gated}, need {' or '.join(needs)}."
            )


def _by_virtual_expert(factor: Float[Array, "A E ..."]) -> Float[Array, "E*(A+1) ..."]:
    with_none = jnp.concatenate([factor, jnp.zeros_like(factor[:1])])
    return with_none.swapaxes(0, 1).reshape(-1, *factor.shape[2:])
