"""Ping-pong: two consumers take turns to issue wgmmas, so one does arithmetic meanwhile.

Left alone they fall into step, and the tensor cores idle while both do arithmetic. Each waits on
a named barrier of its own, at which the other arrives. The order matters only for speed, so the
interpreter goes without it.

A consumer's `rank` is 0 if it goes first, 1 if second, and -1 if it works alone.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from moe_jax.backends.mosaic.primitives import ptx
from moe_jax.backends.mosaic.primitives.ptx import Scalar
from moe_jax.compat import interpreting

_FIRST_BARRIER = 8  # Mosaic uses one for each warpgroup, from 1.
_BOTH = 2 * ptx.WARPGROUP  # The threads that meet at one.


@contextlib.contextmanager
def in_turn(rank: Scalar, is_first_turn: Any) -> Iterator[None]:
    """Issue wgmmas only once the other consumer has issued the ones before."""
    _await_turn(rank, (rank == 1) | ((rank == 0) & ~is_first_turn))
    yield
    if not interpreting():
        text = f"{{ .reg .pred p; setp.ge.s32 p, $0, 0; @p bar.arrive $1, {_BOTH}; }}"
        ptx.asm(text, rank, _FIRST_BARRIER + 1 - rank)


def end_turns(rank: Scalar) -> None:
    """The first consumer uses up the turn that the second passed on after its last."""
    _await_turn(rank, rank == 0)


def pin_arithmetic(zero: Scalar) -> None:
    """Keep ptxas from sinking earlier arithmetic below this point. It must not know `zero` is 0."""
    _branch(zero, "pmevent 0;")


def _await_turn(rank: Scalar, condition: Any) -> None:
    _branch(condition, f"bar.sync $1, {_BOTH};", _FIRST_BARRIER + rank)


def _branch(condition: Any, text: str, *operands: Scalar) -> None:
    """Run `text` if `condition`. ptxas moves arithmetic past a predicate, but not past this."""
    if not interpreting():
        jump = "to: .branchtargets after, body; brx.idx.uni $0, to;"
        ptx.asm(f"{{ {jump} body: {text} after: }}", condition, *operands)
