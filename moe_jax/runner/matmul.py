"""The derivative of a backend's grouped matmul."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from moe_jax.backends.base import Backend
from moe_jax.backends.xla import XLA
from moe_jax.experts import Matrices
from moe_jax.quant.array import QuantizedArray
from moe_jax.runner.opaque import reverse_mode_only, run_opaque


def differentiable_matmul(
    backend: Backend,
    fallback: Backend | None,
    lhs: Float[Array, "M K"],
    rhs: Matrices,
    bounds: Int[Array, " G+1"],
    transpose_rhs: bool,
    dtype: jnp.dtype,
    precision: jax.lax.PrecisionLike,
) -> Float[Array, "M N"]:
    """`backend.matmul`, ready for `grad` and `vmap`."""
    weight_gradient = backend.weight_gradient

    def bind(backend: Backend, transpose_rhs: bool, dtype: jnp.dtype) -> Any:
        return functools.partial(
            backend.matmul, transpose_rhs=transpose_rhs, dtype=dtype, precision=precision
        )

    if weight_gradient is None:
        return bind(backend, transpose_rhs, dtype)(lhs, rhs, bounds)

    def product(lhs: Array, rhs: Matrices, bounds: Array, transpose: bool, dtype: jnp.dtype) -> Array:
        spare = fallback and bind(fallback, transpose, dtype)
        return run_opaque(bind(backend, transpose, dtype), spare, lhs, rhs, bounds)

    def outer_by_autodiff(left: Array, right: Array, bounds: Array) -> Array:
        assert fallback is not None
        zeros = jnp.zeros_like(left, shape=(len(bounds) - 1, left.shape[1], right.shape[1]))
        matmul = bind(fallback, False, right.dtype)
        return jax.vjp(lambda matrices: matmul(left, matrices, bounds), zeros)[1](right)[0]

    @jax.custom_vjp
    def matmul(lhs: Array, rhs: Matrices, bounds: Array) -> Array:
        return product(lhs, rhs, bounds, transpose_rhs, dtype)

    def backward(saved: tuple[Array, Matrices, Array], dout: Array) -> tuple[Array, Array | None, None]:
        lhs, rhs, bounds = saved
        if isinstance(rhs, QuantizedArray):  # Kernels read these along one axis only.
            by_xla = functools.partial(bind(XLA, transpose_rhs, dtype), rhs=rhs, bounds=bounds)
            return jax.vjp(by_xla, lhs)[1](dout)[0], None, None
        dout = dout.astype(lhs.dtype)
        factors = (dout, lhs) if transpose_rhs else (lhs, dout)
        outer = functools.partial(weight_gradient, precision=precision)
        drhs = run_opaque(outer, fallback and outer_by_autodiff, *factors, bounds)
        return product(dout, rhs, bounds, not transpose_rhs, lhs.dtype), drhs, None

    matmul.defvjp(lambda *inputs: (product(*inputs, transpose_rhs, dtype), inputs), backward)
    return matmul(*reverse_mode_only((lhs, rhs)), bounds)
