"""A grouped GEMM by matrices that are trained through their rounding.

forward   the codes' own GEMM, so it gives the bits that serving will
dgrad     through the codes: in fp8 for `FP8_BACKWARD`, and otherwise as for frozen ones
wgrad     in the rows' dtype, from rows and gradients that are not rounded to 8 bits
"""

import functools
import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from moe_jax.backends.base import layer_precision
from moe_jax.experts import Experts, Matrices, Prepared, cast_matrices
from moe_jax.plan import group_of
from moe_jax.quant.array import QuantizedArray
from moe_jax.quant.codes import finite_part
from moe_jax.quant.gradients import straight_through
from moe_jax.quant.trained import FP8_BACKWARD, TrainedArray, transposed, without_master
from moe_jax.runner.matmul import differentiable_matmul
from moe_jax.runner.registry import Selected


def trained_matmul(
    selected: Selected,
    rows: Float[Array, "M K"],
    matrices: TrainedArray,
    bounds: Int[Array, " E+1"],
) -> Float[Array, "M N"]:
    gemm = _with_fp8_dgrad if matrices.scheme in FP8_BACKWARD else _gemm
    out = gemm(selected, rows, without_master(matrices), bounds)
    # Only this product's derivative is used, so it is never computed.
    master = matrices.master.reshape(len(matrices), -1, rows.shape[1])
    floats = cast_matrices(Experts(master, master), rows.dtype).w13
    by_floats = _gemm(selected, jax.lax.stop_gradient(rows), floats, bounds)
    return out + straight_through(by_floats, jnp.zeros_like(out))


def _gemm(selected: Selected, rows: Array, matrices: Matrices | Prepared, bounds: Array) -> Array:
    settings = True, rows.dtype, layer_precision(rows.dtype)
    return differentiable_matmul(selected, rows, matrices, bounds, *settings)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _with_fp8_dgrad(selected: Selected, rows: Array, codes: QuantizedArray, bounds: Array) -> Array:
    return _gemm(selected, rows, codes, bounds)


def _forward(
    selected: Selected, rows: Array, codes: QuantizedArray, bounds: Array
) -> tuple[Array, tuple[QuantizedArray, Array]]:
    return _gemm(selected, rows, codes, bounds), (codes, bounds)


def _backward(
    selected: Selected, saved: tuple[QuantizedArray, Array], dout: Float[Array, "M N"]
) -> tuple[Array, None, None]:
    codes, bounds = saved
    (matrices, factors), parts = transposed(codes), math.prod(codes.shape[1:-2])
    g = dout.astype(jnp.float32).reshape(len(dout), parts, -1)
    padding = matrices.shape[-1] // parts - g.shape[-1]
    g = jnp.pad(g, ((0, 0), (0, 0), (0, padding))).reshape(len(dout), -1)
    if factors is not None:
        experts = group_of(jnp.arange(len(g), dtype=jnp.int32), bounds)
        g *= factors.at[experts].get(mode="fill", fill_value=0)
    # A scale has a floor, under which gradients may lie. A power of two changes no rounding.
    size = jnp.ldexp(jnp.float32(0.5), jnp.frexp(jnp.abs(finite_part(g)).max(1, keepdims=True))[1])
    drows = _gemm(selected, (g / size).astype(dout.dtype), matrices, bounds)
    return (drows.astype(jnp.float32) * size).astype(dout.dtype), None, None


_with_fp8_dgrad.defvjp(_forward, _backward)
