"""A grouped GEMM by matrices that are trained through their rounding.

forward   the codes' own GEMM, so it gives the bits that serving will
dgrad     through the codes: in fp8 for `FP8_BACKWARD`, and otherwise as for frozen ones
wgrad     in the rows' dtype, from rows and gradients that are not rounded to 8 bits
"""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from moe_jax.backends.base import layer_precision
from moe_jax.experts import Experts, Matrices, Prepared, cast_matrices
from moe_jax.quant.array import QuantizedArray
from moe_jax.quant.blocks import pad_to_blocks
from moe_jax.quant.gradients import straight_through
from moe_jax.quant.schemes import BLOCK_SIDE
from moe_jax.quant.trained import FP8_BACKWARD, TrainedArray, normalized, transposed, without_master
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
    rows, sizes = normalized(dout)
    by_part = pad_to_blocks(rows.reshape(len(rows), -1, codes.matrix_shape[0]), (1, BLOCK_SIDE))
    drows = _gemm(selected, by_part.reshape(len(rows), -1), transposed(codes), bounds)
    return (drows.astype(jnp.float32) * sizes[:, None]).astype(dout.dtype), None, None


_with_fp8_dgrad.defvjp(_forward, _backward)
