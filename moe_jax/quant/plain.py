"""The way back from the stored layout to the plain one, which `quantized_array` takes."""

import functools
from typing import Any

import jax
from jaxtyping import Array, UInt8

from moe_jax.quant.blocks import pad_to_blocks
from moe_jax.quant.loop import map_stack
from moe_jax.quant.packing import unpack
from moe_jax.quant.schemes import SCHEMES, WHOLE_ROW
from moe_jax.quant.sharding import PLAIN, Sides, Splits, keeping_splits


def plain_sides(scheme: str) -> Sides:
    """Those of plain data. MXFP4's has a last axis for the bytes of a group."""
    return (-3, -2) if SCHEMES[scheme].codes == "mxfp4" else PLAIN


def plain_arguments(
    leaves: dict[str, Array], scheme: str, matrix_shape: tuple[int, int], width: int, splits: Splits
) -> dict[str, Any]:
    """From the leaves, by name, of an array with a scale for every `width` columns."""
    rule = SCHEMES[scheme]
    unit = width if rule.codes == "mxfp4" else 8 // rule.bits
    if matrix_shape[1] % unit:
        raise ValueError(
            f"Unpacked {scheme} rows hold a multiple of {unit} values, and these have "
            f"{matrix_shape[1]}. Use to_dense()."
        )
    arguments = {"scheme": scheme, **_plain_arrays(leaves, scheme, matrix_shape, splits)}
    if rule.is_packed:
        arguments["group_size"] = width if width in rule.group_sizes else WHOLE_ROW
    return arguments


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _plain_arrays(
    leaves: dict[str, Array], scheme: str, matrix_shape: tuple[int, int], splits: Splits
) -> dict[str, Array]:
    rule = SCHEMES[scheme]
    in_bytes = _pairs if rule.bits == 4 else lambda codes: codes

    def one_expert(leaves: dict[str, Array]) -> dict[str, Array]:
        data = leaves["data"]
        data = in_bytes(
            unpack(data, rule.bits, matrix_shape)
            if rule.is_packed
            else data[..., : matrix_shape[1]]
        )
        if rule.codes == "mxfp4":
            data = data.reshape(*data.shape[:-1], -1, 16)
        plain = leaves | {"data": data, "scales": leaves["scales"].mT}
        if "zero_points" in leaves:
            plain["zero_points"] = in_bytes(leaves["zero_points"]).mT
        return plain

    def sides(arrays: dict[str, Array]) -> list[Sides]:
        known = {"data": plain_sides(scheme), "scales": PLAIN, "zero_points": PLAIN}
        return [known.get(name, (None, None)) for name in sorted(arrays)]

    every = functools.partial(map_stack, one_expert) if splits.stack else one_expert
    return keeping_splits(every, leaves, splits, sides)


def _pairs(nibbles: UInt8[Array, "... 2*n"]) -> UInt8[Array, "... n"]:
    even = pad_to_blocks(nibbles, (1, 2))
    return even[..., 0::2] | even[..., 1::2] << 4
