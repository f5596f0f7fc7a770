"""Copying tokens into the rows of a buffer, and summing rows back into tokens.

Buffers are sized for more rows than usually come, so the unused rows are neither cleared nor
read. Each of the two moves is the other's gradient, which keeps both free of atomic additions.
"""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Shaped

from moe_jax.compat import varying_axes
from moe_jax.plan import sum_dtype
from moe_jax.runner.varying import vary_alike, vary_over


def spread(
    x: Shaped[Array, "T H"], slot_rows: Int[Array, "T k"], size: int
) -> Shaped[Array, "size H"]:
    """Copy token t to the rows `slot_rows[t]` that are below `size`. Other rows hold anything.

    No row may be named twice.
    """
    return _spread(*vary_alike((x, slot_rows)), size)


def sum_rows(
    rows: Float[Array, "size H"], slot_rows: Int[Array, "T k"], *, clears: bool = True
) -> Float[Array, "T H"]:
    """For each token, the float32 sum of the rows that `spread` would copy it to.

    If it `clears`, the other rows' gradient is zero, as a caller's own experts need it to be.
    """
    return _sum_rows(*vary_alike((rows, slot_rows)), len(rows), clears)


def unwritten(like: Shaped[Array, "_ H"], size: int) -> Shaped[Array, "size H"]:
    """A buffer that costs nothing to make."""
    return vary_over(jax.lax.empty((size, like.shape[1]), like.dtype), varying_axes(like))


def row_tokens(slot_rows: Int[Array, "T k"], size: int) -> Int[Array, " size"]:
    """The token in each row, or T where there is none."""
    tokens = jax.lax.broadcasted_iota(jnp.int32, slot_rows.shape, 0)
    empty = jnp.full_like(slot_rows, len(slot_rows), shape=size)
    return empty.at[slot_rows].set(tokens, mode="drop", unique_indices=True)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _spread(x: Array, slot_rows: Array, size: int) -> Array:
    # XLA copies a fixed number of elements a thread, so narrow ones leave a GPU's memory idle.
    per_word = max(1, 4 // x.dtype.itemsize)
    if per_word == 1 or x.shape[1] % per_word:
        return _copy_rows(x, slot_rows, size)
    words = jax.lax.bitcast_convert_type(x.reshape(len(x), -1, per_word), jnp.uint32)
    rows = jax.lax.bitcast_convert_type(_copy_rows(words, slot_rows, size), x.dtype)
    return rows.reshape(size, x.shape[1])


def _copy_rows(x: Array, slot_rows: Array, size: int) -> Array:
    if size < slot_rows.size:  # Visit the rows or the slots, whichever are fewer.
        return x.at[row_tokens(slot_rows, size)].get(mode="clip")
    per_slot = jnp.broadcast_to(x[:, None], (*slot_rows.shape, x.shape[1]))
    rows = unwritten(x, size).at[slot_rows]
    return rows.set(per_slot, mode="drop", unique_indices=True, wrap_negative_indices=False)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def _sum_rows(rows: Array, slot_rows: Array, size: int, clears: bool) -> Array:
    # Choice by choice, so that no compiler stores a [T, k, H] array.
    wide, used = sum_dtype(rows.dtype), slot_rows < size
    terms = (
        jnp.where(used[:, j, None], jnp.take(rows, slot_rows[:, j], 0, mode="clip"), 0).astype(wide)
        for j in range(slot_rows.shape[1])
    )
    return functools.reduce(jnp.add, terms).astype(rows.dtype)


def _sum_rows_gradient(size: int, clears: bool, slot_rows: Array, dy: Array) -> tuple[Array, None]:
    if not clears:
        return spread(dy, slot_rows, size), None
    return dy.at[row_tokens(slot_rows, size)].get(mode="fill", fill_value=0), None


_spread.defvjp(
    lambda x, slot_rows, size: (_spread(x, slot_rows, size), slot_rows),
    lambda _, slot_rows, drows: (sum_rows(drows, slot_rows), None),
)
_sum_rows.defvjp(
    lambda rows, slot_rows, *static: (_sum_rows(rows, slot_rows, *static), slot_rows),
    _sum_rows_gradient,
)
