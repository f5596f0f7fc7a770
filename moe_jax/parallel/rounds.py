"""Summing a function over a number of rounds that is known only at run time.

Reverse mode rejects such a loop, and a `scan` over the most rounds there could be would save the
activations of each. So the first round, usually the only one, keeps its activations as any other
code does, and the backward pass runs the later rounds again, one at a time.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_derivatives import custom_vjp_primal_tree_values
from jaxtyping import Array, Bool, PyTree


class Turn(NamedTuple):
    """The work of one round, and what is left after it. Both are integers."""

    now: PyTree
    left: PyTree
    has_more: Bool[Array, ""]


Round = Callable[[PyTree, PyTree], Array]
Take = Callable[[PyTree], Turn]


def sum_rounds(one_round: Round, take: Take, first: Turn, inputs: PyTree) -> Array:
    """Σ `one_round(turn.now, inputs)` over the first turn, and each next one: `take(turn.left)`.

    Neither function may close over traced arrays.
    """
    leaves, structure = jax.tree.flatten(inputs)
    rebuild = functools.partial(jax.tree.unflatten, structure)
    return _sum(lambda now, flat: one_round(now, rebuild(flat)), take, first, leaves)


@jax.tree_util.register_static
class _Wanted(tuple[int, ...]):
    """The positions of the leaves whose gradients were asked for."""


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _sum(one_round: Round, take: Take, first: Turn, leaves: list[Array]) -> Array:
    return _add_later(lambda now: one_round(now, leaves), take, first, one_round(first.now, leaves))


def _forward(one_round: Round, take: Take, first: Any, leaves: Any) -> tuple[Array, Any]:
    wanted = _Wanted(position for position, leaf in enumerate(leaves) if leaf.perturbed)
    first, leaves = custom_vjp_primal_tree_values((first, leaves))
    y, pull_back = _vjp(one_round, first.now, leaves, wanted)
    total = _add_later(lambda now: one_round(now, leaves), take, first, y)
    return total, (pull_back, first._replace(now=None), leaves, wanted)


def _backward(one_round: Round, take: Take, saved: Any, dy: Array) -> tuple[None, list[Any]]:
    pull_back, first, leaves, wanted = saved

    def gradients(now: PyTree) -> PyTree:
        return _vjp(one_round, now, leaves, wanted)[1](dy)

    (grads,) = _add_later(gradients, take, first, pull_back(dy))
    return None, [grads.get(position) for position in range(len(leaves))]


_sum.defvjp(_forward, _backward, symbolic_zeros=True)


def _vjp(one_round: Round, now: PyTree, leaves: list[Array], wanted: _Wanted) -> tuple[Array, Any]:
    def with_leaves(chosen: dict[int, Array]) -> Array:
        return one_round(now, [chosen.get(i, leaf) for i, leaf in enumerate(leaves)])

    return jax.vjp(with_leaves, {position: leaves[position] for position in wanted})


def _add_later(term: Callable[[PyTree], PyTree], take: Take, first: Turn, total: PyTree) -> PyTree:
    def add(state: tuple[Any, ...]) -> tuple[Any, ...]:
        _, left, total = state
        turn = take(left)
        return turn.has_more, turn.left, jax.tree.map(jnp.add, total, term(turn.now))

    return jax.lax.while_loop(lambda state: state[0], add, (first.has_more, first.left, total))[2]
