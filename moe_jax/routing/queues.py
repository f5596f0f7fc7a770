"""Counting sorts of slots into queues, written for few kernel launches.

A queue outside [0, count) is none, and the results for such a slot mean nothing unless stated.
"""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

_FEW_SLOTS = 1024  # Up to here, comparing every pair is one launch and beats a running sum's many.
_SHORT_AXIS = 16  # Up to here a sum is written out, so that XLA fuses it with its neighbours.


def place_in_queue(queues: Int[Array, "... k"], count: int) -> Int[Array, "... k"]:
    """How many earlier slots join the same queue."""
    if queues.size <= _FEW_SLOTS:
        return earlier_equals(queues.ravel()).reshape(queues.shape)
    if queues.ndim != 2:
        rows = queues.reshape(-1, queues.shape[-1] if queues.ndim > 2 else 1)
        return place_in_queue(rows, count).reshape(queues.shape)
    per_token = queue_lengths(queues, count)  # [T, count]
    before = jnp.cumsum(per_token, axis=0) - per_token
    return jnp.take_along_axis(before, queues, axis=1, mode="clip") + earlier_equals(queues)


def line_up(
    queues: Int[Array, "T k"], count: int
) -> tuple[Int[Array, "T k"], Int[Array, " count"]]:
    """With the queues end to end: each slot's place, or T·k for queue `count`; and their starts."""
    flat = queues.ravel()
    if flat.size > _FEW_SLOTS:
        starts = starts_of(queue_lengths(flat, count))
        places = starts.at[queues].get(mode="clip") + place_in_queue(queues, count)
        return jnp.where(queues < count, places, flat.size), starts
    mine, others = flat[:, None], flat[None]
    ahead = (others < mine) | ((others == mine) & _earlier(flat)) | (mine == count)
    starts = sum_last(others < jnp.arange(count, dtype=jnp.int32)[:, None])
    return sum_last(ahead).reshape(queues.shape), starts


def queue_lengths(queues: Int[Array, "... n"], count: int) -> Int[Array, "... count"]:
    """How many of the last axis's entries name each queue."""
    names = jax.lax.broadcast_to_rank(jnp.arange(count, dtype=jnp.int32), queues.ndim)
    return sum_last(queues[..., None, :] == names[..., None])


def earlier_equals(values: Int[Array, "... n"]) -> Int[Array, "... n"]:
    """For each entry, how many before it on the last axis have its value."""
    return sum_last((values[..., :, None] == values[..., None, :]) & _earlier(values))


def starts_of(sizes: Int[Array, "... n"]) -> Int[Array, "... n"]:
    """Where each run begins if they lie end to end. It takes n² steps, but one launch."""
    return sum_last(jnp.where(_earlier(sizes), sizes[..., None, :], 0))


def sum_last(terms: Array) -> Array:
    """The sum over the last axis, in int32 for booleans."""
    terms = terms.astype(jnp.int32) if terms.dtype == bool else terms
    if 0 < terms.shape[-1] <= _SHORT_AXIS:
        return functools.reduce(jnp.add, (terms[..., i] for i in range(terms.shape[-1])))
    return terms.sum(-1, dtype=terms.dtype)


def _earlier(entries: Int[Array, "... n"]) -> Bool[Array, "... n n"]:
    """Whether the entry of a column comes before that of a row."""
    order = jnp.tri(entries.shape[-1], k=-1, dtype=bool)
    return jax.lax.broadcast_to_rank(order, entries.ndim + 1)
