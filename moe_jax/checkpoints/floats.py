"""One entry of `MoE`'s state, from a checkpoint's float tensors."""

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from moe_jax.checkpoints.families import Family
from moe_jax.checkpoints.names import is_per_expert
from moe_jax.checkpoints.tensors import FLOATS, Tensors

# Entries with a gate half and an up half, and the axis on which `MoE` keeps the two.
_HALVES_AXIS = {"w13": 1, "b13": 1, "shared_w13": 0}

# Rounding one of these would send some tokens to other experts.
_DECIDE_ROUTING = ("router", "router_bias")


def held_dtype(entry: str, stored: np.dtype, wanted: DTypeLike | None) -> np.dtype:
    """The dtype in which the layer holds an entry, if the caller wants its parameters in one."""
    if entry == "selection_bias":
        return np.dtype(np.float32)
    if wanted is None or (entry in _DECIDE_ROUTING and not _holds_all(wanted, stored)):
        return stored
    return np.dtype(wanted)


def _holds_all(dtype: DTypeLike, of: DTypeLike) -> bool:
    wide, narrow = jnp.finfo(dtype), jnp.finfo(of)
    return wide.nexp >= narrow.nexp and wide.nmant >= narrow.nmant


def read_floats(
    tensors: Tensors,
    entry: str,
    patterns: list[str],
    shape: tuple[int, ...],
    family: Family,
    experts: range | None,
) -> np.ndarray:
    """An entry of the state; of a routed one, only the part for `experts`."""

    def read(pattern: str, shape: tuple[int, ...]) -> np.ndarray:
        if experts is None:
            return tensors.read(pattern, shape)
        transposed = family.transposed and entry in ("w13", "w2")
        return _read_experts(tensors, pattern, shape, transposed, experts)

    if not (family.gated and entry in _HALVES_AXIS):
        return read(patterns[0], shape)

    axis = _HALVES_AXIS[entry]
    before, (rows, *after) = shape[:axis], shape[axis + 1 :]
    if len(patterns) == 2:
        half = (*before, rows, *after)
        return np.stack([read(name, half) for name in patterns], axis)
    joined = read(patterns[0], (*before, 2 * rows, *after))
    before = joined.shape[:axis]
    if family.interleaved:
        return joined.reshape(*before, rows, 2, *after).swapaxes(axis, axis + 1)
    return joined.reshape(*before, 2, rows, *after)


def _read_experts(
    tensors: Tensors, pattern: str, shape: tuple[int, ...], transposed: bool, experts: range
) -> np.ndarray:
    """One tensor, or one per expert. The latter are [outputs, inputs] in every family."""
    if is_per_expert(pattern):
        return np.stack([tensors.read(pattern.format(e=e), shape[1:]) for e in experts])
    stored = (shape[0], shape[2], shape[1]) if transposed else shape
    stack = tensors.view(pattern, stored, FLOATS)[experts.start : experts.stop].copy()
    return stack.swapaxes(1, 2) if transposed else stack
