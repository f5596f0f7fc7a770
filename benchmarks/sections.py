"""The parts of the whole comparison, and who takes part in each."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from benchmarks.contenders import CUBLAS, SGLANG, TORCH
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
    "cublas": Peer(CUBLAS, ("bf16",), has_backward=False),
    "ragged_dot": Peer(RAGGED_DOT, ("bf16",), has_backward=True),
}


class Section(NamedTuple):
    """A table of cases, with one file of results. `peers` are keys of `PEERS`."""

    shapes: Sequence[Shape] = STANDARD_SHAPES
    tokens: Sequence[int] = STANDARD_TOKENS
    schemes: Sequence[str] = ("bf16",)
    backward: bool = False
    routing: str = "uniform"
    peers: Sequence[str] = ("sglang",)

    def entries(self, peers: Sequence[str] | None = None) -> list[Entry]:
        """Our cases, and those that `peers` can do: by default the section's own peers."""
        axes = map(dict.fromkeys, (self.schemes, self.shapes, self.tokens))
        ours = theirs = [
            Case(shape, count, scheme, self.backward, self.routing)
            for scheme, shape, count in itertools.product(*axes)
        ]
        if peers is None:
            # In int4 SGLang's Triton kernel is behind Marlin, whose stored times are the target.
            peers, theirs = self.peers, [case for case in ours if case.scheme != "int4_w4a16"]
        return [(OURS, case) for case in ours] + [
            (PEERS[key].name, case) for key in peers for case in theirs if PEERS[key].takes(case)
        ]


_EXTREMES = (SHAPES["mixtral"], SHAPES["qwen3-30b"])  # Few large experts, and many small ones.
_SKEWED_TOKENS = (16, 1024, 8192)

SECTIONS = {
    "forward": Section(),
    "backward": Section(tokens=(1024, 8192), backward=True, peers=("torch",)),
    "fp8_block": Section(schemes=("fp8_block",)),
    # Our own fp8_block is the yardstick.
    "int8": Section(schemes=("fp8_block", "int8_channel", "int8_block"), peers=()),
    "int4": Section(schemes=("int4_w4a16",), peers=()),
    "other_schemes": Section(
        (SHAPES["gpt-oss-20b"],),
        (16, 1024, 8192),
        ("fp8_tensor", "fp8_channel", "int8_w8a16", "mxfp4"),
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
