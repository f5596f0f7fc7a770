"""Summing a function over a number of rounds that is known only at run time.

Reverse mode rejects such a loop, and a `scan` over the most rounds there could be would save the
activations of each. So the first round, usually the only one, keeps its activations as any other
code does, and the backward pass runs the later rounds again, one at a time.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import custom_vjp_primal_tree_values
from jaxtyping import Array, Int, PyTree

Round = Callable[[Int[Array, ""], PyTree], Array]


def sum_rounds(one_round: Round, count: Int[Array, ""], inputs: PyTree) -> Array:
    """Σ `one_round(i, inputs)` for i below `count`, and at least for 0.

    `one_round` must not close over traced arrays.
    """
    leaves, structure = jax.tree.flatten(inputs)
    return _sum(lambda i, flat: one_round(i, jax.tree.unflatten(structure, flat)), count, leaves)


@jax.tree_util.register_static
class _Wanted(tuple[int, ...]):
    """The positions of the leaves whose gradients were asked for."""


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _sum(one_round: Round, count: Array, leaves: list[Array]) -> Array:
    return _add_later(lambda i: one_round(i, leaves), count, one_round(jnp.int32(0), leaves))


def _forward(one_round: Round, count: Any, leaves: Any) -> tuple[Array, Any]:
    wanted = _Wanted(position for position, leaf in enumerate(leaves) if leaf.perturbed)
    count, leaves = custom_vjp_primal_tree_values((count, leaves))
    first, pull_back = _vjp(one_round, jnp.int32(0), leaves, wanted)
    total = _add_later(lambda i: one_round(i, leaves), count, first)
    return total, (pull_back, count, leaves, wanted)


def _backward(one_round: Round, saved: Any, dy: Array) -> tuple[None, list[Array | None]]:
    pull_back, count, leaves, wanted = saved
    (grads,) = _add_later(lambda i: _vjp(one_round, i, leaves, wanted)[1](dy), count, pull_back(dy))
    return None, [grads.get(position) for position in range(len(leaves))]


_sum.defvjp(_forward, _backward, symbolic_zeros=True)


def _vjp(one_round: Round, index: Array, leaves: list[Array], wanted: _Wanted) -> tuple[Array, Any]:
    def with_leaves(chosen: dict[int, Array]) -> Array:
        return one_round(index, [chosen.get(i, leaf) for i, leaf in enumerate(leaves)])

    return jax.vjp(with_leaves, {position: leaves[position] for position in wanted})


def _add_later(term: Callable[[Array], PyTree], count: Array, first: PyTree) -> PyTree:
    def add(index: Array, total: PyTree) -> PyTree:
        return jax.tree.map(jnp.add, total, term(index))

    return jax.lax.fori_loop(jnp.int32(1), count, add, first)
