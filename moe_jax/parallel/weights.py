"""How the experts' weights lie: E over the expert axis, I over the tensor axis, and FSDP's."""

import functools
from typing import Any

import jax
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from moe_jax.experts import Experts, check_experts, sizes_of
from moe_jax.lora import LoRA
from moe_jax.parallel.axes import EXPERT_AXIS, TENSOR_AXIS, Axes, find_axes
from moe_jax.parallel.layout import experts_per_rank
from moe_jax.parallel.tensor import Form, cut_of, forms_of, lora_forms
from moe_jax.routing.sharding import AxisNames, count_ways, names_in
from moe_jax.runner.sharding import further_splits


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
    specs, _ = weight_specs(experts, None, mesh, find_axes(mesh, axis, tensor_axis, fsdp_axis))
    return jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs)


def leading_axes(count: int, mesh: Mesh | AbstractMesh, axes: Axes) -> tuple[str, ...]:
    """Those that split E. XLA must transpose a matrix that it gathers along any other side."""
    return axes.expert or (axes.fsdp if count % count_ways(mesh, axes.fsdp) == 0 else ())


def weight_specs(
    experts: Experts, lora: LoRA | None, mesh: Mesh | AbstractMesh, axes: Axes
) -> tuple[Any, Any]:
    """The same two trees, with each array's `PartitionSpec` in its place."""
    experts_per_rank(experts.w2.shape[0], count_ways(mesh, axes.expert))
    cut = cut_of(experts, count_ways(mesh, axes.tensor))
    leading = leading_axes(experts.w2.shape[0], mesh, axes)
    fsdp = () if leading == axes.fsdp else axes.fsdp

    def spec_of(array: jax.Array, form: Form, expert_axis: int = 0) -> PartitionSpec:
        splits = [leading if along == expert_axis else () for along in range(array.ndim)]
        if (along := cut.axis_of(array.shape, form)) is not None:
            splits[along] += axes.tensor
        # What is gathered may be cut anywhere. A small array that nothing divides stays whole.
        for along in (*form.others, *(() if form.inner is None else (form.inner,))):
            if array.shape[along] % count_ways(mesh, splits[along] + fsdp) == 0:
                splits[along] += fsdp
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

    of_factor = functools.partial(spec_of, expert_axis=lora.down_a.ndim - 3 if lora else 0)
    return (
        jax.tree.map(spec_of, experts, forms_of(experts)),
        jax.tree.map(of_factor, lora, lora_forms(lora)),
    )


def entry_specs(
    weights: tuple[Experts, LoRA | None],
    mesh: Mesh | AbstractMesh,
    axes: Axes,
    token_axes: tuple[str, ...],
) -> tuple[Any, Any]:
    """How each array enters the layer's map, and the part of that split which is gathered there."""
    specs = weight_specs(*weights, mesh, axes)
    if axes.fsdp:
        only_fsdp = lambda entry: tuple(n for n in names_in([entry]) if n in axes.fsdp)  # noqa: E731
        return specs, jax.tree.map(lambda spec: PartitionSpec(*map(only_fsdp, spec)), specs)

    def joined(spec: PartitionSpec, further: PartitionSpec) -> PartitionSpec:
        return PartitionSpec(*map(names_in, zip(spec, further, strict=True)))

    spare = [name for name in token_axes if name not in axes.expert]
    gathered = jax.tree.map(lambda array, spec: further_splits(array, spec, spare), weights, specs)
    return jax.tree.map(joined, specs, gathered), gathered
