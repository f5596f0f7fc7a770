"""What lets a `shard_map` of ours work inside a pipeline's `shard_map` or `vmap` over other axes.

JAX cannot differentiate a map within a map whose values vary over the outer one's axes, so
`retyped` hides those. And its batching rules lose track of the mesh axis that splits a `vmap`'s
batch, so `per_stage` turns that `vmap` into an outer map.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import AbstractMesh, Mesh, PartitionSpec
from jaxtyping import Array, PyTree

from moe_jax.compat import axes_of_batch, vmapped_axes, with_varying_axes
from moe_jax.routing.sharding import reshard, splits_of
from moe_jax.runner.varying import all_varying_axes, share_over


def retyped(tree: PyTree, axes: frozenset[str]) -> PyTree:
    """The same values, said to vary over just these mapped axes. No gradient is summed."""
    return jax.tree.map(lambda array: _retype_p.bind(array, axes=axes), tree)


_retype_p = Primitive("moe_jax_retype")
_retype_p.def_abstract_eval(lambda aval, *, axes: with_varying_axes(aval, axes))
_retype_p.def_impl(lambda array, **_: array)
mlir.register_lowering(_retype_p, lambda _context, array, **_: [array])
ad.deflinear2(_retype_p, lambda dy, x, **_: [retyped(dy, x.aval.mat.varying)])
batching.defvectorized(_retype_p)


def per_stage(function: Callable[..., PyTree], mesh: Mesh | AbstractMesh, *arguments: Any) -> Any:
    """`function(*arguments)`. A `vmap` whose batch a mesh axis splits runs it in a map over that.

    `function` must not close over traced arrays.
    """
    pending = vmapped_axes().intersection(mesh.axis_names).difference(mesh.manual_axes)
    return _bind(function, mesh, pending, arguments)


@dataclasses.dataclass(frozen=True, eq=False)
class _Call:
    """A function of arrays that waits for the `vmap`s over the `pending` axes.

    Attributes:
        pull_back: if it is linear in its last arguments, its transpose.
    """

    function: Callable[..., Sequence[Array]]
    mesh: Mesh | AbstractMesh
    pending: frozenset[str]
    results: Sequence[Any]
    pull_back: Callable[[list[Array], list[Array]], Sequence[Array]] | None = None


def _bind(
    function: Callable[..., PyTree], mesh: Mesh | AbstractMesh, pending: frozenset[str], tree: Any
) -> Any:
    if not pending:
        return function(*tree)
    leaves, structure = jax.tree.flatten(tree)
    traced, shapes = jax.make_jaxpr(function, return_shape=True)(*tree)

    def flat(*leaves: Array) -> list[Array]:
        return jax.tree.leaves(function(*jax.tree.unflatten(structure, leaves)))

    results = _call_p.bind(*leaves, call=_Call(flat, mesh, pending, traced.out_avals))
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _batch(batch: Any, arrays: Any, axes: Any, *, call: _Call) -> tuple[list[Array], list[Any]]:
    names = tuple(name for name in axes_of_batch(batch) if name in call.pending)
    mesh, pending = call.mesh, call.pending.difference(names)
    stacks = {i: jnp.moveaxis(arrays[i], a, 0) for i, a in enumerate(axes) if a is not None}
    shared = {i: array for i, array in enumerate(arrays) if i not in stacks}
    if not stacks:
        return _bind(call.function, mesh, pending, arrays), [None] * len(call.results)

    def loop(stacks: dict[int, Array], shared: dict[int, Array]) -> Any:
        shared = share_over(shared, all_varying_axes(stacks))  # Or a gradient in here sums stages.

        def example(mine: dict[int, Array]) -> Any:
            return call.function(*(array for _, array in sorted((mine | shared).items())))

        return jax.lax.map(example, stacks)

    def mapped(stacks: dict[int, Array], shared: dict[int, Array]) -> Any:
        here, spec = mesh_here(mesh), PartitionSpec(names)
        stacks = jax.tree.map(lambda a: reshard(a, here, jax.P(names, *splits_of(a)[1:])), stacks)
        return jax.shard_map(
            loop, mesh=here, in_specs=(spec, PartitionSpec()), out_specs=spec, axis_names={*names}
        )(stacks, shared)

    results = _bind(mapped if names else loop, mesh, pending, (stacks, shared))
    return results, [0] * len(results)


def mesh_here(mesh: Mesh | AbstractMesh) -> Mesh | AbstractMesh:
    """The mesh as it is seen at this point, which may be inside a map over some of its axes."""
    current = jax.sharding.get_abstract_mesh()
    return current if current.manual_axes and current.shape == mesh.shape else mesh


def _jvp(primals: Any, tangents: Any, *, call: _Call) -> tuple[list[Array], list[Any]]:
    """For a derivative taken inside the `vmap`. Its backward pass repeats the forward one."""
    moving = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]
    floats = [i for i, aval in enumerate(call.results) if jnp.issubdtype(aval.dtype, jnp.floating)]
    count = len(primals)

    def near(primals: Sequence[Array]) -> tuple[Callable[..., list[Array]], tuple[Array, ...]]:
        def function(*moved: Array) -> list[Array]:
            changed = dict(enumerate(primals)) | dict(zip(moving, moved, strict=True))
            results = call.function(*changed.values())
            return [results[i] for i in floats]

        return function, tuple(primals[i] for i in moving)

    def push_forward(*arrays: Array) -> list[Array]:
        return jax.jvp(*near(arrays[:count]), arrays[count:])[1]

    def pull_back(primals: list[Array], cotangents: list[Array]) -> Sequence[Array]:
        function, point = near(primals)
        return jax.vjp(function, *point)[1](cotangents)

    avals = [call.results[i] for i in floats]
    linear = _Call(push_forward, call.mesh, call.pending, avals, pull_back)
    changes = iter(_call_p.bind(*primals, *(tangents[i] for i in moving), call=linear))
    return _call_p.bind(*primals, call=call), [
        next(changes) if i in floats else ad.Zero(aval.to_tangent_aval())
        for i, aval in enumerate(call.results)
    ]


def _transpose(cotangents: Any, *arrays: Any, call: _Call) -> list[Array | None]:
    assert call.pull_back is not None
    primals = [array for array in arrays if not ad.is_undefined_primal(array)]
    arguments = primals, list(map(ad.instantiate_zeros, cotangents))
    return [*[None] * len(primals), *_bind(call.pull_back, call.mesh, call.pending, arguments)]


_call_p = Primitive("moe_jax_per_stage")
_call_p.multiple_results = True
_call_p.def_abstract_eval(lambda *_, call: call.results)
_call_p.def_impl(lambda *arrays, call: call.function(*arrays))
mlir.register_lowering(_call_p, mlir.lower_fun(_call_p.impl))
batching.fancy_primitive_batchers[_call_p] = _batch
ad.primitive_jvps[_call_p] = _jvp
ad.primitive_transposes[_call_p] = _transpose
