"""What is measured: a layer's shape, a batch size, and the least work they call for."""

import dataclasses
import re
from typing import NamedTuple

from moe_jax.quant.schemes import SCHEMES

DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}

# The largest relative L2 error that may be timed. fp32 leaves room for a GPU's tf32 products.
TOLERANCE = {"bf16": 2e-2, "fp16": 5e-3, "fp32": 5e-3} | {
    name: 1e-2 if scheme.operand is None else 3e-2 for name, scheme in SCHEMES.items()
}

# Far above any model's sizes. What is within them may still not fit the device.
MAX_TOKENS = 2**24
MAX_CASES = 4096
_MAX_SIZE = 2**20  # Of H, I and E.
_MAX_NUMBERS = 2**37  # In the weights, and in the tokens' rows: 256 GiB of bf16.
_MAX_LOGITS = 2**28  # The host draws and sorts them.


class Shape(NamedTuple):
    """A SwiGLU layer: H, I, E and k."""

    name: str
    hidden: int
    intermediate: int
    experts: int
    top_k: int

    @property
    def sizes(self) -> str:
        return f"H={self.hidden} I={self.intermediate} E={self.experts} k={self.top_k}"


STANDARD_SHAPES = (
    Shape("mixtral", 4096, 14336, 8, 2),
    Shape("qwen3-30b", 2048, 768, 128, 8),
    Shape("deepseek-v3-ep8", 7168, 2048, 32, 8),  # The experts of one rank in eight.
    Shape("olmoe", 2048, 1024, 64, 8),
    Shape("gpt-oss-20b", 2880, 2880, 32, 4),
)
STANDARD_TOKENS = (1, 16, 128, 1024, 8192)
OTHER_SHAPES = (
    Shape("qwen3-next", 2048, 512, 512, 10),
    Shape("deepseek-v2-lite", 2048, 1408, 64, 6),
    Shape("qwen3-235b", 4096, 1536, 128, 8),
    Shape("granite", 1024, 512, 32, 8),
)
SHAPES = {shape.name: shape for shape in (*STANDARD_SHAPES, *OTHER_SHAPES)}


def parse_shape(text: str) -> Shape:
    """The shape with this name, or the one spelled HxIxExk."""
    if text in SHAPES:
        return SHAPES[text]
    if not re.fullmatch(r"[1-9][0-9]{0,99}(x[1-9][0-9]{0,99}){3}", text):
        raise ValueError(
            f"Unknown shape {text!r}. Give four positive sizes as HxIxExk, like 2048x768x128x8, "
            f"or one of: {', '.join(SHAPES)}."
        )
    shape = Shape(text, *map(int, text.split("x")))
    if shape.top_k > shape.experts:
        raise ValueError(f"{text} chooses k={shape.top_k} of only E={shape.experts} experts.")
    if max(shape[1:]) > _MAX_SIZE:
        raise ValueError(f"{text} has a size above the limit of {_MAX_SIZE:,}.")
    return shape


def check_size(shape: Shape, tokens: int) -> None:
    _, hidden, inner, count, top_k = shape
    for formula, size, limit in (
        ("3·E·H·I", 3 * count * hidden * inner, _MAX_NUMBERS),
        ("T·k·(H + I)", tokens * top_k * (hidden + inner), _MAX_NUMBERS),
        ("T·E", tokens * count, _MAX_LOGITS),
    ):
        if size > limit:
            case = f"T={tokens} {shape.sizes}"
            raise ValueError(f"{case} makes {formula} = {size:,}, above the limit of {limit:,}.")


@dataclasses.dataclass(frozen=True)
class Case:
    """One cell of a benchmark's table.

    Attributes:
        scheme: a key of `DTYPES`, or a quantisation scheme, whose x and y are bf16.
        backward: whether the gradients of x, the routing weights, w13 and w2 are timed too.
            Quantised experts have none.
        routing: "uniform", "skewed", or the path of a model's recorded choices.
    """

    shape: Shape
    tokens: int
    scheme: str = "bf16"
    backward: bool = False
    routing: str = "uniform"

    @property
    def is_quantized(self) -> bool:
        return self.scheme in SCHEMES

    @property
    def dtype(self) -> str:
        """Of the activations, as a key of `DTYPES`."""
        return "bf16" if self.is_quantized else self.scheme

    @property
    def passes(self) -> str:
        return "forward and backward" if self.backward else "forward"

    @property
    def slots(self) -> int:
        return self.tokens * self.shape.top_k

    @property
    def flops(self) -> int:
        """The useful work of the matrix products: no padding and no recomputation."""
        forward = 6 * self.slots * self.shape.hidden * self.shape.intermediate
        if not self.backward:
            return forward
        return forward * (2 if self.is_quantized else 3)

    @property
    def rotations(self) -> int:
        """How many inputs to cycle through: more when small, so that no expert stays in L2."""
        return 16 if self.tokens <= 128 else 4

    def __str__(self) -> str:
        notes = [self.scheme] * self.is_quantized + ["backward"] * self.backward
        notes += [self.routing] * (self.routing != "uniform")
        return ", ".join([self.shape.name, *notes, f"T={self.tokens}"])
