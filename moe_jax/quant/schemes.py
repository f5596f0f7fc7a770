"""The table of quantisation schemes, and which values share a scale in each."""

import dataclasses
from typing import Literal

import jax.numpy as jnp
from jax.typing import DTypeLike

BLOCK_SIDE = 128
BLOCK = (BLOCK_SIDE, BLOCK_SIDE)
WHOLE_ROW = -1


@dataclasses.dataclass(frozen=True)
class Scheme:
    """How one scheme stores a matrix.

    Attributes:
        bits: of each code.
        span: what shares one scale.
        operand: the 8-bit type to which activations are rounded; None if weight-only. Where
            `span` is not "group" (w8a8), the codes have this type too.
        group_sizes: those allowed when `span` is "group", the default first.
        codes: what the codes of a group are. Both fp4 formats are e2m1, and differ in their scales.
    """

    bits: int
    span: Literal["tensor", "channel", "block", "group"]
    operand: DTypeLike | None = None
    group_sizes: tuple[int, ...] = ()
    codes: Literal["integer", "mxfp4", "nvfp4"] | None = None

    @property
    def is_packed(self) -> bool:
        """Whether the codes lie as `packing.pack` orders them, and not row by row."""
        return self.span == "group"


_INT4 = Scheme(4, "group", group_sizes=(128, 32, 64, 256, WHOLE_ROW), codes="integer")
_MXFP4 = Scheme(4, "group", group_sizes=(32,), codes="mxfp4")

SCHEMES = {
    "fp8_tensor": Scheme(8, "tensor", jnp.float8_e4m3fn),
    "fp8_channel": Scheme(8, "channel", jnp.float8_e4m3fn),
    "fp8_block": Scheme(8, "block", jnp.float8_e4m3fn),
    "int8_channel": Scheme(8, "channel", jnp.int8),
    "int8_block": Scheme(8, "block", jnp.int8),
    "int8_w8a16": Scheme(8, "group", group_sizes=(WHOLE_ROW, 32, 64, 128, 256), codes="integer"),
    "int4_w4a16": _INT4,
    "mxfp4": _MXFP4,
    "nvfp4": Scheme(4, "group", group_sizes=(16,), codes="nvfp4"),
    "int4_w4a8": dataclasses.replace(_INT4, operand=jnp.float8_e4m3fn),
    "mxfp4_w4a8": dataclasses.replace(_MXFP4, operand=jnp.float8_e4m3fn),
}


def scheme_named(name: str) -> Scheme:
    if name not in SCHEMES:
        raise ValueError(f"Unknown scheme {name!r}. The schemes are {', '.join(SCHEMES)}.")
    return SCHEMES[name]


def is_per_tensor(scheme: str | None) -> bool:
    """Whether a whole matrix shares one scale, and so do all the rows that go into a product."""
    return scheme is not None and SCHEMES[scheme].span == "tensor"


def scale_block(
    scheme: str, matrix_shape: tuple[int, int], group_size: int | None
) -> tuple[int, int]:
    """The rows and columns of an [N, K] matrix that share one scale."""
    rule, (_, columns) = scheme_named(scheme), matrix_shape
    if rule.span != "group":
        if group_size is not None:
            raise ValueError(f"{scheme} has one scale per {rule.span} and takes no group_size.")
        spans = {"tensor": matrix_shape, "channel": (1, columns), "block": BLOCK}
        return spans[rule.span]
    size = rule.group_sizes[0] if group_size is None else group_size
    if size not in rule.group_sizes:
        raise ValueError(
            f"{scheme} takes a group_size in {sorted(rule.group_sizes)}, not {size!r} "
            f"({WHOLE_ROW} means a whole row)."
        )
    return 1, columns if size == WHOLE_ROW else int(size)


def check_extras(scheme: str, *, zero_points: bool, input_scale: bool) -> None:
    """Raise if the scheme has no use for zero points or a static input scale that were given."""
    if zero_points and scheme not in ("int8_w8a16", "int4_w4a16"):
        raise ValueError(f"Only int8_w8a16 and int4_w4a16 have zero points, not {scheme}.")
    if input_scale and scheme != "fp8_tensor":
        raise ValueError(f"Only fp8_tensor has static activation scales, not {scheme}.")
