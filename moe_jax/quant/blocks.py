"""Matrices seen as a grid of blocks, of which the last along each side may be partial."""

import jax.numpy as jnp
from jaxtyping import Array, Shaped


def grid_shape(matrix_shape: tuple[int, ...], block: tuple[int, int]) -> tuple[int, int]:
    """How many blocks go down and across a matrix."""
    (rows, columns), (height, width) = matrix_shape, block
    return -(-rows // height), -(-columns // width)


def pad_to_blocks(matrices: Shaped[Array, "... N K"], block: tuple[int, int]) -> Array:
    """Add zeros below and to the right until every block is whole."""
    edges = [(0, -size % side) for size, side in zip(matrices.shape[-2:], block, strict=True)]
    return jnp.pad(matrices, [(0, 0)] * (matrices.ndim - 2) + edges)


def cut(
    matrices: Shaped[Array, "... N K"], block: tuple[int, int]
) -> Shaped[Array, "... down n across k"]:
    """Give each block its own two axes, padding with zeros."""
    down, across = grid_shape(matrices.shape[-2:], block)
    padded = pad_to_blocks(matrices, block)
    return padded.reshape(*matrices.shape[:-2], down, block[0], across, block[1])


def repeat_blocks(
    grid: Shaped[Array, "... down across"], block: tuple[int, int], matrix_shape: tuple[int, ...]
) -> Shaped[Array, "... N K"]:
    """Repeat each block's value over the whole of its block."""
    (rows, columns), (height, width) = matrix_shape, block
    return grid.repeat(height, axis=-2)[..., :rows, :].repeat(width, axis=-1)[..., :columns]
