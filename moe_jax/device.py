"""The device that a call being traced is meant for."""

import dataclasses
import re

import jax
from jaxtyping import Array

_H100_CAPABILITY, _H100_SMS = 90, 132
# A mesh gives only its device's name, which need not be that of a card in this machine.
# GeForce numbers end in 50 to 90: an "RTX 2000" or "RTX 5000" is of another generation.
_CAPABILITIES = {
    r"V100": 70,
    r"T4|RTX 20[5-9]0": 75,
    r"A100|A800|A30": 80,
    r"A2|A10G?|A16|A40|RTX 30[5-9]0|RTX A\d000": 86,
    r"L4|L20|L40S?|RTX 40[5-9]0|Ada": 89,
    r"G?H200|H100|H800|H20": 90,
    r"B100|G?B200": 100,
    r"G?B300": 103,
    r"RTX 50[5-9]0|RTX PRO": 120,
    r"GB10": 121,
}


@dataclasses.dataclass(frozen=True)
class Device:
    kind: str
    is_gpu: bool
    # Off a GPU, these two are an H100's, for kernels lowered there.
    capability: int | None = _H100_CAPABILITY  # 86 for sm_86; None if not a known NVIDIA card.
    sms: int = _H100_SMS  # Multiprocessors.

    @property
    def is_hopper(self) -> bool:
        """Released to outside backends, whose `obstacle` may ask. The package itself does not."""
        return self.is_gpu and self.capability == 90


def device_of(x: Array) -> Device:
    """Where `x` lives if that is known, else its mesh's device, else the default device."""
    if isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer):
        return _describe(next(iter(x.devices())))
    for mesh in (jax.typeof(x).sharding.mesh, jax.sharding.get_abstract_mesh()):
        if (abstract := mesh.abstract_device) is not None:
            kind = abstract.device_kind
            capability = _capability_by_name(kind)
            if capability is None and abstract.platform not in ("gpu", "cuda", "rocm"):
                return Device(kind, False)
            return Device(kind, True, capability, abstract.num_cores or _H100_SMS)
    default = jax.config.jax_default_device
    return _describe(
        default if isinstance(default, jax.Device) else jax.local_devices(None, default)[0]
    )


def _describe(device: jax.Device) -> Device:
    if device.platform != "gpu":
        return Device(device.device_kind, False)
    digits = device.compute_capability.replace(".", "")  # AMD's is a name such as gfx90a.
    capability = int(digits) if digits.isdigit() else None
    return Device(device.device_kind, True, capability, device.core_count)


def _capability_by_name(kind: str) -> int | None:
    local = jax.local_devices()[0]
    if local.platform == "gpu" and local.device_kind == kind:
        return _describe(local).capability
    matches = (
        value for names, value in _CAPABILITIES.items() if re.search(rf"\b({names})\b", kind)
    )
    return next(matches, None)
