"""The layer's kinds of variable, and the metadata from which Flax learns how each is split."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx, struct
from flax.core import meta
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from moe_jax.experts import Matrices
from moe_jax.nn.mesh import Parallelism, place
from moe_jax.quant.array import QuantizedArray


class RouterState(nnx.Variable):
    """Saved with the layer but not trained: the selection bias, the hash table and a placement."""


class PreparedWeights(nnx.Variable):
    """Not trained: a parameter's cast to the dtype of the computation, from `MoE.prepared`."""


class QuantizedWeights(nnx.Variable):
    """Saved with the layer but not trained: a `QuantizedArray` of expert matrices.

    The codes that `MoE.prepared` makes under a `scheme` are of this kind too.

    Flax takes a variable to hold one array. Where it puts a `PartitionSpec` or an abstract array in
    this one's place, each leaf gets its own, by the metadata `leaf_specs`.
    """

    @property
    def dtype(self) -> jnp.dtype:
        return self.get_value().data.dtype

    @property
    def sharding(self) -> Any:
        shardings = self.get_value().sharding
        return shardings if jax.tree.leaves(shardings) else None

    def replace(self, *args: Any, **kwargs: Any) -> Any:
        if args and isinstance(args[0], PartitionSpec):
            args = (self._leaf_specs(args[0]), *args[1:])
        return super().replace(*args, **kwargs)

    def set_value(self, value: Any, **kwargs: Any) -> None:
        if isinstance(value, jax.ShapeDtypeStruct):
            mesh, specs = value.sharding.mesh, self._leaf_specs(value.sharding.spec)

            def abstract(leaf: Any, spec: PartitionSpec) -> jax.ShapeDtypeStruct:
                return jax.ShapeDtypeStruct(
                    leaf.shape, leaf.dtype, sharding=NamedSharding(mesh, spec)
                )

            value = jax.tree.map(abstract, self.get_value(), specs)
        super().set_value(value, **kwargs)

    def _leaf_specs(self, spec: PartitionSpec) -> Any:
        return _stacked(self.get_value(), self.get_metadata().get("leaf_specs"), spec)


# Their collections under Linen.
nnx.register_variable_name("router_state", RouterState)
nnx.register_variable_name("prepared_weights", PreparedWeights)
nnx.register_variable_name("quantized_weights", QuantizedWeights)


def make_variable(
    kind: type[nnx.Variable], value: Matrices, on_mesh: Parallelism | None, sharding: Any = None
) -> nnx.Variable:
    """The value on its devices: as `sharding` says for each leaf, or whole on each."""
    if isinstance(value, QuantizedArray):
        kind = QuantizedWeights
    if on_mesh is None:
        return kind(jax.tree.map(jnp.asarray, value))
    sharding = jax.tree.broadcast(on_mesh.whole if sharding is None else sharding, value)
    specs = tuple(
        PartitionSpec(*own.spec, *[None] * (leaf.ndim - len(own.spec)))
        for leaf, own in zip(*map(jax.tree.leaves, (value, sharding)), strict=True)
    )
    logical = {meant: name for name, meant in on_mesh.rules if meant is not None}
    names = tuple(logical.get(entry, entry) for entry in specs[0])
    metadata: dict[str, Any] = {"linen_meta_type": LinenBox}
    if logical:
        metadata["sharding_rules"] = on_mesh.rules
    if isinstance(value, QuantizedArray):  # Only the leading axes are common to the leaves.
        names = (*names[: value.ndim - 2], None, None)
        metadata |= {"leaf_specs": specs, "eager_sharding": False}
    if on_mesh.mesh.explicit_axes and on_mesh.mesh.auto_axes:  # Flax would refuse such a mesh.
        metadata["eager_sharding"] = False
    boxed = nnx.with_partitioning(place, names, on_mesh.mesh, **metadata)
    return kind(boxed(value, sharding))


def _stacked(value: Any, leaf_specs: tuple[PartitionSpec, ...] | None, spec: PartitionSpec) -> Any:
    """A spec for each leaf. Where layers are stacked, `spec` begins with the stack's axes."""
    leaves, structure = jax.tree.flatten(value)
    if leaf_specs is None:
        return jax.tree.unflatten(structure, [PartitionSpec(*spec[: value.ndim - 2])] * len(leaves))
    depth = leaves[0].ndim - len(leaf_specs[0])
    stack = spec[:depth] if len(spec) == value.ndim else [None] * depth
    return jax.tree.unflatten(structure, [PartitionSpec(*stack, *own) for own in leaf_specs])


class LinenBox(meta.Partitioned):
    """A variable on a mesh, as Linen holds it.

    The bridge's own box cannot give the spec of an abstract array, nor one for each of many leaves.
    """

    sharding_rules: Any = struct.field(pytree_node=False, default=())
    leaf_specs: Any = struct.field(pytree_node=False, default=None)
    eager_sharding: bool = struct.field(pytree_node=False, default=True)

    def unbox(self, apply_constraint: bool = True) -> Any:
        return self.value  # `expert_parallel` puts it where it belongs.

    def get_partition_spec(self) -> Any:
        spec = PartitionSpec(*(dict(self.sharding_rules).get(name, name) for name in self.names))
        return spec if self.leaf_specs is None else _stacked(self.value, self.leaf_specs, spec)

    def get_sharding(self, mesh: Mesh) -> Any:
        return jax.tree.map(lambda spec: NamedSharding(mesh, spec), self.get_partition_spec())
