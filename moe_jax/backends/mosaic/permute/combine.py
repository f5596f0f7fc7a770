"""The weighted sum of each token's answers, in float32 and in the order of its slots.

A thread sums 8 columns of one token. XLA does this at the memory's full rate too, but for many
shapes in two launches.

In a dispatcher's inbox a token has one or two answers, too few loads to keep the memory busy. So
there a thread sums several pieces of 8 columns, and visits only the slots that have an answer.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from moe_jax.backends.base import Order
from moe_jax.backends.mosaic.primitives import ptx, vectors
from moe_jax.backends.mosaic.primitives.launch import launch
from moe_jax.backends.mosaic.primitives.ptx import Ref, Scalar
from moe_jax.backends.mosaic.schedule.work_tiles import SlotSchedule
from moe_jax.routing.record import is_routed

_MOST_CHOICES = 16  # A thread holds all its answers in registers.
_MOST_PIECES = 4


class _Refs(NamedTuple):
    answers_gmem: Ref  # [n, H]
    slot_rows_gmem: Ref  # [n], or None if the slots were left unsorted.
    ids_gmem: Ref  # [n] in that case, or else None.
    slot_weights_gmem: Ref  # [n], or None for a plain sum.
    out_gmem: Ref  # [T, H]


def fits(answers: Float[Array, "n H"], tokens: int, top_k: int) -> bool:
    return top_k <= _MOST_CHOICES and tokens * answers.nbytes // len(answers) <= vectors.MOST_BYTES


def weighted_sum(
    answers: Float[Array, "n H"], order: Order, weights: Float[Array, "T k"] | None
) -> Float[Array, "T H"]:
    tokens, top_k = order.slot_rows.shape
    out = jax.ShapeDtypeStruct((tokens, answers.shape[1]), answers.dtype)
    grid = vectors.Grid(out, warpgroups=1)

    def kernel(refs: _Refs) -> None:
        token, column = grid.place()
        slots = [jnp.minimum(token, tokens - 1) * top_k + choice for choice in range(top_k)]
        rows, flags = zip(*(_find_answer(refs, order, slot) for slot in slots), strict=True)
        factors = [
            jnp.float32(1) if weights is None else refs.slot_weights_gmem[slot] for slot in slots
        ]
        loads = [
            vectors.load(refs.answers_gmem, row, column, row < len(answers), last_use=True)
            for row in rows
        ]

        @ptx.when(token < tokens)  # Only now, so that all the loads are in flight together.
        def _store() -> None:
            totals = [jnp.int32(0)] * grid.columns
            # By selection, since a skipped slot's weight or answer may be NaN.
            for factor, words, flag in zip(factors, loads, flags, strict=True):
                totals = vectors.add_scaled(totals, factor, words, flag, answers.dtype)
            vectors.store(refs.out_gmem, token, column, True, vectors.narrow(totals, answers.dtype))

    is_sorted = not isinstance(order.schedule, SlotSchedule)
    refs = _Refs(
        answers,
        slot_rows_gmem=order.slot_rows.ravel() if is_sorted else None,
        ids_gmem=None if is_sorted else order.schedule.ids,
        slot_weights_gmem=None if weights is None else weights.ravel(),
        out_gmem=out,
    )
    return launch("combine", kernel, grid.ctas, grid.warpgroups, refs).out_gmem


def sparse_sum(
    answers: Float[Array, "n H"], order: Order, weights: Float[Array, "T k"] | None, clears: bool
) -> Float[Array, "T H"]:
    """The same sum, of sorted slots. Unless it `clears`, a token with no answer is not stored."""
    (tokens, top_k), width, dtype = order.slot_rows.shape, answers.shape[1], answers.dtype
    pieces = math.gcd(_MOST_PIECES, width * dtype.itemsize // vectors.BYTES)
    grid = vectors.Grid(jax.ShapeDtypeStruct((tokens, width // pieces), dtype), warpgroups=1)

    def kernel(refs: _Refs) -> None:
        token, column = grid.place()
        first = jnp.minimum(token, tokens - 1) * top_k
        columns = [column + piece * (width // pieces) for piece in range(pieces)]
        choices = jnp.int32(0)  # A bit for each that has an answer.
        for choice in range(top_k):
            choices |= ptx.as_integer(refs.slot_rows_gmem[first + choice] < len(answers)) << choice

        def add_next(_: Scalar, state: tuple[Scalar, list[Array]]) -> tuple[Scalar, list[Array]]:
            left, totals = state
            slot = first + ptx.count_bits((left ^ (left - 1)) >> 1)  # The lowest.
            row = refs.slot_rows_gmem[slot]
            loads = [
                vectors.load(refs.answers_gmem, row, at, True, last_use=True) for at in columns
            ]
            factor = jnp.float32(1) if weights is None else refs.slot_weights_gmem[slot]
            words = [word for own in loads for word in own]
            return left & (left - 1), vectors.add_scaled(totals, factor, words, True, dtype)

        count, zeros = ptx.count_bits(choices), [jnp.int32(0)] * (grid.columns * pieces)
        _, totals = jax.lax.fori_loop(0, count, add_next, (choices, zeros))

        @ptx.when((token < tokens) & (count >= (0 if clears else 1)))
        def _store() -> None:
            words = vectors.narrow(totals, dtype)
            for piece, at in enumerate(columns):
                own = words[piece * vectors.WORDS : (piece + 1) * vectors.WORDS]
                vectors.store(refs.out_gmem, token, at, True, own)

    slot_weights = None if weights is None else weights.ravel()
    out = jax.ShapeDtypeStruct((tokens, width), dtype)
    refs = _Refs(answers, order.slot_rows.ravel(), None, slot_weights, out)
    return launch("sparse_combine", kernel, grid.ctas, grid.warpgroups, refs).out_gmem


def _find_answer(refs: _Refs, order: Order, slot: Scalar) -> tuple[Scalar, Array]:
    """A slot's row, and whether it has an answer there."""
    if refs.ids_gmem is None:
        row = refs.slot_rows_gmem[slot]
        return row, row < order.slot_rows.size
    return slot, is_routed(refs.ids_gmem[slot], len(order.bounds) - 1)
