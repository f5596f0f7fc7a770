"""The slots in order of expert, in one launch.

Each expert has a program, and one more takes the skipped slots. A program reads all the ids
twice: to count the slots that come before its own, and then to number its own in order. That
is E times the work of a true sort, but programs need not wait for each other, and it is
little beside the GEMMs.
"""

import dataclasses

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jaxtyping import Array, Int

from moe_jax.backends.base import Order
from moe_jax.backends.triton.launch import launch

_LONGEST_CHUNK = 8192
_SLOTS_PER_WARP = 256
_MOST_WARPS = 16  # With more, a thread would have too few registers.


@dataclasses.dataclass(frozen=True)
class _Spec:
    slots: int
    experts: int
    chunk: int


def sort_slots(ids: Int[Array, "T k"], num_experts: int) -> Order:
    chunk = min(max(triton.next_power_of_2(ids.size), _SLOTS_PER_WARP), _LONGEST_CHUNK)
    shapes = (ids.size,), ids.shape, (num_experts + 1,)
    row_slots, slot_rows, bounds = launch(
        moe_sort,
        [ids],
        [jax.ShapeDtypeStruct(shape, jnp.int32) for shape in shapes],
        _Spec(ids.size, num_experts, chunk),
        grid=(num_experts + 1,),
        warps=min(chunk // _SLOTS_PER_WARP, _MOST_WARPS),
    )
    return Order(row_slots, slot_rows, bounds, None)


@triton.jit
def moe_sort(
    ids: tl.tensor,  # [n]
    row_slots: tl.tensor,  # [n]
    slot_rows: tl.tensor,  # [n]
    bounds: tl.tensor,  # [E + 1]
    spec: tl.constexpr,
) -> None:
    expert = tl.program_id(0)
    offsets = tl.arange(0, spec.chunk)

    earlier = tl.zeros_like(offsets)
    for start in range(0, spec.slots, spec.chunk):
        earlier += (_experts_of(ids, start + offsets, spec) < expert).to(tl.int32)
    next_row = tl.sum(earlier, 0)
    tl.store(bounds + expert, next_row)

    is_real = expert < spec.experts
    for start in range(0, spec.slots, spec.chunk):
        slots = start + offsets
        is_mine = _experts_of(ids, slots, spec) == expert
        rows = next_row + tl.cumsum(is_mine.to(tl.int32), 0) - 1
        tl.store(row_slots + rows, tl.where(is_real, slots, spec.slots), mask=is_mine)
        tl.store(slot_rows + slots, tl.where(is_real, rows, spec.slots), mask=is_mine)
        next_row += tl.sum(is_mine.to(tl.int32), 0)


@triton.jit
def _experts_of(ids: tl.tensor, slots: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    """E for a skipped slot, and E + 1 past the last slot."""
    exists = slots < spec.slots
    chosen = tl.load(ids + slots, mask=exists, other=0)
    chosen = tl.where((chosen >= 0) & (chosen < spec.experts), chosen, spec.experts)
    return tl.where(exists, chosen, spec.experts + 1)
