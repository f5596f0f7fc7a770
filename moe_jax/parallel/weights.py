"""How the experts' weights are split: E over the expert axis, and I over the tensor axis."""

import dataclasses

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from moe_jax.experts import Experts, Matrices
from moe_jax.parallel.layout import experts_per_rank
from moe_jax.quant.array import QuantizedArray
from moe_jax.quant.packing import TILE

TENSOR_AXIS = "tensor"

_OUTPUTS, _INPUTS = 0, 1  # The sides of an [N, K] matrix. I is w13's first and w2's second.
_W8A8_STEP = (1, 16)  # The rows and columns at which 8-bit operands can be cut.


def expert_shardings(
    experts: Experts, mesh: Mesh, *, axis: str = "expert", tensor_axis: str | None = TENSOR_AXIS
) -> Experts:
    """The sharding that `expert_parallel` wants for each array of `experts`, for `device_put`.

    The arrays may be `ShapeDtypeStruct`s. The axes are as in `expert_parallel`.
    """
    tensor = find_tensor_axis(mesh, axis, tensor_axis)
    experts_per_rank(experts.w2.shape[0], mesh.shape[axis])
    ways, inner = mesh.shape[tensor] if tensor else 1, experts.w2.shape[-1]
    if inner % ways:
        raise ValueError(
            f"The intermediate size {inner} does not divide among the {ways} devices of "
            f"{tensor!r}. Pass tensor_axis=None to keep it whole."
        )
    if ways > 1 and experts.w13.shape[-2] != inner:
        raise ValueError(
            f"w13 has shape {experts.w13.shape}, but only [E, 2, I, H] can be split along I."
        )

    def split(array: jax.Array | None, inner_axis: int | None) -> NamedSharding | None:
        if array is None:
            return None
        names: list[str | None] = [axis] + [None] * (array.ndim - 1)
        if inner_axis is not None:
            names[inner_axis] = tensor
        return NamedSharding(mesh, PartitionSpec(*names))

    def split_matrices(matrices: Matrices, side: int) -> object:
        if not isinstance(matrices, QuantizedArray):
            return split(matrices, side - 2)
        axes = _inner_axes(matrices, side, ways)
        leaves = {name: split(getattr(matrices, name), axes[name]) for name in axes}
        return dataclasses.replace(matrices, **leaves)  # type: ignore[arg-type]

    w13, w2 = split_matrices(experts.w13, _OUTPUTS), split_matrices(experts.w2, _INPUTS)
    return Experts(w13, w2, split(experts.b13, -1), split(experts.b2, None))  # type: ignore[arg-type]


def find_tensor_axis(mesh: Mesh, axis: str, tensor_axis: str | None) -> str | None:
    """Check the axes' names. The default tensor axis counts only if the mesh has it."""
    if not isinstance(mesh, Mesh | jax.sharding.AbstractMesh):
        raise TypeError(f"mesh must be a jax.sharding.Mesh, not {type(mesh).__name__}.")
    if tensor_axis == TENSOR_AXIS and (axis == TENSOR_AXIS or TENSOR_AXIS not in mesh.axis_names):
        tensor_axis = None
    for name in [axis] if tensor_axis is None else [axis, tensor_axis]:
        if name not in mesh.axis_names:
            raise ValueError(f"The mesh has no axis {name!r}; its axes are {mesh.axis_names}.")
    if axis == tensor_axis:
        raise ValueError(f"axis and tensor_axis are both {axis!r}; they must differ.")
    return tensor_axis


def tensor_shard(experts: Experts, tensor_axis: str) -> Experts:
    """One device's arrays as experts of width I / ways, whose answers sum to the whole ones'."""
    ways = jax.lax.axis_size(tensor_axis)

    def narrowed(matrices: Matrices, side: int) -> Matrices:
        if not isinstance(matrices, QuantizedArray):
            return matrices
        shape, block = list(matrices.matrix_shape), list(matrices.block)
        if block[side] == shape[side]:
            block[side] //= ways
        shape[side] //= ways
        return dataclasses.replace(matrices, matrix_shape=tuple(shape), block=tuple(block))  # type: ignore[arg-type]

    b2 = experts.b2
    if b2 is not None:  # It must be added once.
        b2 = jnp.where(jax.lax.axis_index(tensor_axis) == 0, b2, 0)
    return Experts(narrowed(experts.w13, _OUTPUTS), narrowed(experts.w2, _INPUTS), experts.b13, b2)


def _inner_axes(matrices: QuantizedArray, side: int, ways: int) -> dict[str, int | None]:
    """The axis of each leaf that runs along I, or None for a leaf that all shards share."""
    inner, span = matrices.matrix_shape[side], matrices.block[side]
    one_block = span >= inner
    step = (_W8A8_STEP if matrices.rounds_activations else TILE)[side]
    unit = step if one_block else max(step, span)
    if ways > 1 and inner // ways % unit:
        raise ValueError(
            f"{matrices.scheme} weights can be cut only at multiples of {unit} along I, and "
            f"I={inner} over {ways} devices gives {inner // ways} each. Pass tensor_axis=None."
        )
    data = side - 2 if matrices.rounds_activations else -2 - side
    grid = None if one_block else -1 - side
    return {"data": data, "scales": grid, "zero_points": grid, "input_scale": None}
