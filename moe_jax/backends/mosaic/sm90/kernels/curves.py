"""The activations' special functions and their slopes, in the GPU's cheapest instructions."""

import functools
import math
import operator
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from moe_jax.activation import Curves
from moe_jax.formula import Function, formula_of


def _sigmoid(z: Array) -> Array:
    """The hardware has tanh as one instruction, where exp and a division are two."""
    return 0.5 * lax.tanh(0.5 * z) + 0.5


def _sigmoid_and_slope(z: Array) -> tuple[Array, Array]:
    """Two more instructions, where differentiating through tanh takes six."""
    value = _sigmoid(z)
    return value, value - value * value


def _erf_and_slope(z: Array) -> tuple[Array, Array]:
    """From jax 0.12, erf's own rule asks exp for an accuracy that kernels do not offer."""
    return lax.erf(z), 2 / math.sqrt(math.pi) * jnp.exp(-z * z)


def _as_number(compare: Callable[[Array, Array], Array]) -> Callable[[Array, Array], Array]:
    return lambda a, b: lax.select(compare(a, b), jnp.ones_like(a), jnp.zeros_like(a))


_OPERATIONS: dict[str, Callable[..., Array]] = {
    **{name: getattr(lax, name) for name in ("add", "sub", "mul", "div", "max", "min", "abs")},
    **{name: getattr(lax, name) for name in ("exp", "log", "tanh", "erf", "sqrt", "sin", "cos")},
    **{name: _as_number(getattr(operator, name)) for name in ("lt", "le", "eq")},
    "select": lambda which, a, b: lax.select(which != 0, a, b),
    "logistic": _sigmoid,
    "constant": jnp.full_like,
}


def _own(function: Function, h: Array) -> Array:
    formula = formula_of(function)
    return formula.evaluate(_OPERATIONS, h, [formula.value])[0]


def _own_and_slope(function: Function, h: Array) -> Sequence[Array]:
    formula = formula_of(function)
    return formula.evaluate(_OPERATIONS, h, [formula.value, formula.slope])


def _differentiable(value_and_slope: Callable[[Array], Sequence[Array]]) -> Function:
    def rule(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
        value, slope = value_and_slope(*primals)
        return value, tangents[0] * slope

    function = jax.custom_jvp(lambda z: value_and_slope(z)[0])
    function.defjvp(rule)
    return function


FAST_CURVES = Curves(_sigmoid, lax.erf, _own)
# For use under `jax.vjp` only: Mosaic cannot lower a `custom_jvp` that is left in a kernel.
CURVES_WITH_SLOPES = Curves(
    _differentiable(_sigmoid_and_slope),
    _differentiable(_erf_and_slope),
    lambda function, h: _differentiable(functools.partial(_own_and_slope, function))(h),
)
