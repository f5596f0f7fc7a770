"""The derivative of a backend's grouped GEMM."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from moe_jax.backends.xla import XLA
from moe_jax.experts import Matrices
from moe_jax.quant.array import QuantizedArray
from moe_jax.runner.kernel_call import call_kernels, reverse_mode_only, warn_if_lowered_for_gpu
from moe_jax.runner.registry import Selected


def differentiable_matmul(
    selected: Selected,
    lhs: Float[Array, "M K"],
    rhs: Matrices,
    bounds: Int[Array, " G+1"],
    transpose_rhs: bool,
    dtype: jnp.dtype,
    precision: jax.lax.PrecisionLike,
) -> Float[Array, "M N"]:
    """The selected backend's `matmul`, ready for `grad` and `vmap`."""
    backend, run = selected.backend, functools.partial(call_kernels, selected.fallback)
    settings: dict[str, Any] = {"transpose_rhs": transpose_rhs, "dtype": dtype}
    if selected.saw_no_gpu:
        bounds = warn_if_lowered_for_gpu(bounds)
    if backend.weight_gradient is None:
        return backend.matmul(lhs, rhs, bounds, precision=precision, **settings)
    outer = functools.partial(backend.weight_gradient, precision=precision)
    by_xla = functools.partial(XLA.matmul, precision=precision)

    def product(operands: tuple[Any, ...], **settings: Any) -> Array:
        kernels = functools.partial(backend.matmul, precision=precision, **settings)
        return run(kernels, functools.partial(by_xla, **settings), *operands)

    def outer_by_xla(left: Array, right: Array, bounds: Array) -> Array:
        zeros = jnp.zeros_like(left, shape=(len(bounds) - 1, left.shape[1], right.shape[1]))
        matmul = functools.partial(
            by_xla, left, bounds=bounds, transpose_rhs=False, dtype=right.dtype
        )
        return jax.vjp(matmul, zeros)[1](right)[0]

    def backward(saved: tuple[Array, Matrices, Array], dout: Array) -> tuple[Any, ...]:
        lhs, rhs, bounds = saved
        if isinstance(rhs, QuantizedArray):  # Kernels read these along one axis only.
            matmul = functools.partial(by_xla, rhs=rhs, bounds=bounds, **settings)
            return jax.vjp(matmul, lhs)[1](dout)[0], None, None
        dout = dout.astype(lhs.dtype)
        dlhs = product((dout, rhs, bounds), transpose_rhs=not transpose_rhs, dtype=lhs.dtype)
        factors = (dout, lhs) if transpose_rhs else (lhs, dout)
        return dlhs, run(outer, outer_by_xla, *factors, bounds), None

    matmul = jax.custom_vjp(lambda lhs, rhs, bounds: product((lhs, rhs, bounds), **settings))
    matmul.defvjp(lambda *operands: (product(operands, **settings), operands), backward)
    return matmul(*reverse_mode_only((lhs, rhs)), bounds)
