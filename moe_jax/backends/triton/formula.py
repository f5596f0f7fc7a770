"""A `Formula` in Triton. Its terms are unrolled while the kernel is compiled."""

import triton
import triton.language as tl

_NEAR_ZERO = tl.constexpr(0.125)


@triton.jit
def evaluate(h: tl.tensor, spec: tl.constexpr) -> tuple:
    """The value and the slope of the spec's formula."""
    values: tl.tuple = ()
    for _ in tl.static_range(len(spec.formula.terms)):
        values += (_term(h, values, spec),)
    return values[spec.formula.value], values[spec.formula.slope]


@triton.jit
def tanh(h: tl.tensor) -> tl.tensor:
    """Near zero, 2σ(2h) - 1 would lose its digits, so there it is the series."""
    square = h * h
    series = h + h * square * (square * (2 / 15) - 1 / 3)
    return tl.where(tl.abs(h) < _NEAR_ZERO, series, 2 * tl.sigmoid(2 * h) - 1)


@triton.jit
def _term(h: tl.tensor, values: tl.tuple, spec: tl.constexpr) -> tl.tensor:
    """The term that follows those with these values."""
    number: tl.constexpr = len(values)
    operation: tl.constexpr = spec.formula.terms[number].operation
    operands: tl.constexpr = spec.formula.terms[number].operands
    if operation == "input":
        value = h
    elif operation == "constant":
        value = tl.full(h.shape, spec.formula.terms[number].constant, tl.float32)
    elif operation == "select":
        value = tl.where(values[operands[0]] != 0, values[operands[1]], values[operands[2]])
    elif len(operands) == 1:
        value = _unary(values[operands[0]], operation)
    else:
        value = _binary(values[operands[0]], values[operands[1]], operation)
    return value


@triton.jit
def _unary(a: tl.tensor, operation: tl.constexpr) -> tl.tensor:
    if operation == "tanh":
        value = tanh(a)
    elif operation == "logistic":
        value = tl.sigmoid(a)
    else:  # Triton knows the others by the same names.
        value = getattr(tl, operation)(a)
    return value


@triton.jit
def _binary(a: tl.tensor, b: tl.tensor, operation: tl.constexpr) -> tl.tensor:
    if operation == "add":
        value = a + b
    elif operation == "sub":
        value = a - b
    elif operation == "mul":
        value = a * b
    elif operation == "div":
        value = a / b
    elif operation == "max":
        value = tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)
    elif operation == "min":
        value = tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)
    elif operation == "lt":
        value = a < b
    elif operation == "le":
        value = a <= b
    else:
        tl.static_assert(operation == "eq")
        value = a == b
    return value.to(tl.float32)
