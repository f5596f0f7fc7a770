"""How the experts' weights lie: E over the expert axis, I over the tensor axis, H over FSDP's."""

from typing import Any

import jax
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from moe_jax.experts import Experts, check_experts, sizes_of
from moe_jax.parallel.axes import EXPERT_AXIS, TENSOR_AXIS, Axes, find_axes
from moe_jax.parallel.layout import experts_per_rank
from moe_jax.parallel.tensor import Form, cut_of, forms_of
from moe_jax.routing.sharding import AxisNames, count_ways


def expert_shardings(
    experts: Experts,
    mesh: Mesh,
    *,
    axis: AxisNames = EXPERT_AXIS,
    tensor_axis: str | None = TENSOR_AXIS,
    fsdp_axis: AxisNames = None,
) -> Experts:
    """The sharding that `expert_parallel` wants for each array of `experts`, for `device_put`.

    The arrays may be `ShapeDtypeStruct`s. The axes are as in `expert_parallel`.
    """
    check_experts(experts)
    specs = expert_specs(experts, mesh, find_axes(mesh, axis, tensor_axis, fsdp_axis))
    return jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs)


def expert_specs(experts: Experts, mesh: Mesh | AbstractMesh, axes: Axes) -> Any:
    """The same tree, with each array's `PartitionSpec` in its place."""
    experts_per_rank(experts.w2.shape[0], count_ways(mesh, axes.expert))
    cut = cut_of(experts, count_ways(mesh, axes.tensor))

    def spec_of(array: jax.Array, form: Form) -> PartitionSpec:
        splits: list[tuple[str, ...]] = [axes.expert] + [()] * (array.ndim - 1)
        if (along := cut.axis_of(array.shape, form)) is not None:
            splits[along] += axes.tensor
        # What is gathered may be cut anywhere. A small array that nothing divides stays whole.
        for along in (*form.others, *(() if form.inner is None else (form.inner,))):
            if array.shape[along] % count_ways(mesh, splits[along] + axes.fsdp) == 0:
                splits[along] += axes.fsdp
                break
        else:
            if form.is_large:
                raise ValueError(
                    f"The {count_ways(mesh, axes.fsdp)} devices of fsdp_axis divide neither the "
                    f"hidden size {sizes_of(experts)[1]} nor each device's part of the "
                    f"intermediate size, {cut.share}. Use fewer, and give the rest to the data or "
                    "expert axis."
                )
        return PartitionSpec(*splits)

    return jax.tree.map(spec_of, experts, forms_of(experts))
