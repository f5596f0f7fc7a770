"""The k largest of the values that a warp holds, a few to each lane.

Values are compared as integer keys, which a warp can reduce in one instruction. Each lane sorts
its own keys, and then the lanes merge their queues for k rounds. Only keys are moved, as dragging
indices along would triple the work: where a winner came from is looked up once, at the end.
"""

from collections.abc import Iterator, Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax

from moe_jax.backends.mosaic.primitives.ptx import Scalar, as_integer
from moe_jax.backends.mosaic.primitives.warp import Real, Warp, from_bits, to_bits
from moe_jax.routing.selection import ordered

ABSENT = np.int32(-(2**31))  # Below the key of any float.
MOST_KEYS = 32  # For each lane.
_LAST = np.int32(2**31 - 1)


def to_key(value: Real) -> Scalar:
    """An integer that ranks as `choose` ranks the value. Both zeros give the same one."""
    return _mirror_negatives(to_bits(ordered(value)))


def from_key(key: Scalar) -> Real:
    return from_bits(_mirror_negatives(key))


def descending(keys: Sequence[Scalar]) -> list[Scalar]:
    """One lane's keys, largest first."""
    keys = list(keys)
    for i, j in _sorting_network(len(keys)):
        keys[i], keys[j] = lax.max(keys[i], keys[j]), lax.min(keys[i], keys[j])
    return keys


def winner(warp: Warp, key: Scalar, tag: Scalar) -> tuple[Scalar, Scalar]:
    """The largest key of any lane, and the lowest tag among the lanes that have it."""
    best = warp.max(key)
    return best, warp.min(lax.select(key == best, tag, _LAST))


def top_k(
    warp: Warp, keys: Sequence[Scalar], queue: Sequence[Scalar], k: int
) -> tuple[Scalar, Scalar]:
    """In lane i < k: the lane that has the i-th largest key, and where among its `keys` it is.

    Ties go to the lower lane, then to the lower place. A lane's `queue` is its keys in descending
    order, or all ABSENT if it takes no part. The lanes from k on get some lane and place.
    """
    key, tag = _merge(warp, queue, k)
    owner, taken = lax.div(tag, np.int32(MOST_KEYS)), tag & (MOST_KEYS - 1)
    return owner, _place_of(key, taken, [warp.shuffle(own, owner) for own in keys])


def _merge(warp: Warp, queue: Sequence[Scalar], k: int) -> tuple[Scalar, Scalar]:
    """Lane i gets the i-th winner. Its tag counts the lane, and the keys that left it before."""
    tag = warp.lane * MOST_KEYS
    for choice in range(k):
        best = winner(warp, queue[0], tag)
        if choice == 0:
            kept = best
        else:
            is_mine = warp.lane == choice
            kept = lax.select(is_mine, best[0], kept[0]), lax.select(is_mine, best[1], kept[1])
        won = tag == best[1]
        tag += as_integer(won)
        moves = zip(queue[: k - 1 - choice], [*queue[1:], jnp.asarray(ABSENT)], strict=False)
        queue = [lax.select(won, behind, here) for here, behind in moves]
    return kept


def _place_of(key: Scalar, taken: Scalar, keys: Sequence[Scalar]) -> Scalar:
    """Where `key` is in `keys`, given that a stable sort puts `taken` of them before it."""
    equals_to_pass = taken - sum(as_integer(other > key) for other in keys)
    place = jnp.int32(0)
    for other in keys[:-1]:
        equals_to_pass -= as_integer(other == key)
        place += as_integer(equals_to_pass >= 0)
    return place


def _mirror_negatives(bits: Scalar) -> Scalar:
    """From sign and magnitude to two's complement, or back."""
    return lax.select(bits < 0, ABSENT - bits, bits)


def _sorting_network(size: int) -> Iterator[tuple[int, int]]:
    """The comparisons of Batcher's odd-even merge sort."""
    for level in range((size - 1).bit_length()):
        run = 2**level
        for distance in (run >> step for step in range(level + 1)):
            for start in range(distance % run, size - distance, 2 * distance):
                for i in range(start, min(start + distance, size - distance)):
                    if i // (2 * run) == (i + distance) // (2 * run):
                        yield i, i + distance
