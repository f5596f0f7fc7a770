"""What happens between an expert's two matrix products."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from moe_jax.formula import Function, check_elementwise

_NAMES = ("silu", "gelu", "gelu_tanh", "relu2")


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Activation:
    """An expert's nonlinearity: f(G)·U from gate G and up U, or f(h) if not gated.

    Attributes:
        name: f, one of "silu", "gelu" (the erf form), "gelu_tanh" and "relu2", or an elementwise
            JAX function of float32 arrays. A new function object is compiled anew, as by `jit`.
        gated: whether the first product has a gate half and an up half.
        alpha: with `limit`, gpt-oss's form G′·σ(alpha·G′)·(U′ + 1), where G′ = min(G, limit).
        limit: clips U to U′ in ±limit and caps the gate, as `clamp` says. Gated silu only.
        clamp: "after" gives min(silu(G), limit)·U′ and "before" gives silu(G′)·U′.
        softcaps: (a, b) give a·tanh(G/a)·σ(G)·b·tanh(U/b), as in Kimi-K3. Gated silu only.
    """

    name: str | Function = "silu"
    _: dataclasses.KW_ONLY
    gated: bool = True
    alpha: float | None = None
    limit: float | None = None
    clamp: Literal["after", "before"] = "after"
    softcaps: tuple[float, float] | None = None

    def __post_init__(self) -> None:
        if callable(self.name):
            check_elementwise(self.name)
        elif self.name not in _NAMES:
            raise ValueError(
                f"Unknown activation {self.name!r}. Known: {', '.join(_NAMES)}. "
                "For another, pass a JAX function."
            )
        if self.clamp not in ("after", "before"):
            raise ValueError(f"clamp={self.clamp!r} must be 'after' or 'before'.")
        if self.softcaps is not None:
            self._check_softcaps(self.softcaps)
        if self.limit is None:
            if self.alpha is not None or self.clamp != "after":
                given = f"clamp={self.clamp!r}" if self.alpha is None else f"alpha={self.alpha}"
                raise ValueError(f"{given} needs a limit (gpt-oss has alpha=1.702, limit=7).")
        elif self.name != "silu" or not self.gated:
            raise ValueError(
                f"limit={self.limit} needs gated silu, not {self.name} with gated={self.gated}."
            )
        elif not self.limit > 0:
            raise ValueError(f"limit={self.limit} must be positive.")

    def _check_softcaps(self, caps: tuple[float, float]) -> None:
        if not (isinstance(caps, tuple) and len(caps) == 2 and all(0 < c < math.inf for c in caps)):
            raise ValueError(f"softcaps={caps!r} must be a tuple of two positive finite numbers.")
        if self.name != "silu" or not self.gated or self.limit is not None:
            raise ValueError(f"softcaps={caps} needs gated silu with no limit.")


ActivationLike = str | Function | Activation


def as_activation(activation: ActivationLike) -> Activation:
    """A bare name or function means its gated form."""
    return activation if isinstance(activation, Activation) else Activation(activation)


class Curves(NamedTuple):
    """The special functions behind the activations. A kernel brings cheaper ones."""

    sigmoid: Callable[[Array], Array] = jax.nn.sigmoid
    erf: Callable[[Array], Array] = jax.lax.erf
    own: Callable[[Function, Array], Array] = lambda function, h: function(h).astype(h.dtype)


def activate(
    activation: Activation, parts: Sequence[Float[Array, "*shape"]], curves: Curves | None = None
) -> Float[Array, "*shape"]:
    """Apply `activation` to `parts`, which is (gate, up), or (h,) if it is not gated."""
    curves, limit = curves or Curves(), activation.limit
    if not activation.gated:
        return _nonlinearity(activation.name, parts[0], curves)
    gate, up = parts
    if activation.softcaps is not None:
        a, b = activation.softcaps
        return a * jnp.tanh(gate / a) * curves.sigmoid(gate) * (b * jnp.tanh(up / b))
    if limit is None:
        return _nonlinearity(activation.name, gate, curves) * up
    up = _at_most(jnp.where(up < -limit, -limit, up), limit)
    if activation.alpha is not None:
        gate = _at_most(gate, limit)
        return gate * curves.sigmoid(activation.alpha * gate) * (up + 1)
    if activation.clamp == "before":
        return _nonlinearity("silu", _at_most(gate, limit), curves) * up
    return _at_most(_nonlinearity("silu", gate, curves), limit) * up


def _at_most(value: Array, limit: float) -> Array:
    # Unlike jnp.minimum, this passes the whole gradient at a tie, as torch.clamp does.
    return jnp.where(value > limit, limit, value)


def _nonlinearity(name: str | Function, h: Array, curves: Curves) -> Array:
    if callable(name):
        return curves.own(name, h)
    if name == "silu":
        return h * curves.sigmoid(h)
    if name == "gelu":
        return 0.5 * h * (1 + curves.erf(h * math.sqrt(0.5)))
    if name == "gelu_tanh":  # (1 + tanh z) / 2 = σ(2z)
        return h * curves.sigmoid(math.sqrt(8 / math.pi) * (h + 0.044715 * h * h * h))
    positive = jnp.where(h < 0, 0, h)
    return positive * positive
