"""One matrix of a checkpoint: the tensors that belong to it, and how they encode it."""

import dataclasses
import math
from collections.abc import Iterable
from typing import Literal

import numpy as np

from moe_jax.checkpoints.names import CODE_FIELDS, sibling
from moe_jax.checkpoints.tensors import FLOATS, Tensors
from moe_jax.quant.blocks import grid_shape
from moe_jax.quant.schemes import SCHEMES

Layout = Literal["bytes", "fp4", "packed", "gptq", "gptq_v2", "awq"]
ZeroPoints = Literal["no", "maybe", "yes"]

# What shares a scale: a whole matrix, a row, or a block of (rows, columns).
Span = Literal["tensor", "channel"] | tuple[int, int]

SCALE_FIELDS = ("weight_scale_inv", "weight_scale", "scale", "scales")  # All of them multiply.
INPUT_SCALE_FIELDS = ("input_scale", "activation_scale", "input_global_scale")


@dataclasses.dataclass(frozen=True)
class Encoding:
    """How a quantised matrix is stored.

    Attributes:
        block: the rows and columns that share a scale.
        zero_points: "maybe" if only their values can tell that the matrix is symmetric.
        dequantized: whether it must be held in floats. `scheme` then says only how to decode it.
    """

    layout: Layout
    scheme: str
    block: tuple[int, int]
    zero_points: ZeroPoints = "no"
    static_input: bool = False
    dequantized: bool = False

    @property
    def bits(self) -> int:
        return SCHEMES[self.scheme].bits


@dataclasses.dataclass(frozen=True)
class StoredMatrix:
    """A matrix [N, K], or a stack of them. Its tensors are known by fields, such as "weight_scale".

    Attributes:
        name: what it would be called if it were not quantised.
        count: E if its tensors hold all experts.
        transposed: whether a stack of "weight", and its scales, are [E, inputs, outputs].
    """

    tensors: Tensors
    name: str
    shape: tuple[int, int]
    count: int | None = None
    transposed: bool = False

    @property
    def module(self) -> str:
        return self.name.removesuffix(".weight")

    @property
    def codes(self) -> str:
        """The name of the tensor that holds its codes, or its floats."""
        return self.require(*CODE_FIELDS, "weight")

    @property
    def dtype(self) -> str:
        return self.tensors.dtype(self.codes)

    @property
    def is_float(self) -> bool:
        return self.codes == self.name and self.dtype in FLOATS

    def find(self, *fields: str) -> str | None:
        """The name of the first of these fields that is there."""
        names = (n for field in fields for n in (sibling(self.name, field), f"{self.name}_{field}"))
        return next((name for name in names if name in self.tensors.names), None)

    def require(self, *fields: str) -> str:
        if (name := self.find(*fields)) is None:
            names = " or ".join(dict.fromkeys(sibling(self.name, field) for field in fields))
            raise ValueError(f"The checkpoint lacks {names}.")
        return name

    def block(self, span: Span) -> tuple[int, int]:
        return self.shape if span == "tensor" else (1, self.shape[1]) if span == "channel" else span

    def fits(self, name: str, shape: tuple[int, ...]) -> bool:
        """Whether the tensor holds this shape for each matrix."""
        return self.tensors.fits(name, self._stored_shape(name, shape))

    def span_of_scales(self, claimed: Iterable[Span], usual: Iterable[Span] = ()) -> Span | None:
        """The first span that gives the scales their shape.

        Several spans can when the last block is partial, so one that the config does not claim
        must divide the matrix.
        """
        scales = self.require(*SCALE_FIELDS)
        step = -1 if self.find("qweight") else 1
        whole = [span for span in usual if not np.remainder(self.shape, self.block(span)).any()]
        for span in (*claimed, *whole):
            if self.fits(scales, grid_shape(self.shape, self.block(span))[::step]):
                return span
        return None

    def check(self, name: str, shape: tuple[int, ...], dtypes: tuple[str, ...]) -> None:
        self.tensors.check(name, self._stored_shape(name, shape), dtypes)

    def view(self, name: str, shape: tuple[int, ...], expert: int) -> np.ndarray:
        """One matrix's part of a tensor that has passed `check`."""
        stored = self._stored_shape(name, shape)
        array = self.tensors.view(name, stored, (self.tensors.dtype(name),))
        if len(stored) > len(shape):
            array = array[expert, ...]
        return array.T if self._is_transposed else array

    @property
    def _is_transposed(self) -> bool:
        return self.transposed and self.codes == self.name

    def _stored_shape(self, name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
        shape = shape[::-1] if self._is_transposed else shape
        is_shared = math.prod(shape) == math.prod(self.tensors.shape(name)) == 1  # By all experts.
        return shape if self.count is None or is_shared else (self.count, *shape)
