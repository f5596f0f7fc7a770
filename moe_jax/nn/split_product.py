"""A product with float32's precision on the tensor cores, which take no float32.

A float32 is exactly the sum of three bfloat16 terms, and a product of two such terms is exact in
float32. So the terms of the small operand are laid side by side for one GEMM. The backward pass
splits the float32 cotangent likewise, which JAX's own transpose of a GEMM would not.
"""

import functools
import string
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32

from moe_jax.routing.inputs import rounded
from moe_jax.routing.sharding import reshard_like
from moe_jax.runner.varying import vary_alike

# A letter for each axis of the two operands and of the result, as in `einsum`. The weight's outputs
# are "n" and its inputs "k". Capitals are the tokens' axes and those that `vmap` adds.
Axes = tuple[str, str, str]

_TERMS = {"bfloat16": 1, "float16": 2, "float32": 3}


def can_split(*arrays: Array) -> bool:
    return all(array.dtype.name in _TERMS for array in arrays)


def split_product(x: Float[Array, "... K"], weight: Float[Array, "N K"]) -> Float32[Array, "... N"]:
    """x·weightᵀ, of x as `rounded` gives it. Each derivative is as precise as its own dtype."""
    tokens = string.ascii_uppercase[: x.ndim - 1]
    operands = vary_alike((reshard_like(x, x, x.ndim - 1), reshard_like(weight, weight, 0)))
    axes = tokens + "k", "nk", tokens + "n"
    return _product_p.bind(*operands, axes=axes, dtype=jnp.dtype(jnp.float32))


def sum_over_terms(
    gemm: Callable[[Array, Array], Array],
    large: Array,
    small: Array,
    axes: tuple[int, int],
    most_terms: int = 3,
) -> Float32[Array, "..."]:
    """What `gemm(large, small)` would give if it took any floats, and not just 16 bits of one kind.

    `axes` are an axis of `small` that the GEMM does not sum over, and the same axis in its result.
    """
    if large.dtype == small.dtype and small.dtype.itemsize == 2:
        return gemm(large, small)
    terms = _terms(small)[:most_terms]
    side_by_side = _side_by_side(terms, axes[0])
    products = functools.reduce(jnp.add, [gemm(term, side_by_side) for term in _terms(large)])
    first, *rest = jnp.split(products, len(terms), axes[1])
    # An infinity times terms of both signs, or times a term of zero, would sum to NaN.
    return jnp.where(jnp.isfinite(first), functools.reduce(jnp.add, [*rest[::-1], first]), first)


def _terms(array: Array) -> list[Array]:
    """Arrays of bfloat16 whose sum it is, largest first."""
    terms, rest = [], array
    for _ in range(_TERMS[array.dtype.name] - 1):
        rest = rounded(rest).astype(jnp.float32)
        term = jax.lax.reduce_precision(rest, 8, 7)  # XLA would drop a cast there and back.
        terms.append(term)
        rest = jnp.where(jnp.isfinite(term), rest - term, 0)
    return [term.astype(jnp.bfloat16) for term in (*terms, rest)]


def _side_by_side(terms: Sequence[Array], axis: int) -> Array:
    """In memory, or XLA would have the GEMM read from every term for each of its tiles."""
    return (
        terms[0] if len(terms) == 1 else jax.lax.optimization_barrier(jnp.concatenate(terms, axis))
    )


def _compute(a: Array, b: Array, *, axes: Axes, dtype: jnp.dtype, widens: bool = False) -> Array:
    if "n" not in axes[1]:
        a, b, axes = b, a, (axes[1], axes[0], axes[2])
    sharding = _result_sharding(jax.typeof(a), jax.typeof(b), axes)

    def gemm(a: Array, b: Array, written: DTypeLike = jnp.float32) -> Array:
        return jnp.einsum(
            "{},{}->{}".format(*axes),
            *(rounded(term).astype(jnp.float32) if widens else term for term in (a, b)),
            preferred_element_type=jnp.float32 if widens else written,
            out_sharding=sharding if sharding.mesh.explicit_axes else None,
        )

    places = [letters.find("n") for letters in axes]
    most_terms = 3 if dtype == jnp.float32 else 2
    if "n" in axes[2]:
        return sum_over_terms(gemm, a, b, (places[1], places[2]), most_terms).astype(dtype)
    # This result is the large array, so the GEMM itself sums over the pairs of terms that matter.
    pairs = [
        (s, t) for i, s in enumerate(_terms(a)[:most_terms]) for t in _terms(b)[: most_terms - i]
    ]
    a, b = map(_side_by_side, zip(*pairs, strict=True), places)
    return gemm(a, b, dtype if dtype == jnp.bfloat16 else jnp.float32).astype(dtype)


def _result_sharding(a: Any, b: Any, axes: Axes) -> NamedSharding:
    splits = _by_letter(axes, a.sharding.spec, b.sharding.spec)
    mesh = b.sharding.mesh if a.sharding.mesh.empty else a.sharding.mesh
    return NamedSharding(mesh, PartitionSpec(*map(splits.get, axes[2])))


def _result_type(a: Any, b: Any, *, axes: Axes, dtype: jnp.dtype) -> Any:
    shape = tuple(map(_by_letter(axes, a.shape, b.shape).get, axes[2]))
    return a.update(
        shape=shape, dtype=dtype, sharding=_result_sharding(a, b, axes), weak_type=False
    )


def _by_letter(axes: Axes, of_a: Any, of_b: Any) -> dict[str, Any]:
    entries = [*zip(axes[0], of_a, strict=True), *zip(axes[1], of_b, strict=True)]
    return {letter: entry for letter, entry in entries if entry is not None}


def _transpose(cotangent: Array, a: Any, b: Any, *, axes: Axes, dtype: jnp.dtype) -> list[Any]:
    cotangent = ad.instantiate_zeros(cotangent)
    if ad.is_undefined_primal(a):
        swapped = axes[2], axes[1], axes[0]
        return [_product_p.bind(cotangent, b, axes=swapped, dtype=a.aval.dtype), None]
    swapped = axes[2], axes[0], axes[1]
    return [None, _product_p.bind(cotangent, a, axes=swapped, dtype=b.aval.dtype)]


def _batch(operands: Any, places: Any, *, axes: Axes, dtype: jnp.dtype) -> tuple[Array, int]:
    new = next(letter for letter in string.ascii_uppercase if letter not in "".join(axes))
    batched = tuple(
        letters if place is None else letters[:place] + new + letters[place:]
        for letters, place in zip(axes, (*places, 0), strict=True)
    )
    return _product_p.bind(*operands, axes=batched, dtype=dtype), 0


def _run(a: Array, b: Array, **settings: Any) -> Array:
    with jax.disable_jit(False):
        return _jitted(a, b, **settings)


_product_p = Primitive("moe_jax_split_product")
_jitted = jax.jit(_product_p.bind, static_argnames=("axes", "dtype"))
_product_p.def_abstract_eval(_result_type)
_product_p.def_impl(_run)
ad.defjvp(
    _product_p,
    lambda tangent, _, b, **settings: _product_p.bind(tangent, b, **settings),
    lambda tangent, a, _, **settings: _product_p.bind(a, tangent, **settings),
)
ad.primitive_transposes[_product_p] = _transpose
batching.primitive_batchers[_product_p] = _batch
mlir.register_lowering(_product_p, mlir.lower_fun(_compute, False), platform="cuda")
# A CPU lacks some GEMMs of bfloat16, and would skip the rounding of their operands.
mlir.register_lowering(_product_p, mlir.lower_fun(functools.partial(_compute, widens=True), False))
