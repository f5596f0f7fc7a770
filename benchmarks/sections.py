"""The parts of the whole comparison, and who takes part in each."""

import importlib.util
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from benchmarks.contenders import CUBLAS, HUMMING, SGLANG, TORCH
from moe_jax.bench.cases import OTHER_SHAPES, SHAPES, STANDARD_SHAPES, STANDARD_TOKENS, Case, Shape
from moe_jax.bench.layer import RAGGED_DOT
from moe_jax.bench.results import OURS
from moe_jax.quant.schemes import BLOCK_SIDE

Entry = tuple[str, Case]  # A contender's name, and what it is to time.


class Peer(NamedTuple):
    name: str
    schemes: tuple[str, ...]
    has_backward: bool

    def takes(self, case: Case) -> bool:
        is_tiled = case.shape.hidden % BLOCK_SIDE == case.shape.intermediate % BLOCK_SIDE == 0
        has_scheme = case.scheme in self.schemes and (is_tiled or not case.is_quantized)
        return has_scheme and (self.has_backward or not case.backward)


PEERS = {
    "sglang": Peer(SGLANG, ("bf16", "fp8_block", "int4_w4a16"), has_backward=False),
    "torch": Peer(TORCH, ("bf16",), has_backward=True),
    "humming": Peer(
        HUMMING, ("fp8_block", "int4_w4a16", "mxfp4_w4a8", "nvfp4"), has_backward=False
    ),
    "cublas": Peer(CUBLAS, ("bf16",), has_backward=False),
    "ragged_dot": Peer(RAGGED_DOT, ("bf16",), has_backward=True),
}


def has_humming() -> bool:
    return importlib.util.find_spec("humming") is not None


def _runs_unasked(key: str, case: Case) -> bool:
    """Otherwise its stored times stand in. SGLang's int4 is far behind the others'."""
    return has_humming() if key == "humming" else (key, case.scheme) != ("sglang", "int4_w4a16")


class Section(NamedTuple):
    """A table of cases, with one file of results. `peers` are keys of `PEERS`."""

    shapes: Sequence[Shape] = STANDARD_SHAPES
    tokens: Sequence[int] = STANDARD_TOKENS
    schemes: Sequence[str] = ("bf16",)
    backward: bool = False
    routing: str = "uniform"
    peers: Sequence[str] = ("sglang", "humming")

    def entries(self, peers: Sequence[str] | None = None) -> list[Entry]:
        """Our cases, and those that `peers` can do: by default the section's own peers."""
        axes = map(dict.fromkeys, (self.schemes, self.shapes, self.tokens))
        ours = [
            Case(shape, count, scheme, self.backward, self.routing)
            for scheme, shape, count in itertools.product(*axes)
        ]
        return [(OURS, case) for case in ours] + [
            (PEERS[key].name, case)
            for key in (self.peers if peers is None else peers)
            for case in ours
            if PEERS[key].takes(case) and (peers is not None or _runs_unasked(key, case))
        ]


_EXTREMES = (SHAPES["mixtral"], SHAPES["qwen3-30b"])  # Few large experts, and many small ones.
_SKEWED_TOKENS = (16, 1024, 8192)

SECTIONS = {
    "forward": Section(),
    "backward": Section(tokens=(1024, 8192), backward=True, peers=("torch",)),
    "fp8_block": Section(schemes=("fp8_block",)),
    # Our own fp8_block is the yardstick.
    "int8": Section(schemes=("fp8_block", "int8_channel", "int8_block"), peers=()),
    "int4": Section(schemes=("int4_w4a16",)),
    "fp4": Section(schemes=("mxfp4_w4a8", "nvfp4")),
    "other_schemes": Section(
        (SHAPES["gpt-oss-20b"],),
        (16, 1024, 8192),
        ("fp8_tensor", "fp8_channel", "int8_w8a16", "mxfp4", "int4_w4a8"),
        peers=(),
    ),
    "shapes": Section(OTHER_SHAPES),
    "tokens": Section((*_EXTREMES, SHAPES["gpt-oss-20b"]), (3, 48, 300, 3000, 32768)),
    "skewed": Section(_EXTREMES, _SKEWED_TOKENS, routing="skewed"),
    "recorded": Section(
        (SHAPES["granite"],), _SKEWED_TOKENS, routing="benchmarks/data/granite_routing.npz"
    ),
    "scaling": Section(_EXTREMES, (8192, 81920), peers=()),
}
