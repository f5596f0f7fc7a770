"""An elementwise JAX function and its slope, as a list of a few operations that any kernel has."""

import functools
import math
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal
from jaxtyping import Array

Function = Callable[[Array], Array]
Value = TypeVar("Value")

# All values are float32. A comparison gives 1 or 0, and `select(c, a, b)` gives a unless c is 0.
OPERATIONS = (
    *("add", "sub", "mul", "div", "max", "min", "abs", "lt", "le", "eq", "select"),
    *("exp", "log", "tanh", "logistic", "erf", "sqrt", "sin", "cos"),
)
_COPIES = ("broadcast_in_dim", "convert_element_type", "copy", "name", "stop_gradient")
_CALLS = ("jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat2")
_PROBE = jax.ShapeDtypeStruct((2, 3), jnp.float32)


class Term(NamedTuple):
    """An "input", a "constant", or one of `OPERATIONS` on the terms with these numbers."""

    operation: str
    operands: tuple[int, ...] = ()
    constant: float = 0.0


class Formula(NamedTuple):
    """The terms in an order in which they can be computed, and the numbers of the two results."""

    terms: tuple[Term, ...]
    value: int
    slope: int

    def evaluate(
        self, operations: Mapping[str, Callable[..., Value]], h: Value, wanted: Sequence[int]
    ) -> list[Value]:
        """Those terms, at h. The operation "constant" is given h and the number."""

        @functools.cache
        def value_of(number: int) -> Value:
            operation, operands, constant = self.terms[number]
            if operation == "input":
                return h
            arguments = (h, constant) if operation == "constant" else map(value_of, operands)
            return operations[operation](*arguments)

        return [value_of(number) for number in wanted]


class NoFormula(Exception):
    """The function uses something that a formula cannot say."""


@functools.lru_cache(maxsize=256)
def check_elementwise(function: Function) -> None:
    """Raise unless it gives floats of its argument's shape, from nothing else that is traced."""
    with jax.enable_x64(False):
        program, result = jax.make_jaxpr(lambda h: function(h), return_shape=True)(_PROBE)
    is_float = jnp.issubdtype(getattr(result, "dtype", bool), jnp.floating)
    if not is_float or result.shape != _PROBE.shape:
        found = jax.tree.map(lambda array: f"{array.dtype}{list(array.shape)}", result)
        raise ValueError(
            f"An activation must be elementwise, but of float32{list(_PROBE.shape)}, "
            f"{name_of(function)} makes {found}. It is given the gate alone, and not gate and up."
        )
    if any(isinstance(constant, jax.core.Tracer) for constant in program.consts):
        raise ValueError(
            f"The activation {name_of(function)} closes over a traced array. It is compiled into "
            "the kernels, so it cannot have parameters: use grouped_matmul around it."
        )


@functools.lru_cache(maxsize=256)
def formula_of(function: Function) -> Formula:
    """Raises `NoFormula` with the reason if there is none."""

    def with_slope(h: Array) -> tuple[Array, Array]:
        value, pull_back = jax.vjp(function, h)
        return value, pull_back(jnp.ones_like(value))[0]

    with jax.enable_x64(False):
        program = jax.make_jaxpr(with_slope)(_PROBE)
    terms = _Terms()
    value, slope = terms.of_program(program, [terms.add("input")])
    return Formula(tuple(terms.numbers), value, slope)


def name_of(function: Function) -> str:
    return getattr(function, "__name__", None) or repr(function)


def _is_jax_gaussian(params: Mapping[str, Any]) -> bool:
    """The exp(-h²) in the slope of jax 0.12's erfc. It masks bits, which a formula cannot."""
    source = params["call_jaxpr"].debug_info.func_src_info if "call_jaxpr" in params else ""
    return source.startswith(f"exp_neg_sq at {Path(jax.__file__).parent}{os.sep}")


class _Terms:
    """Numbers the terms of a formula as they are made, and each only once."""

    def __init__(self) -> None:
        self.numbers: dict[Term, int] = {}

    def add(self, operation: str, *operands: int | float) -> int:
        """An operand is a term's number, or if it is a float, a constant."""
        numbers = tuple(self.constant(it) if isinstance(it, float) else it for it in operands)
        return self.numbers.setdefault(Term(operation, numbers), len(self.numbers))

    def constant(self, value: Any) -> int:
        entries = np.unique(np.asarray(value, np.float32))
        if entries.size != 1:
            raise NoFormula("it uses a table of constants")
        return self.numbers.setdefault(Term("constant", (), float(entries[0])), len(self.numbers))

    def of_program(self, program: Any, inputs: Sequence[int]) -> list[int]:
        """The numbers of a jaxpr's results."""
        jaxpr, constants = getattr(program, "jaxpr", program), getattr(program, "consts", ())
        variables = [*jaxpr.constvars, *jaxpr.invars]
        known = dict(zip(variables, [*map(self.constant, constants), *inputs], strict=True))

        def read(atom: Any) -> int:
            return self.constant(atom.val) if isinstance(atom, Literal) else known[atom]

        for equation in jaxpr.eqns:
            name, params = equation.primitive.name, equation.params
            operands = [read(atom) for atom in equation.invars]
            if _is_jax_gaussian(params):
                square = self.integer_power(operands[0], 2)
                results = [self.add("exp", self.add("mul", square, -1.0))]
            elif name in _CALLS:
                results = self.of_program(params.get("jaxpr") or params["call_jaxpr"], operands)
            else:
                results = [self.of_primitive(name, params, *operands)]
                if (dtype := equation.outvars[0].aval.dtype) not in (jnp.float32, jnp.bool):
                    raise NoFormula(f"it computes in {dtype}")
            known.update(zip(equation.outvars, results, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def of_primitive(self, name: str, params: Mapping[str, Any], *operands: int) -> int:
        add = self.add
        if name in OPERATIONS:
            return add(name, *operands)
        match name, operands:
            case "convert_element_type", [a] if params["new_dtype"] == jnp.bool:
                return add("sub", 1.0, add("eq", a, 0.0))
            case _, [a] if name in _COPIES:
                return a
            case "add_any", [a, b]:
                return add("add", a, b)
            case "gt" | "ge", [a, b]:
                return add("lt" if name == "gt" else "le", b, a)
            case "ne", [a, b]:
                return add("select", add("eq", a, b), 0.0, 1.0)
            case "and", [a, b]:
                return add("select", a, b, 0.0)
            case "or", [a, b]:
                return add("select", a, 1.0, b)
            case "not", [a]:
                return add("select", a, 0.0, 1.0)
            case "select_n", [which, if_not, if_so]:
                return add("select", which, if_so, if_not)
            case "is_finite", [a]:
                return add("lt", add("abs", a), math.inf)
            case "clamp", [low, a, high]:
                return add("min", add("max", a, low), high)
            case "neg", [a]:
                return add("mul", a, -1.0)
            case "sign", [a]:
                return add(
                    "select", add("lt", 0.0, a), 1.0, add("select", add("lt", a, 0.0), -1.0, a)
                )
            case "square", [a]:
                return add("mul", a, a)
            case "one_minus_square", [a]:
                return add("sub", 1.0, add("mul", a, a))
            case "rsqrt", [a]:
                return add("div", 1.0, add("sqrt", a))
            case "erfc", [a]:
                return add("sub", 1.0, add("erf", a))
            case "exp2", [a]:
                return add("exp", add("mul", a, math.log(2)))
            case "expm1", [a]:
                return add("sub", add("exp", a), 1.0)
            case "log1p", [a]:
                return add("log", add("add", a, 1.0))
            case "integer_pow", [a]:
                return self.integer_power(a, params["y"])
            case "pow", [a, b]:
                return self.power(a, b)
        raise NoFormula(f"it uses {name}")

    def power(self, base: int, exponent: int) -> int:
        """A negative base has only whole powers, so an exponent that is constant is looked at."""
        constants = {"constant": lambda _, value: value, "sub": lambda a, b: a - b}
        try:
            (value,) = Formula(tuple(self.numbers), 0, 0).evaluate(constants, math.nan, [exponent])
        except KeyError:
            value = math.nan
        if value.is_integer():
            return self.integer_power(base, int(value))
        return self.add("exp", self.add("mul", exponent, self.add("log", base)))

    def integer_power(self, base: int, exponent: int) -> int:
        if exponent < 0:
            return self.add("div", 1.0, self.integer_power(base, -exponent))
        if exponent < 2:
            return base if exponent else self.constant(1)
        half = self.integer_power(base, exponent // 2)
        square = self.add("mul", half, half)
        return self.add("mul", square, base) if exponent % 2 else square
