"""The known backends, and the choice among them."""

import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array

from moe_jax.activation import Activation, ActivationLike, as_activation
from moe_jax.backends import mosaic, triton
from moe_jax.backends.abilities import InPlaceSteps, LowRankSteps
from moe_jax.backends.base import Backend, Problem
from moe_jax.backends.reference import REFERENCE
from moe_jax.backends.xla import XLA
from moe_jax.device import Device, device_of
from moe_jax.experts import (
    Experts,
    check_experts,
    is_activation_ordered,
    is_mixed,
    scheme_of,
    sizes_of,
)
from moe_jax.formula import NoFormula, formula_of
from moe_jax.lora import LoRA, check_lora, count_adapters
from moe_jax.runner.fused_lora import MOST_RANKS, padded_rank

_BACKENDS: dict[str, Callable[[], Backend]] = {
    "mosaic": mosaic.load,
    "xla": lambda: XLA,
    "reference": lambda: REFERENCE,
    "triton": triton.load,
}
# The order in which "auto" tries the GPU backends, before it settles for `xla`. Each can say which
# devices it serves without being loaded.
_GPU_BACKENDS: dict[str, Callable[[Device], str | None]] = {
    "mosaic": mosaic.device_obstacle,
    "triton": triton.device_obstacle,
}


@dataclasses.dataclass(frozen=True)
class Choice:
    """Which backend a call runs on, and why."""

    name: str
    reason: str


class Selected(NamedTuple):
    """The backend for a call, and what to do if it is compiled for another kind of device.

    Attributes:
        fallback: whether XLA should stand in where there is no GPU.
        saw_no_gpu: whether "auto" took XLA for lack of a GPU, so that lowering for one should warn.
    """

    backend: Backend
    fallback: bool = False
    saw_no_gpu: bool = False


def register_backend(backend: Backend) -> None:
    """Make `backend.name` a value of every call's `backend` argument."""
    if not isinstance(backend, Backend):
        raise TypeError(f"Expected a Backend(name, matmul), not {type(backend).__name__}.")
    if backend.name == "auto" or backend.name in _BACKENDS:
        raise ValueError(f"The name {backend.name!r} is taken. Known backends: {_known()}.")
    _BACKENDS[backend.name] = lambda: backend


def choose_backend(
    x: Array,
    experts: Experts,
    *,
    backend: str = "auto",
    activation: ActivationLike = "silu",
    lora: LoRA | None = None,
) -> Choice:
    """The backend that `fused_moe` uses for these arguments, and the reason."""
    check_experts(experts)
    check_lora(lora, experts, gated=as_activation(activation).gated)
    x = x if hasattr(x, "dtype") else jnp.asarray(x)  # A shape and a dtype are enough.
    choice = _choose(backend, layer_problem(x, experts))
    if obstacle := why_unfused(backend_named(choice.name), as_activation(activation)):
        reason = f"{choice.reason}; the activation runs between the GEMMs, as {obstacle}"
        return Choice(choice.name, reason)
    if obstacle := why_lora_is_unfused(backend_named(choice.name), lora):
        return Choice(choice.name, f"{choice.reason}; the call is unfused, as {obstacle}")
    return choice


def why_lora_is_unfused(backend: Backend, lora: LoRA | None) -> str | None:
    """Why the backend's fused path cannot add these updates, or None."""
    if lora is None or backend == REFERENCE:
        return None
    if not isinstance(backend.steps, LowRankSteps):
        return "LoRA's products run as GEMMs of their own"
    adapters, rank = count_adapters(lora) or 1, max(lora.up_b.shape[-1], lora.down_b.shape[-1])
    if adapters > 1 and adapters * padded_rank(rank, adapters) > MOST_RANKS:
        return f"{adapters} adapters of rank {rank} exceed a fused call's {MOST_RANKS} ranks"
    return None


def why_unfused(backend: Backend, activation: Activation) -> str | None:
    """Why the backend's fused path cannot compute this activation, or None."""
    if backend in (XLA, REFERENCE):
        return None
    if not isinstance(backend.steps, InPlaceSteps):
        is_known = isinstance(activation.name, str) and activation.softcaps is None
        return None if is_known else "an outside backend need not know it"
    try:
        if callable(activation.name):
            formula_of(activation.name)
    except NoFormula as error:
        return f"{error}, which the kernels' epilogues lack"
    return None


def check_backend_name(name: str) -> None:
    if name != "auto" and name not in _BACKENDS:
        raise ValueError(f"Unknown backend {name!r}. Known backends: {_known()}.")


def backend_named(name: str) -> Backend:
    return _BACKENDS[name]()


def is_for_gpus(name: str) -> bool:
    return name in _GPU_BACKENDS


def candidates(name: str, device: Device) -> list[str]:
    """The backends that `name` stands for and that a call may be traced for, best first."""
    if name == "auto":
        return [name for name, obstacle in _GPU_BACKENDS.items() if not obstacle(device)]
    return [] if _wrong_gpu(name, device) else [name]


def check_device(name: str, device: Device) -> None:
    """Raise unless the backend can run on the device. Tracing a call asks for less."""
    if is_for_gpus(name) and (obstacle := _GPU_BACKENDS[name](device)):
        raise ValueError(f"The {name} backend {obstacle}. Try the backend auto.")


def layer_problem(x: Array, experts: Experts) -> Problem:
    count, hidden, inner = sizes_of(experts)
    return Problem(
        x.dtype,
        x.dtype,
        count,
        (hidden, inner),
        experts.scheme,
        device_of(x),
        w2_scheme=scheme_of(experts.w2) if is_mixed(experts) else None,
        activation_ordered=is_activation_ordered(experts),
    )


def select(name: str, problem: Problem, x: Array) -> Selected:
    device = device_of(x)
    choice = _choose(name, dataclasses.replace(problem, device=device))
    if name != "auto":
        return Selected(backend_named(name))
    if choice.name != XLA.name:
        # Under jit, arrays that live on the CPU look just like those on the default GPU.
        return Selected(backend_named(choice.name), fallback=True)
    if device.is_gpu:
        _warn_once(f"moe_jax is using its slow xla backend: {choice.reason}.")
    return Selected(XLA, saw_no_gpu=not device.is_gpu)


def _choose(name: str, problem: Problem) -> Choice:
    check_backend_name(name)
    if name != "auto":
        if obstacle := _wrong_gpu(name, problem.device) or _obstacle(backend_named(name), problem):
            raise ValueError(
                f"The {name} backend cannot do this call: {obstacle}. Try backend='auto'."
            )
        return Choice(name, "it was asked for by name")
    reasons = []
    for name, device_obstacle in _GPU_BACKENDS.items():
        if obstacle := device_obstacle(problem.device):
            reasons.append(f"{name} {obstacle}")
        elif obstacle := _obstacle(backend_named(name), problem):
            reasons.append(f"{name} cannot do this call, as {obstacle}")
        else:
            fastest = f"it is the fastest for {problem.dtype} on {problem.device.kind}"
            return Choice(name, "; ".join(reasons) or fastest)
    return Choice(XLA.name, "; ".join(reasons))


def _wrong_gpu(name: str, device: Device) -> str | None:
    """Where there is no GPU at all, a call can still be lowered for one."""
    obstacle = is_for_gpus(name) and device.is_gpu and _GPU_BACKENDS[name](device)
    return f"it {obstacle}" if obstacle else None


def _obstacle(backend: Backend, problem: Problem) -> str | None:
    for scheme in problem.schemes:
        if scheme not in backend.schemes:
            return f"it takes no {scheme} weights"
    if problem.activation_ordered and backend not in (XLA, REFERENCE):
        return "it takes no groups in activation order"
    return backend.obstacle(problem)


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=4)


def _known() -> str:
    return ", ".join(["auto", *_BACKENDS])
