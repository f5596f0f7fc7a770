"""The layer's state on a mesh: drawn, read and quantised shard by shard."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, PRNGKeyArray, PyTree

from moe_jax.experts import Experts
from moe_jax.parallel.dispatcher import Dispatcher
from moe_jax.parallel.layer import as_dispatcher
from moe_jax.parallel.layout import check_positive, experts_per_rank
from moe_jax.parallel.weights import TENSOR_AXIS, expert_shardings, find_tensor_axis
from moe_jax.quant.array import QuantizedArray
from moe_jax.runner.sharding import reshard


@dataclasses.dataclass(frozen=True)
class Parallelism:
    """The arguments that the layer passes to `expert_parallel`."""

    mesh: Mesh
    axis: str
    tensor_axis: str | None
    dispatch: Dispatcher
    chunks: int

    def shardings(self, experts: Experts) -> Experts:
        return expert_shardings(experts, self.mesh, axis=self.axis, tensor_axis=self.tensor_axis)

    def read(self, count: int, read: Callable[[range], Experts]) -> Experts:
        """The whole of `count` experts, reading one rank's at a time and only this process's."""
        local = experts_per_rank(count, self.mesh.shape[self.axis])
        owners = NamedSharding(self.mesh, PartitionSpec(self.axis))
        indices = owners.devices_indices_map((count,))
        starts = {device: indices[device][0].start or 0 for device in owners.addressable_devices}
        shards = []
        for start in sorted(set(starts.values())):
            part = read(range(start, start + local))
            whole = jax.tree.map(
                lambda a: jax.ShapeDtypeStruct((count, *a.shape[1:]), a.dtype), part
            )
            shardings = self.shardings(whole)
            for device in (device for device in starts if starts[device] == start):
                shards.append(jax.tree.map(functools.partial(_put, device), part, whole, shardings))
        experts = jax.tree.map(_assemble, whole, shardings, *shards)
        return dataclasses.replace(experts, w13=_one_scale(experts.w13), w2=_one_scale(experts.w2))

    def quantize(self, quantize: Callable[[Experts], Experts], experts: Experts) -> Experts:
        """Each rank quantises its own experts, whole along I since scales may span it."""
        spec = PartitionSpec(self.axis)
        mapped = jax.shard_map(quantize, mesh=self.mesh, in_specs=spec, out_specs=spec)

        def run(experts: Experts) -> Experts:
            return mapped(jax.tree.map(lambda array: reshard(array, self.mesh, spec), experts))

        quantized = jax.jit(run)(experts)
        return jax.device_put(quantized, self.shardings(quantized))


def parallelism(
    mesh: Mesh | None,
    axis: str = "expert",
    tensor_axis: str | None = TENSOR_AXIS,
    dispatch: str | Dispatcher = "normal",
    chunks: int = 1,
) -> Parallelism | None:
    """The checked settings, or None without a mesh."""
    if mesh is None:
        if (axis, tensor_axis, dispatch, chunks) != ("expert", TENSOR_AXIS, "normal", 1):
            raise ValueError("axis, tensor_axis, dispatch and chunks have no use without a mesh.")
        return None
    check_positive("chunks", chunks)
    tensor_axis = find_tensor_axis(mesh, axis, tensor_axis)
    return Parallelism(mesh, axis, tensor_axis, as_dispatcher(dispatch), chunks)


def replicate(tree: PyTree, on_mesh: Parallelism | None) -> PyTree:
    """The arrays on every device of the mesh, or on the default device."""
    if on_mesh is None:
        return jax.tree.map(jnp.asarray, tree)
    return jax.device_put(tree, NamedSharding(on_mesh.mesh, PartitionSpec()))


def routed_shardings(
    w13: tuple[int, ...], w2: tuple[int, ...], on_mesh: Parallelism | None
) -> dict[str, NamedSharding | None]:
    """Where each array of routed experts with matrices of these shapes belongs, by its name."""
    shapes: list[Any] = [jax.ShapeDtypeStruct(s, jnp.float32) for s in (w13, w2, w13[:-1], w2[:-1])]
    experts = Experts(*shapes)
    return vars(on_mesh.shardings(experts)) if on_mesh else dict.fromkeys(vars(experts))


def draw_shards(
    draw: Callable[[PRNGKeyArray], Array], keys: PRNGKeyArray, sharding: NamedSharding
) -> Array:
    """`vmap(draw)(keys)`, where a device draws its experts in turn and keeps its part of each."""
    mesh, (axis, *splits) = sharding.mesh, sharding.spec

    def draw_part(key: PRNGKeyArray) -> Array:
        value = draw(key)
        for dimension, name in enumerate(splits):
            if name is not None:
                size = value.shape[dimension] // mesh.shape[name]
                start = size * jax.lax.axis_index(name)
                value = jax.lax.dynamic_slice_in_dim(value, start, size, dimension)
        return value

    def on_device(keys: PRNGKeyArray) -> Array:
        mine = keys.reshape(mesh.shape[axis], -1, *keys.shape[1:])[jax.lax.axis_index(axis)]
        return jax.lax.map(draw_part, mine)

    mapped = jax.shard_map(on_device, mesh=mesh, in_specs=PartitionSpec(), out_specs=sharding.spec)
    return jax.jit(mapped, out_shardings=sharding)(keys)


def _put(device: jax.Device, part: Any, whole: Any, sharding: NamedSharding) -> Array:
    """The device's shard of an array, from the `part` that holds its rank's experts."""
    _, *within = sharding.devices_indices_map(whole.shape)[device]
    return jax.device_put(part[:, *within], device)


def _assemble(whole: jax.ShapeDtypeStruct, sharding: NamedSharding, *shards: Array) -> Array:
    return jax.make_array_from_single_device_arrays(whole.shape, sharding, list(shards))


def _one_scale(matrices: Any) -> Any:
    """Give every rank the largest static input scale, which one rank's files alone do not tell."""
    if not isinstance(matrices, QuantizedArray) or (scales := matrices.input_scale) is None:
        return matrices
    largest = jax.jit(lambda a: jnp.maximum(a, a.max()), out_shardings=scales.sharding)
    return dataclasses.replace(matrices, input_scale=largest(scales))
