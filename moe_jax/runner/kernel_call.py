"""A kernel call under JAX's transforms, which cannot look into it."""

import functools
import warnings
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array

from moe_jax.compat import varying_axes
from moe_jax.runner.varying import vary_over

Tree = TypeVar("Tree")

_KERNELS_LACK = (
    "This backend's kernels have no {}, only first-order reverse mode (jax.grad, jax.vjp). "
    "Pass backend='xla' for those."
)


def call_kernels(
    fallback: bool, kernels: Callable[..., Any], spare: Callable[..., Any], *arguments: Any
) -> Any:
    """`kernels(*arguments)`; or, with `fallback`, `spare(*arguments)` if compiled for no GPU.

    The arguments must vary alike over any mapped mesh axes, and so will the results.
    Under `vmap`, the examples run one after another. The caller supplies the derivative.
    """
    axes = varying_axes(jax.tree.leaves(arguments)[0])

    def marked(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *inputs: jax.tree.map(lambda out: vary_over(out, axes), function(*inputs))

    def run(*inputs: Any) -> Any:
        if not fallback:
            return marked(kernels)(*inputs)
        return jax.lax.platform_dependent(*inputs, cuda=marked(kernels), default=marked(spare))

    guarded = jax.custom_jvp(lambda *inputs: _looping_under_vmap(run)(*inputs))
    guarded.defjvp(lambda *_: _refuse(why=_KERNELS_LACK.format("second derivatives")))
    return guarded(*arguments)


def _looping_under_vmap(function: Callable[..., Any]) -> Callable[..., Any]:
    """Unlike `sequential_vmap`, this keeps the newest batch axis first when vmaps nest.

    `custom_vjp` takes for granted that a function and its forward rule agree on that.
    """
    wrapped = jax.custom_batching.custom_vmap(function)

    @wrapped.def_vmap
    def rule(size: int, batched: list[Any], *arguments: Any) -> tuple[Any, Any]:
        def loop(*arguments: Any) -> Any:
            def example(index: Array) -> Any:
                pick = lambda array, flag: array[index] if flag else array  # noqa: E731
                return function(*jax.tree.map(pick, list(arguments), batched))

            return jax.lax.map(example, jax.numpy.arange(size))

        results = _looping_under_vmap(loop)(*arguments)
        return results, jax.tree.map(lambda _: True, results)

    return wrapped


def reverse_mode_only(
    tree: Tree, why: str = _KERNELS_LACK.format("forward-mode derivatives")
) -> Tree:
    """The identity, but forward mode through it fails with `why` and not with JAX's own error."""
    return jax.tree.map(functools.partial(_mark_tangent, why), tree)


def warn_if_lowered_for_gpu(indices: Array) -> Array:
    """The identity, for integers that a call needs. Only lowering knows the true platform."""
    return _traced_off_gpu.bind(indices)


def _warn_of_missing_kernels(_: Any, indices: Any) -> list[Any]:
    warnings.warn(
        "moe_jax is using its slow xla backend: the call is compiled for a GPU, but was traced "
        "where it saw none. Name the GPU's backend, as in backend='mosaic'.",
        stacklevel=1,
    )
    return [indices]


def _refuse(*_: Any, why: str) -> NoReturn:
    raise NotImplementedError(why)


_traced_off_gpu = Primitive("moe_jax_traced_off_gpu")
_traced_off_gpu.def_abstract_eval(lambda aval: aval)
_traced_off_gpu.def_impl(lambda indices: indices)
mlir.register_lowering(_traced_off_gpu, lambda _, indices: [indices])
mlir.register_lowering(_traced_off_gpu, _warn_of_missing_kernels, platform="cuda")
batching.defvectorized(_traced_off_gpu)

# Reverse mode transposes this primitive away, so only forward mode ever gets to compile it.
_tangent = Primitive("moe_jax_tangent")
_tangent.def_abstract_eval(lambda aval, *, why: aval)
_tangent.def_impl(_refuse)
mlir.register_lowering(_tangent, _refuse)
ad.deflinear2(_tangent, lambda cotangent, _, *, why: [cotangent])
batching.defvectorized(_tangent)

_mark_tangent: Any = jax.custom_jvp(lambda why, array: array, nondiff_argnums=(0,))
_mark_tangent.defjvp(lambda why, primals, tangents: (primals[0], _tangent.bind(*tangents, why=why)))
