"""Slots grouped by expert and cut into blocks, and the moves to and from that order."""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from moe_jax.exporting import check_static_shape, register_record
from moe_jax.routing.record import checked_ids, is_routed, narrow_ids
from moe_jax.routing.sharding import like_leading, replicated, reshard_like, split_rows

MAX_ROWS = 2**31 - 2**16  # Rows are numbered in int32, with room to round up to a tile.


@register_record
@dataclasses.dataclass(frozen=True)
class Plan:
    """An order of P rows in which each block of `block_size` rows belongs to one expert.

    Choice j of token t is slot t·k + j. Experts come in rising order, and so do the slots
    of one expert. P is the most that any routing of this shape can need.

    Attributes:
        row_slots: the slot in each row, or T·k where the row is padding.
        slot_rows: the row of each slot, or P where the slot is skipped.
        block_experts: the expert of each block, or E for the unused blocks at the end.
        counts: how many slots chose each expert.
    """

    row_slots: Int[Array, " P"]
    slot_rows: Int[Array, "... k"]
    block_experts: Int[Array, " P/block_size"]
    counts: Int[Array, " E"]
    block_size: int = dataclasses.field(metadata={"static": True})


def make_plan(ids: Int[Array, "... k"], num_experts: int, block_size: int = 1) -> Plan:
    """Group the slots by expert, padding each group to whole blocks.

    An id outside [0, num_experts) is skipped and gets no row. With `block_size=1` there is
    no padding between groups, and `counts` are the group sizes for `grouped_matmul`.

    On a mesh the order spans all devices, so the ids are gathered to sort them.
    """
    ids = narrow_ids(ids)
    check_static_shape("ids", ids.shape)
    if not jnp.issubdtype(ids.dtype, jnp.integer) or ids.ndim == 0:
        raise TypeError(f"ids is {ids.dtype}{list(ids.shape)}; it must be integers [..., k].")
    if num_experts < 1 or block_size < 1:
        raise ValueError(f"{num_experts=} and {block_size=} must both be at least 1.")
    slots = ids.size
    capacity = most_blocks(slots, num_experts, block_size) * block_size
    check_row_count(capacity)

    flat_ids = checked_ids(replicated(ids), num_experts).reshape(slots)
    sorted_ids, sorted_slots = jax.lax.sort_key_val(flat_ids, _count(slots))
    bounds = _count_below(sorted_ids, _count(num_experts + 1))
    counts = jnp.diff(bounds)
    padded_bounds = group_bounds(counts + -counts % block_size)
    shift = (padded_bounds - bounds)[sorted_ids]
    rows = jnp.where(sorted_ids < num_experts, _count(slots) + shift, capacity)

    block_starts = _count(capacity // block_size) * block_size
    slot_rows = jnp.zeros_like(rows).at[sorted_slots].set(rows, unique_indices=True)
    row_slots = jnp.full(capacity, slots, jnp.int32).at[rows].set(sorted_slots, mode="drop")
    return Plan(
        row_slots=split_rows(row_slots, ids),
        # The selection changes no value, but makes the result lie as the ids do.
        slot_rows=jnp.where(is_routed(ids, num_experts), slot_rows.reshape(ids.shape), capacity),
        block_experts=group_of(block_starts, padded_bounds),
        counts=counts,
        block_size=block_size,
    )


def permute(x: Float[Array, "... H"], plan: Plan) -> Float[Array, "P H"]:
    """Copy each token to the rows of its slots. Padding rows are zero."""
    _check_plan(plan)
    x = jnp.asarray(x)
    if x.ndim == 0 or x.shape[:-1] != plan.slot_rows.shape[:-1]:
        raise ValueError(
            f"x has shape {x.shape}, but the plan is for ids of shape {plan.slot_rows.shape}: "
            "they must agree on all axes but the last."
        )
    # Gathering by slot, not by token, keeps the gradient free of atomic additions.
    per_slot = jnp.broadcast_to(replicated(x)[..., None, :], (*plan.slot_rows.shape, x.shape[-1]))
    row_slots = split_rows(plan.row_slots, x)
    return take_rows(per_slot.reshape(plan.slot_rows.size, x.shape[-1]), row_slots)


def unpermute(
    rows: Float[Array, "P H"],
    plan: Plan,
    weights: Float[Array, "... k"] | None = None,
    *,
    combine: bool = True,
) -> Float[Array, "... H"]:
    """Bring the rows back to their tokens, weigh them, and sum each token's in float32.

    `combine=False` leaves out the sum and gives [..., k, H]. A skipped slot gives zeros,
    and padding rows are never read.
    """
    _check_plan(plan)
    rows, weights = jnp.asarray(rows), None if weights is None else jnp.asarray(weights)
    if rows.ndim != 2 or len(rows) != len(plan.row_slots):
        raise ValueError(f"rows has shape {rows.shape}; the plan needs [{len(plan.row_slots)}, H].")
    if weights is not None and weights.shape != plan.slot_rows.shape:
        raise ValueError(
            f"weights has shape {weights.shape}; the plan needs {plan.slot_rows.shape}."
        )
    return collect(rows, plan.slot_rows, weights, combine=combine)


def collect(
    rows: Float[Array, "P H"],
    slot_rows: Int[Array, "... k"],
    weights: Float[Array, "... k"] | None,
    *,
    combine: bool,
) -> Float[Array, "... H"]:
    """`unpermute`, given only the row of each slot."""
    answers = take_rows(rows, slot_rows).astype(sum_dtype(rows.dtype))
    if weights is not None:  # By selection, since a skipped slot's weight may be NaN.
        weights = reshard_like(weights, slot_rows, slot_rows.ndim)
        answers *= jnp.where(slot_rows < len(rows), weights, 0).astype(answers.dtype)[..., None]
    return (answers.sum(-2) if combine else answers).astype(rows.dtype)


def take_rows(array: Array, index: Int[Array, "*picks"]) -> Array:
    """`array[index]`, with zeros past the end. No row may be taken twice."""
    if len(array) == 0:
        return jnp.zeros((*index.shape, *array.shape[1:]), array.dtype)
    return (
        replicated(array)
        .at[index]
        .get(
            mode="fill",
            fill_value=0,
            unique_indices=True,
            wrap_negative_indices=False,
            out_sharding=like_leading(index, index.ndim),
        )
    )


def sum_dtype(dtype: jnp.dtype) -> jnp.dtype:
    """The dtype in which such floats are added: float32, unless they are wider."""
    return dtype if dtype.itemsize > 4 else jnp.dtype(jnp.float32)


def most_blocks(rows: int, groups: int, block_size: int) -> int:
    """The most blocks that `rows` rows in `groups` groups can need, if no block spans two."""
    return (rows + min(rows, groups) * (block_size - 1)) // block_size


def group_bounds(sizes: Int[Array, " G"]) -> Int[Array, " G+1"]:
    """Group g is rows bounds[g] to bounds[g + 1]."""
    return jnp.cumulative_sum(sizes, dtype=jnp.int32, include_initial=True)


def group_of(rows: Int[Array, " M"], bounds: Int[Array, " G+1"]) -> Int[Array, " M"]:
    """The group that holds each row, or G for a row in none."""
    group = _count_below(bounds[1:], rows + 1)
    return jnp.where(rows < bounds[0], len(bounds) - 1, group)


def is_grouped(rows: int, bounds: Int[Array, " G+1"]) -> Bool[Array, " rows"]:
    """Which of so many rows belong to a group."""
    return (bounds[0] <= _count(rows)) & (_count(rows) < bounds[-1])


def balanced_block_size(rows: int, groups: int, largest: int) -> int:
    """A power of two up to the mean group size, so that padding at most doubles the rows."""
    return min(largest, 2 ** int(math.log2(max(1, rows // groups))))


def check_row_count(rows: int) -> None:
    if rows > MAX_ROWS:
        raise ValueError(f"This call needs {rows} rows; the limit is {MAX_ROWS}. Split the batch.")


def _check_plan(plan: Plan) -> None:
    if not isinstance(plan, Plan):
        raise TypeError(f"plan must be the Plan that make_plan gives, not {type(plan).__name__}.")


def _count_below(ascending: Int[Array, " n"], limits: Int[Array, " m"]) -> Int[Array, " m"]:
    """`jnp.searchsorted`, which itself fails in a `shard_map` over only some of a mesh's axes."""
    count = jnp.zeros_like(limits, jnp.int32)
    for bit in reversed(range(len(ascending).bit_length())):
        count = _count_on(ascending, limits, count, 2**bit)
    return count


@jax.jit  # So that it is traced once for all the bits.
def _count_on(ascending: Array, limits: Array, count: Array, more: Array) -> Int[Array, " m"]:
    trial = count + more
    is_below = ascending.at[trial - 1].get(mode="clip") < limits
    return jnp.where((trial <= len(ascending)) & is_below, trial, count)


def _count(size: int) -> Int[Array, " size"]:
    return jnp.arange(size, dtype=jnp.int32)
