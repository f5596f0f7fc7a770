"""Summing micro-batches' weight gradients in the wgrad kernel's epilogue.

`jax.vjp(f, w)[1].with_refs(ref)` adds w's gradient to a ref. XLA cannot fuse that addition into a
kernel, and a `custom_vjp` is not shown the ref. So the layer also returns its weights unchanged.
In the backward pass, `lend_sums` takes the ref's sum, leaves zeros there, and makes it the
cotangent of those outputs. The layer's gradient is then that sum plus its own, which the kernel
adds in place, and XLA drops the addition of the zeros.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array, PyTree

from moe_jax.compat import define_transpose_with_accumulators, gradient_ref


@jax.custom_jvp
def lend_sums(y: Array, returned: PyTree, weights: PyTree) -> Array:
    """y, from a layer that was given `weights` and gave them back as `returned`."""
    return y


def _with_lenders(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Array, Any]:
    dy, *trees = tangents
    for pair in zip(*map(jax.tree.leaves, trees), strict=True):
        if not any(isinstance(tangent, SymbolicZero) for tangent in (dy, *pair)):
            dy = _lend_p.bind(dy, *pair)
    return primals[0], dy


def _transpose(dy: Any, y: Any, returned: Any, weights: Any) -> None:
    y.accum(dy)
    if not isinstance(dy, ad.Zero) and (ref := gradient_ref(weights)) is not None:
        total = ref[...]
        ref[...] = jnp.zeros_like(total)
        returned.accum(total)


lend_sums.defjvp(_with_lenders, symbolic_zeros=True)

# As a function it is y + ⟨sum, returned − weights⟩, which is y.
_lend_p = Primitive("moe_jax_lend_sums")
_lend_p.def_abstract_eval(lambda y, *_: y)
_lend_p.def_impl(lambda y, *_: y)
mlir.register_lowering(_lend_p, lambda _context, y, *_: [y])
define_transpose_with_accumulators(_lend_p, _transpose)
# Each example of a vmap would add the whole sum to its gradient, so there nothing is lent.
batching.primitive_batchers[_lend_p] = lambda arrays, axes: (arrays[0], axes[0])
