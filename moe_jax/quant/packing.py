"""Packed codes, in the order in which the tensor cores take their A operand.

A matrix is cut into tiles of 16 rows by 64 columns, stored a column of tiles at a time. In a
tile, lane 4r + c of a warp owns `bits` consecutive words, which hold 16 pairs of neighbours:

    pair 8h + j  =  row r + 8h, columns 8j + 2c and 8j + 2c + 1       (h < 2, j < 8)

A word holds 16/bits pairs, the first of each in its low half and the second at the same place in
its high half. One shift and one mask thus leave a pair where two 16-bit floats will be.
"""

import jax.numpy as jnp
from jaxtyping import Array, Integer, Shaped, UInt8, UInt32

from moe_jax.quant.blocks import cut

TILE = (16, 64)

# From the axes (down, h, r, across, j, c, p) of a matrix to (across, down, r, c, h, j, p).
_MATRIX_AXES = (-7, -6, -5, -4, -3, -2, -1)
_PACKED_AXES = (-6, -3, -5, -7, -2, -4, -1)


def pack(codes: Integer[Array, "... N K"], bits: int) -> UInt32[Array, "... K/64 N/16 32*bits"]:
    """Pack unsigned codes of 4 or 8 bits. Partial tiles are filled with code 0."""
    tiles = cut(codes, TILE)
    *stack, down, _, across, _ = tiles.shape
    split = tiles.reshape(*stack, down, 2, 8, across, 8, 4, 2)
    lanes = jnp.moveaxis(split, _MATRIX_AXES, _PACKED_AXES)
    fields = lanes.reshape(*stack, across, down, 32 * bits, 16 // bits, 2).astype(jnp.uint32)
    return (fields << _shifts(bits, fields.ndim)).sum(axis=(-2, -1), dtype=jnp.uint32)


def unpack(
    words: UInt32[Array, "... K/64 N/16 32*bits"], bits: int, matrix_shape: tuple[int, int]
) -> UInt8[Array, "... N K"]:
    """The codes that `pack` was given."""
    shifted = words[..., None, None] >> _shifts(bits, words.ndim + 2)
    fields = (shifted & (2**bits - 1)).astype(jnp.uint8)
    *stack, across, down, _ = words.shape
    lanes = fields.reshape(*stack, across, down, 8, 4, 2, 8, 2)
    split = jnp.moveaxis(lanes, _PACKED_AXES, _MATRIX_AXES)
    rows, columns = matrix_shape
    return split.reshape(*stack, down * TILE[0], across * TILE[1])[..., :rows, :columns]


def in_packed_order(rows: Shaped[Array, "M K"]) -> Shaped[Array, "M K"]:
    """The columns as an 8-bit wgmma meets 4-bit codes, if each half word gives one register.

    Of every 32, column 8j + 2c + p goes to place 16p + 4c + j.
    """
    return rows.reshape(len(rows), -1, 4, 4, 2).swapaxes(2, 4).reshape(rows.shape)


def _shifts(bits: int, ndim: int) -> UInt32[Array, "... 16/bits 2"]:
    """Where in a word each half of each pair begins."""
    pairs, halves = jnp.arange(0, 16, bits, dtype=jnp.uint32), jnp.array([[0, 16]], jnp.uint32)
    return jnp.expand_dims(pairs[:, None] + halves, range(ndim - 2))
