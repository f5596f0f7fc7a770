"""The device that a call being traced is meant for."""

import dataclasses

import jax
from jaxtyping import Array

_HOPPER_NAMES = ("H100", "H200", "H800", "H20")  # GH200 included
_H100_SMS = 132


@dataclasses.dataclass(frozen=True)
class Device:
    kind: str
    is_gpu: bool
    is_hopper: bool
    sms: int  # Multiprocessors. Off a GPU it is an H100's count, for kernels lowered there.


def device_of(x: Array) -> Device:
    """Where `x` lives if that is known, else its mesh's device, else the default device."""
    if isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer):
        return _describe(next(iter(x.devices())))
    for mesh in (jax.typeof(x).sharding.mesh, jax.sharding.get_abstract_mesh()):
        if (abstract := mesh.abstract_device) is not None:
            kind = abstract.device_kind
            is_hopper = any(name in kind for name in _HOPPER_NAMES)
            is_gpu = is_hopper or abstract.platform in ("gpu", "cuda", "rocm")
            sms = abstract.num_cores if is_gpu else None
            return Device(kind, is_gpu, is_hopper, sms or _H100_SMS)
    default = jax.config.jax_default_device
    return _describe(
        default if isinstance(default, jax.Device) else jax.local_devices(None, default)[0]
    )


def _describe(device: jax.Device) -> Device:
    if device.platform != "gpu":
        return Device(device.device_kind, False, False, _H100_SMS)
    return Device(device.device_kind, True, device.compute_capability == "9.0", device.core_count)
