"""A function's formula gives its values and its slopes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from moe_jax.formula import OPERATIONS, NoFormula, formula_of
from tests.layers import OWN_FUNCTIONS, assert_close, normal

BY_NUMPY = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "abs": np.abs,
    "max": np.maximum,
    "min": np.minimum,
    "lt": np.less,
    "le": np.less_equal,
    "eq": np.equal,
    **{name: getattr(np, name) for name in ("exp", "log", "tanh", "sqrt", "sin", "cos")},
    "erf": jax.scipy.special.erf,
    "logistic": lambda h: 1 / (1 + np.exp(-h)),
    "select": lambda which, a, b: np.where(which != 0, a, b),
    "constant": np.full_like,
}


@pytest.mark.parametrize("name", OWN_FUNCTIONS)
def test_values_and_slopes_are_the_functions(name):
    function, h = OWN_FUNCTIONS[name], normal(0, (400,), scale=3)
    formula = formula_of(function)

    with np.errstate(all="ignore"):
        got = formula.evaluate(BY_NUMPY, h, [formula.value, formula.slope])

    assert {term.operation for term in formula.terms} <= {"input", "constant", *OPERATIONS}
    assert_close(got, list(jax.jit(jax.vmap(jax.value_and_grad(function)))(h)), 1e-5)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (jax.nn.softmax, "uses reduce_max"),
        (lambda h: h.astype("bfloat16").astype("float32"), "computes in bfloat16"),
        (lambda h: h * np.float32([[1, 2, 3]]), "table of constants"),
        (jnp.floor, "uses floor"),
    ],
)
def test_what_a_formula_cannot_say_is_named(function, reason):
    with pytest.raises(NoFormula, match=reason):
        formula_of(function)
