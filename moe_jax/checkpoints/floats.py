"""One entry of `MoE`'s state, from a checkpoint's float tensors."""

import dataclasses
import functools
from collections.abc import Iterable

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from moe_jax.checkpoints.names import expand, is_per_expert
from moe_jax.checkpoints.spec import Shape
from moe_jax.checkpoints.tensors import FLOATS, Tensors

ROUTED = ("w13", "w2", "b13", "b2")

# Rounding one of these would change some tokens' experts, or their weights.
_DECIDE_ROUTING = ("router", "router_bias", "router_norm", "expert_scale")


@dataclasses.dataclass(frozen=True)
class Entry:
    """An entry of `MoE`'s state, and how it lies in the checkpoint.

    Attributes:
        patterns: of its tensors' names. Two are the gate half and the up half.
        halved: whether `shape` has an axis for gate and up, first or after that of the experts.
        transposed: whether its tensors are stacks of [inputs, outputs].
        interleaved: whether joined gate and up rows alternate.
    """

    name: str
    shape: Shape
    patterns: list[str]
    halved: bool
    transposed: bool = False
    interleaved: bool = False

    @property
    def is_routed(self) -> bool:
        return self.name in ROUTED

    @property
    def is_stacked(self) -> bool:
        """Whether each of its tensors holds all experts."""
        return self.is_routed and not is_per_expert(self.patterns[0])

    @property
    def is_joined(self) -> bool:
        """Whether gate and up are one matrix on disk."""
        return self.halved and len(self.patterns) == 1

    @property
    def names(self) -> list[str]:
        return expand(self.patterns, self.shape[0])

    @property
    def pattern_shape(self) -> Shape:
        """Of what one pattern stands for, as a stack of [outputs, inputs] if it is routed."""
        if not self.halved:
            return self.shape
        axis = int(self.is_routed)
        rows, *after = self.shape[axis + 1 :]
        return (*self.shape[:axis], 2 * rows // len(self.patterns), *after)

    def keeps_halves_apart(self, height: int) -> bool:
        """Whether, with gate and up as one matrix, no block of this height has rows of both."""
        return height == 1 or (not self.interleaved and self.shape[-2] % height == 0)


def check_floats(tensors: Tensors, entry: Entry) -> np.dtype:
    """From the headers alone, raise what `read_floats` would, or give its result's dtype."""
    for name in entry.names:
        tensors.check(name, _stored_shape(tensors, entry, name), FLOATS)
    return common_dtype(map(tensors.numpy_dtype, entry.names))


def read_floats(tensors: Tensors, entry: Entry, experts: range | None) -> np.ndarray:
    """An entry of the state; of a routed one, only the part for `experts`."""
    parts = [_read(tensors, entry, pattern, experts) for pattern in entry.patterns]
    axis = int(entry.is_routed)
    if len(parts) == 2:
        return _stack(parts, axis)
    (joined,) = parts
    if not entry.halved:
        return joined
    before, after = joined.shape[:axis], joined.shape[axis + 1 :]
    if entry.interleaved:
        return joined.reshape(*before, -1, 2, *after).swapaxes(axis, axis + 1)
    return joined.reshape(*before, 2, -1, *after)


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


def _read(tensors: Tensors, entry: Entry, pattern: str, experts: range | None) -> np.ndarray:
    def view(name: str) -> np.ndarray:
        return tensors.view(name, _stored_shape(tensors, entry, name), FLOATS)

    if experts is None:
        return view(pattern).copy()
    if is_per_expert(pattern):
        return _stack([view(pattern.format(e=e)) for e in experts], 0)
    stack = view(pattern).reshape(_stack_shape(entry))[experts.start : experts.stop].copy()
    return stack.swapaxes(1, 2) if entry.transposed else stack


def _stack(arrays: list[np.ndarray], axis: int) -> np.ndarray:
    dtype = common_dtype(array.dtype for array in arrays)
    return np.stack([array.astype(dtype, copy=False) for array in arrays], axis)


def common_dtype(dtypes: Iterable[np.dtype]) -> np.dtype:
    """NumPy knows of no dtype that holds both bfloat16 and float16."""
    first, *others = set(dtypes)
    return functools.reduce(np.promote_types, [first, *others], np.dtype("f4")) if others else first


def _stored_shape(tensors: Tensors, entry: Entry, name: str) -> Shape:
    if is_per_expert(entry.patterns[0]):
        return entry.pattern_shape[1:]
    stack = _stack_shape(entry)
    # DBRX stacks its experts along their rows.
    is_flat = len(stack) == 3 and tensors.shape(name) == (stack[0] * stack[1], stack[2])
    return tensors.shape(name) if is_flat else stack


def _stack_shape(entry: Entry) -> Shape:
    shape = entry.pattern_shape
    return (shape[0], shape[2], shape[1]) if entry.transposed else shape
