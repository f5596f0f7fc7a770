"""The derivative of a backend's grouped GEMM."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from moe_jax.backends.abilities import InPlaceSteps
from moe_jax.backends.xla import XLA
from moe_jax.experts import Matrices, Prepared, as_cast
from moe_jax.quant.array import QuantizedArray
from moe_jax.runner.kernel_call import call_kernels, reverse_mode_only, warn_if_lowered_for_gpu
from moe_jax.runner.registry import Selected


def differentiable_matmul(
    selected: Selected,
    lhs: Float[Array, "M K"],
    rhs: Matrices | Prepared,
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
        return backend.matmul(lhs, as_cast(rhs), bounds, precision=precision, **settings)
    outer = functools.partial(backend.weight_gradient, precision=precision)
    dweight_dtype = lhs.dtype
    if isinstance(rhs, Prepared) and isinstance(backend.steps, InPlaceSteps):
        outer, dweight_dtype = functools.partial(outer, dtype=rhs.dtype), rhs.dtype
        master: Matrices = rhs.master
        rhs = rhs.copy
    else:
        rhs = master = as_cast(rhs)
    by_xla = functools.partial(XLA.matmul, precision=precision)

    def product(operands: tuple[Any, ...], **settings: Any) -> Array:
        kernels = functools.partial(backend.matmul, precision=precision, **settings)
        return run(kernels, functools.partial(by_xla, **settings), *operands)

    def outer_by_xla(left: Array, right: Array, bounds: Array) -> Array:
        zeros = jnp.zeros_like(left, shape=(len(bounds) - 1, left.shape[1], right.shape[1]))
        matmul = functools.partial(
            by_xla, left, bounds=bounds, transpose_rhs=False, dtype=right.dtype
        )
        return jax.vjp(matmul, zeros)[1](right)[0].astype(dweight_dtype)

    def dgrad_by_xla(dout: Array, rhs: QuantizedArray, bounds: Array, lhs: Array) -> Array:
        matmul = functools.partial(by_xla, rhs=rhs, bounds=bounds, **settings)
        return jax.vjp(matmul, lhs)[1](dout)[0]

    def dgrad(dout: Array, rhs: QuantizedArray, bounds: Array, lhs: Array) -> Array:
        options: Any = {"transpose_rhs": False, "dtype": lhs.dtype, "precision": precision}
        return backend.matmul(dout.astype(lhs.dtype), rhs, bounds, **options)

    def backward(saved: tuple[Array, Matrices, Array], dout: Array) -> tuple[Any, ...]:
        lhs, rhs, bounds = saved
        if isinstance(rhs, QuantizedArray):
            has_kernel, operands = rhs.scheme in backend.dgrad_schemes, (dout, rhs, bounds, lhs)
            dlhs = run(dgrad, dgrad_by_xla, *operands) if has_kernel else dgrad_by_xla(*operands)
            return dlhs, None, None, None
        dout = dout.astype(lhs.dtype)
        dlhs = product((dout, rhs, bounds), transpose_rhs=not transpose_rhs, dtype=lhs.dtype)
        factors = (dout, lhs) if transpose_rhs else (lhs, dout)
        return dlhs, None, None, run(outer, outer_by_xla, *factors, bounds)

    def forward(lhs: Array, rhs: Matrices, bounds: Array, _: Matrices) -> tuple[Array, Any]:
        return product((lhs, rhs, bounds), **settings), (lhs, rhs, bounds)

    matmul = jax.custom_vjp(lambda *operands: forward(*operands)[0])
    matmul.defvjp(forward, backward)
    lhs, rhs, master = reverse_mode_only((lhs, rhs, master))
    return matmul(lhs, rhs, bounds, master)  # The master gets rhs's gradient.
