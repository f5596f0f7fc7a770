"""The known backends, and the choice among them."""

import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array

from moe_jax.backends import triton
from moe_jax.backends.base import Backend, Problem
from moe_jax.backends.reference import REFERENCE
from moe_jax.backends.xla import XLA
from moe_jax.device import device_of
from moe_jax.experts import Experts, check_experts


def _mosaic() -> Backend:
    from moe_jax.backends.mosaic import MOSAIC  # Pallas is slow to import.

    return MOSAIC


_BACKENDS: dict[str, Callable[[], Backend]] = {
    "mosaic": _mosaic,
    "xla": lambda: XLA,
    "reference": lambda: REFERENCE,
    "triton": triton.load,
}


@dataclasses.dataclass(frozen=True)
class Choice:
    """Which backend a call runs on, and why."""

    name: str
    reason: str


class Selected(NamedTuple):
    """The backend for a call, and whether XLA should stand in if it is compiled for no GPU."""

    backend: Backend
    fallback: bool = False


def register_backend(backend: Backend) -> None:
    """Make `backend.name` a value of every call's `backend` argument."""
    if not isinstance(backend, Backend):
        raise TypeError(f"Expected a Backend(name, matmul), not {type(backend).__name__}.")
    if backend.name == "auto" or backend.name in _BACKENDS:
        raise ValueError(f"The name {backend.name!r} is taken. Known backends: {_known()}.")
    _BACKENDS[backend.name] = lambda: backend


def choose_backend(x: Array, experts: Experts, *, backend: str = "auto") -> Choice:
    """The backend that `fused_moe` uses for these arguments, and the reason."""
    check_experts(experts)
    x = x if hasattr(x, "dtype") else jnp.asarray(x)  # A shape and a dtype are enough.
    return _choose(backend, layer_problem(x, experts))


def check_backend_name(name: str) -> None:
    if name != "auto" and name not in _BACKENDS:
        raise ValueError(f"Unknown backend {name!r}. Known backends: {_known()}.")


def backend_named(name: str) -> Backend:
    return _BACKENDS[name]()


def layer_problem(x: Array, experts: Experts) -> Problem:
    count, hidden, inner = experts.w2.shape
    return Problem(x.dtype, x.dtype, count, (hidden, inner), experts.scheme, device_of(x))


def select(name: str, problem: Problem, x: Array) -> Selected:
    device = device_of(x)
    choice = _choose(name, dataclasses.replace(problem, device=device))
    if name == "auto" and choice.name == XLA.name and device.is_gpu:
        _warn_once(f"moe_jax is using its slow xla backend: {choice.reason}.")
    # Under jit, arrays that live on the CPU look just like those on the default GPU.
    return Selected(backend_named(choice.name), name == "auto" and choice.name != XLA.name)


def _choose(name: str, problem: Problem) -> Choice:
    check_backend_name(name)
    if name != "auto":
        if obstacle := _obstacle(backend_named(name), problem):
            raise ValueError(
                f"The {name} backend cannot do this call: {obstacle}. Try backend='auto'."
            )
        return Choice(name, "it was asked for by name")
    device = problem.device
    if not device.is_hopper:
        reason = f"mosaic needs a Hopper GPU, and the device is {device.kind}"
    elif obstacle := _obstacle(_mosaic(), problem):
        reason = f"mosaic cannot do this call, as {obstacle}"
    else:
        return Choice("mosaic", f"it is the fastest for {problem.dtype} on {device.kind}")
    if not device.is_gpu:
        return Choice(XLA.name, reason)
    if obstacle := _obstacle(triton.load(), problem):
        return Choice(XLA.name, f"{reason}; triton cannot serve, as {obstacle}")
    return Choice("triton", reason)


def _obstacle(backend: Backend, problem: Problem) -> str | None:
    if problem.scheme is not None and problem.scheme not in backend.schemes:
        return f"it takes no {problem.scheme} weights"
    return backend.obstacle(problem)


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=4)


def _known() -> str:
    return ", ".join(["auto", *_BACKENDS])
