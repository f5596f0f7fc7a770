"""Derivatives of rounding, which has no useful one of its own."""

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array, Float


@jax.custom_jvp
def straight_through(exact: Array, rounded: Array) -> Array:
    """The value of `rounded`, with the derivative of `exact`."""
    return rounded


straight_through.defjvps(lambda tangent, *_: tangent, None)


@jax.custom_jvp
def refuse_gradient(scales: Float[Array, "..."], source: Float[Array, ""]) -> Array:
    """`scales`, from which no gradient may go back to `source`, one of the values they scale.

    The error comes only if a gradient arrives, so that a `stop_gradient` further on avoids it.
    In forward mode that cannot be known, and the tangent is NaN.
    """
    return scales


def _tangent(tangent: Array, scales: Array, *_: Array) -> Array:
    return _REFUSAL.bind(tangent) * jnp.ones_like(scales)


def _not_a_number(tangent: Array) -> Array:
    return tangent * jnp.nan


def _raise(*_: object) -> None:
    raise TypeError(
        "A gradient reached quantised matrices on its way to the floats that they were rounded "
        "from, and their codes cannot carry it. It passes straight through "
        "dequantize(quantize(experts, ...)) if no jit, scan or tree map lies between the two "
        "calls. To leave the weights untrained, quantise jax.lax.stop_gradient(experts)."
    )


refuse_gradient.defjvps(None, _tangent)

_REFUSAL = Primitive("refuse_gradient")
_REFUSAL.def_impl(_not_a_number)
_REFUSAL.def_abstract_eval(lambda tangent: tangent)
mlir.register_lowering(_REFUSAL, mlir.lower_fun(_not_a_number, multiple_results=False))
batching.defvectorized(_REFUSAL)
ad.deflinear2(_REFUSAL, _raise)
