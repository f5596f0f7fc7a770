"""The roles of a mesh's axes in one layer."""

import warnings
from typing import NamedTuple

import numpy as np
from jax.sharding import AbstractMesh, Mesh

from moe_jax.routing.sharding import AxisNames, axis_names

EXPERT_AXIS, TENSOR_AXIS = "expert", "tensor"


class Axes(NamedTuple):
    """The mesh axes that split the routed weights, outer first. Any of the three may be empty.

    Attributes:
        expert: split E. Their devices, row by row, are the ranks.
        tensor: split I. Their devices share their tokens, and sum their answers.
        fsdp: split what is left, which is gathered for each pass.
    """

    expert: tuple[str, ...]
    tensor: tuple[str, ...]
    fsdp: tuple[str, ...]


def find_axes(
    mesh: Mesh | AbstractMesh, axis: AxisNames, tensor_axis: AxisNames, fsdp_axis: AxisNames
) -> Axes:
    """The checked names. The default tensor axis counts only if the mesh has it to spare."""
    if not isinstance(mesh, Mesh | AbstractMesh):
        raise TypeError(f"mesh must be a jax.sharding.Mesh, not {type(mesh).__name__}.")
    given = {"axis": axis, "tensor_axis": tensor_axis, "fsdp_axis": fsdp_axis}
    for role, names in given.items():
        if not isinstance(names, str | tuple | list | None):
            raise TypeError(f"{role}={names!r} must be a name, a tuple of names or None.")
    expert, tensor, fsdp = map(axis_names, given.values())
    if tensor_axis == TENSOR_AXIS and TENSOR_AXIS not in {*mesh.axis_names} - {*expert, *fsdp}:
        tensor = ()
    if axis == EXPERT_AXIS and fsdp and {*mesh.axis_names} == {*tensor, *fsdp} - {axis}:
        expert = ()  # No axis is left that the caller could have meant.

    roles: dict[str, str] = {}
    for role, names in zip(given, (expert, tensor, fsdp), strict=True):
        for name in names:
            if name not in mesh.axis_names:
                raise ValueError(
                    f"The mesh has no axis {name!r}; its axes are {mesh.axis_names}. Give one of "
                    f"those as {role}, or None."
                )
            if name in roles:
                raise ValueError(f"{roles[name]} and {role} both name {name!r}; they must differ.")
            roles[name] = role
    return Axes(expert, tensor, fsdp)


def warn_if_ragged_across_hosts(mesh: Mesh | AbstractMesh, names: tuple[str, ...]) -> None:
    if not names or not isinstance(mesh, Mesh):
        return
    # The GPUs of one NVLink domain are a slice. A process that has several is taken for a host too.
    places = [[getattr(d, "slice_index", 0), d.process_index] for d in mesh.devices.flat]
    hosts = np.reshape(places, (*mesh.devices.shape, 2))
    hosts[..., 1] *= len(np.unique(hosts[..., 1])) < len(places)
    if np.ptp(hosts, axis=tuple(map(mesh.axis_names.index, names))).any():
        warnings.warn(
            f"transport='ragged' crosses hosts along {names}. Unless NVLink joins them, XLA then "
            "gathers every host's send buffers, which on 64 to 256 ranks is 7 to 31 times the rows "
            "in use. Use transport='dense' with a headroom such as 1.25; or Normal with "
            "axis=(hosts, within a host), which is ragged only within a host.",
            stacklevel=3,
        )
