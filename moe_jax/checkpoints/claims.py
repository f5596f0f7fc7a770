"""What all methods share in holding a config's claims against a matrix's tensors."""

import reprlib
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from moe_jax.checkpoints.config import Config
from moe_jax.checkpoints.limits import MAX_SIZE
from moe_jax.checkpoints.matrix import Encoding, Layout, Span, StoredMatrix, ZeroPoints
from moe_jax.quant.schemes import BLOCK, SCHEMES, WHOLE_ROW

FP8_SCHEMES: Mapping[Span, str] = {
    "tensor": "fp8_tensor",
    "channel": "fp8_channel",
    BLOCK: "fp8_block",
}
FP8_SPANS: Sequence[Span] = (*FP8_SCHEMES, (1, 32))  # The last is MXFP8's.

_INTEGER_SCHEMES = {4: "int4_w4a16", 8: "int8_w8a16"}
_GROUPS: Sequence[Span] = (
    "channel",
    *((1, size) for size in SCHEMES["int4_w4a16"].group_sizes if size != WHOLE_ROW),
)


def choice(settings: Config, key: str, *allowed: Any) -> Any:
    """The value of `key`, which must be one of `allowed`. The first is its default.

    A switch that is null is off.
    """
    is_off = key in settings.nulls and isinstance(allowed[0], bool)
    value = False if is_off else settings.values.get(key, allowed[0])
    if value not in allowed:
        refuse(settings, f"{key}={reprlib.repr(value)}")
    return value


def refuse(settings: Config, what: str) -> NoReturn:
    raise ValueError(f"{settings.path} describes quantisation with {what}, which is not supported.")


def span_of(settings: Config, key: str) -> Span:
    """From a group's size, or from a block's two sides."""
    if key == "group_size":
        return "channel" if settings.get(key, int) == WHOLE_ROW else (1, settings.count(key))
    sides = settings.get_list(key, int)
    if len(sides) != 2 or not all(0 < side <= MAX_SIZE for side in sides):
        settings.refuse(key, "it must be a block's rows and columns")
    return sides[0], sides[1]


def fp4(matrix: StoredMatrix, *, fp8_inputs: bool = False) -> Encoding:
    """Two e2m1 codes to a byte. Only NVFP4 has fp8 scales, and one more for the whole matrix."""
    scales = matrix.find("weight_scale")
    is_nvfp4 = scales is not None and matrix.tensors.dtype(scales) == "F8_E4M3"
    scheme = "nvfp4" if is_nvfp4 else "mxfp4_w4a8" if fp8_inputs else "mxfp4"
    return Encoding("fp4", scheme, (1, SCHEMES[scheme].group_sizes[0]))


def packed_bits(matrix: StoredMatrix, layout: Layout) -> int | None:
    """4 or 8, if there are as many int32 words as such codes need."""
    rows, columns = matrix.shape
    for bits in _INTEGER_SCHEMES:
        words = -(-columns * bits // 32)
        if matrix.fits(matrix.codes, (rows, words) if layout == "packed" else (words, rows)):
            return bits
    return None


def integers(
    settings: Config,
    matrix: StoredMatrix,
    layout: Layout,
    claimed: Sequence[Span],
    zero_points: ZeroPoints,
    bits: int | None = None,
) -> Encoding:
    """Weight-only integers in groups. Without `bits`, the words show how wide the codes are."""
    bits = bits or (4 if layout == "awq" else packed_bits(matrix, layout))
    if bits not in _INTEGER_SCHEMES:
        raise ValueError(
            f"{matrix.codes} has shape {matrix.tensors.shape(matrix.codes)}, which is not that of "
            f"a {matrix.shape} matrix of 4-bit or 8-bit codes. Other widths are not supported."
        )
    # A size that we lack comes first: if it fits the scales too, it may be the true one.
    claimed = sorted(claimed, key=lambda span: span in _GROUPS)
    span = matrix.span_of_scales(claimed, _GROUPS) or (*claimed, "channel")[0]
    if span not in _GROUPS:
        refuse(settings, f"integers with {describe(span)}")
    return Encoding(layout, _INTEGER_SCHEMES[bits], matrix.block(span), zero_points)


def describe(span: Span) -> str:
    if isinstance(span, str):
        return f"one scale per {span}"
    return f"group_size={span[1]}" if span[0] == 1 else f"blocks of {span[0]}×{span[1]}"
