"""Rounding matrices once for all the calls of a step of fp8 training, by a kernel where one can."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir
from jaxtyping import Array, Float

from moe_jax.backends.abilities import Fp8Steps
from moe_jax.compat import HAS_MOSAIC, device_count
from moe_jax.device import device_of
from moe_jax.quant.schemes import scale_block
from moe_jax.quant.trained import TwoWayArray, with_transposed
from moe_jax.quant.weights import quantize_matrices
from moe_jax.runner.registry import backend_named, candidates


@functools.partial(jax.jit, static_argnums=(1, 2))
def two_way(matrices: Float[Array, "E *parts N K"], scheme: str, backend: str) -> TwoWayArray:
    """What `quantize` and `with_transposed` give. No gradient passes, and no mesh may split it."""
    matrices = jax.lax.stop_gradient(matrices)
    names = candidates(backend, device_of(matrices)) if HAS_MOSAIC else []
    all_steps = (backend_named(name).steps for name in names)
    steps = next((it for it in all_steps if isinstance(it, Fp8Steps)), None)
    if (
        steps is None
        or not steps.can_round(matrices)
        or jax.typeof(matrices).sharding.mesh.size > 1
    ):
        return _by_xla(matrices, scheme)
    structure = jax.tree.structure(_by_xla.eval_shape(matrices, scheme))
    return jax.tree.unflatten(structure, _two_way_p.bind(matrices, scheme=scheme, steps=steps))


@functools.partial(jax.jit, static_argnums=1)
def _by_xla(matrices: Float[Array, "E *parts N K"], scheme: str) -> TwoWayArray:
    rows, columns = matrices.shape[-2:]
    block = scale_block(scheme, (rows, columns), None)
    return with_transposed(quantize_matrices(matrices, scheme, block, False))


def _result_types(matrices: Any, *, scheme: str, steps: Fp8Steps) -> list[Any]:
    leaves = jax.tree.leaves(_by_xla.eval_shape(matrices, scheme))
    whole = matrices.sharding.update(spec=jax.P())
    return [matrices.update(shape=it.shape, dtype=it.dtype, sharding=whole) for it in leaves]


def _batch(arrays: Any, axes: Any, **settings: Any) -> tuple[list[Array], list[int]]:
    """Several layers' experts are just more experts."""
    stack = jnp.moveaxis(arrays[0], axes[0], 0)
    leaves = _two_way_p.bind(jax.lax.collapse(stack, 0, 2), **settings)
    return [it.reshape(*stack.shape[:2], *it.shape[1:]) for it in leaves], [0] * len(leaves)


def _lower(context: Any, matrices: Any, *, scheme: str, steps: Fp8Steps, on_cuda: bool) -> Any:
    function = steps.two_way if on_cuda and device_count(context) == 1 else _by_xla
    return mlir.lower_fun(lambda it: jax.tree.leaves(function(it, scheme)))(context, matrices)


# As for the router, only lowering knows the platform and the number of devices.
_two_way_p = Primitive("moe_jax_two_way")
_two_way_p.multiple_results = True
_two_way_p.def_abstract_eval(_result_types)
_two_way_p.def_impl(lambda matrices, scheme, steps: jax.tree.leaves(_by_xla(matrices, scheme)))
batching.primitive_batchers[_two_way_p] = _batch
mlir.register_lowering(_two_way_p, functools.partial(_lower, on_cuda=False))
mlir.register_lowering(_two_way_p, functools.partial(_lower, on_cuda=True), platform="cuda")
