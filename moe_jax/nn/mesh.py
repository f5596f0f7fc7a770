"""The layer on a mesh: its settings, and its state placed and read shard by shard."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax.core.spmd import get_logical_axis_rules
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, PyTree

from moe_jax.experts import Experts
from moe_jax.lora import LoRA
from moe_jax.parallel.axes import EXPERT_AXIS, TENSOR_AXIS, Axes, find_axes
from moe_jax.parallel.dispatcher import Dispatcher
from moe_jax.parallel.layer import as_dispatcher
from moe_jax.parallel.layout import check_positive, experts_per_rank
from moe_jax.parallel.weights import expert_shardings, leading_axes, weight_specs
from moe_jax.quant.array import QuantizedArray
from moe_jax.routing.sharding import AxisNames, axis_names, constrain, count_ways


@dataclasses.dataclass(frozen=True)
class Parallelism:
    """The arguments that the layer passes to `expert_parallel`.

    Attributes:
        rules: the logical names by which axes were given, each with the mesh axes that it means.
    """

    mesh: Mesh
    axis: AxisNames
    tensor_axis: AxisNames
    fsdp_axis: AxisNames
    dispatch: Dispatcher
    chunks: int
    rules: tuple[tuple[str, AxisNames], ...]

    @property
    def options(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "rules"}

    @property
    def whole(self) -> NamedSharding:
        return NamedSharding(self.mesh, PartitionSpec())

    @property
    def _axes(self) -> Axes:
        return find_axes(self.mesh, self.axis, self.tensor_axis, self.fsdp_axis)

    def shardings(self, experts: Experts) -> Any:
        axes: Any = {name: getattr(self, name) for name in ("axis", "tensor_axis", "fsdp_axis")}
        return expert_shardings(experts, self.mesh, **axes)

    def lora_shardings(self, lora: LoRA, experts: Experts) -> Any:
        _, specs = weight_specs(experts, lora, self.mesh, self._axes)
        return jax.tree.map(lambda spec: NamedSharding(self.mesh, spec), specs)

    def read(self, count: int, read: Callable[[range], Experts]) -> Experts:
        """The whole of `count` experts, reading only this process's, a device's worth at a time."""
        leading = leading_axes(count, self.mesh, self._axes)
        local = experts_per_rank(count, count_ways(self.mesh, leading))
        step = max(1, count // self.mesh.size)
        owners = NamedSharding(self.mesh, PartitionSpec(leading))
        indices = owners.devices_indices_map((count,))
        starts = {device: indices[device][0].start or 0 for device in owners.addressable_devices}
        shards = []
        for start in sorted(set(starts.values())):
            pieces: dict[Any, list[Any]] = {d: [] for d in starts if starts[d] == start}
            for first in range(start, start + local, step):
                part = read(range(first, min(first + step, start + local)))
                whole = jax.tree.map(
                    lambda a: jax.ShapeDtypeStruct((count, *a.shape[1:]), a.dtype), part
                )
                shardings = self.shardings(whole)
                for device, held in pieces.items():
                    put = functools.partial(_put, device)
                    held.append(jax.tree.map(put, part, whole, shardings))
            with jax.set_mesh(None):  # Each device joins its own.
                shards += [jax.tree.map(_join, *pieces.pop(device)) for device in list(pieces)]
        experts = jax.tree.map(_assemble, whole, shardings, *shards)
        return dataclasses.replace(experts, w13=_one_scale(experts.w13), w2=_one_scale(experts.w2))


def parallelism(
    mesh: Mesh | None,
    axis: AxisNames = EXPERT_AXIS,
    tensor_axis: str | None = TENSOR_AXIS,
    dispatch: str | Dispatcher = "normal",
    chunks: int = 1,
    fsdp_axis: AxisNames = None,
) -> Parallelism | None:
    """The checked settings, or None without a mesh."""
    given = axis, tensor_axis, fsdp_axis
    if mesh is None:
        if (*given, dispatch, chunks) != (EXPERT_AXIS, TENSOR_AXIS, None, "normal", 1):
            raise ValueError(
                "axis, tensor_axis, fsdp_axis, dispatch and chunks have no use without a mesh."
            )
        return None
    check_positive("chunks", chunks)
    logical = [n for n in given if isinstance(n, str) and n not in getattr(mesh, "axis_names", ())]
    # The first rule for a name counts, as in Linen.
    rules = {n: meant for n, meant in reversed(get_logical_axis_rules()) if n in logical}
    axes = find_axes(mesh, *(rules.get(n, n) if isinstance(n, str) else n for n in given))
    named = tuple((name, _plain(meant)) for name, meant in sorted(rules.items()))
    expert, tensor, fsdp = map(_plain, axes)
    return Parallelism(mesh, expert, tensor, fsdp, as_dispatcher(dispatch), chunks, named)


def place(tree: PyTree, sharding: PyTree) -> PyTree:
    """`jax.device_put`, for arrays that may be traced under any transform."""

    def one(array: Any, sharding: NamedSharding) -> Array:
        if isinstance(array, jax.core.Tracer):
            return constrain(array, sharding.mesh, sharding.spec)
        return jax.device_put(array, sharding)

    return jax.tree.map(one, tree, jax.tree.broadcast(sharding, tree))


def _plain(names: AxisNames) -> AxisNames:
    """As a `PartitionSpec` holds it: None, one name, or a tuple of several."""
    return PartitionSpec(axis_names(names))[0]


def _put(device: jax.Device, part: Any, whole: Any, sharding: NamedSharding) -> Array:
    """The device's share of a `part` that holds some of its rank's experts."""
    _, *within = sharding.devices_indices_map(whole.shape)[device]
    return jax.device_put(part[:, *within], device)


def _join(*pieces: Array) -> Array:
    return pieces[0] if len(pieces) == 1 else jnp.concatenate(pieces)


def _assemble(whole: jax.ShapeDtypeStruct, sharding: NamedSharding, *shards: Array) -> Array:
    return jax.make_array_from_single_device_arrays(whole.shape, sharding, list(shards))


def _one_scale(matrices: Any) -> Any:
    """Give every rank the largest static input scale, which one rank's files alone do not tell."""
    if not isinstance(matrices, QuantizedArray) or (scales := matrices.input_scale) is None:
        return matrices
    largest = jax.jit(lambda a: jnp.maximum(a, a.max()), out_shardings=scales.sharding)
    return dataclasses.replace(matrices, input_scale=largest(scales))
