"""The tilings that SGLang is timed with: the one it ships, and a sweep of others."""

from __future__ import annotations

import json
import sys
from pathlib import Path
from typing import Any, NamedTuple

import triton

from benchmarks.peers.sglang.weights import block_shape
from benchmarks.peers.sglang.wheel import CONFIG_DIR, TUNING
from moe_jax.bench.cases import Case

_TUNED_DEVICES = {"H100": "NVIDIA_H100_80GB_HBM3", "H200": "NVIDIA_H200"}
_CONFIG_DTYPES = {"bf16": None, "fp8_block": "fp8_w8a8", "int4_w4a16": "int4_w4a16"}


class Tiling(NamedTuple):
    block_m: int
    block_n: int
    block_k: int
    group_m: int
    warps: int
    stages: int
    tma: bool = False

    @classmethod
    def from_sglang(cls, config: dict[str, Any]) -> Tiling:
        m, n, k = (config[f"BLOCK_SIZE_{axis}"] for axis in "MNK")
        warps, stages = config.get("num_warps", 4), config.get("num_stages", 3)
        return cls(m, n, k, config["GROUP_SIZE_M"], warps, stages, config.get("USE_TMA", False))

    def to_sglang(self) -> dict[str, int]:
        return {
            "BLOCK_SIZE_M": self.block_m,
            "BLOCK_SIZE_N": self.block_n,
            "BLOCK_SIZE_K": self.block_k,
            "GROUP_SIZE_M": self.group_m,
            "num_warps": self.warps,
            "num_stages": self.stages,
        }

    def __str__(self) -> str:
        tile = f"{self.block_m}x{self.block_n}x{self.block_k}"
        return f"{tile} g{self.group_m} w{self.warps} s{self.stages}" + " tma" * self.tma


class Config(NamedTuple):
    source: str
    up: Tiling
    down: Tiling

    def __str__(self) -> str:
        down = "" if self.down == self.up else f", down {self.down}"
        return f"{self.source}: {self.up}{down}"


# Scheme -> tilings for up to 12, up to 96, and more rows per expert on average.
_SWEEP = {
    "bf16": (
        (
            Tiling(16, 32, 256, 1, 4, 4),
            Tiling(16, 64, 64, 1, 4, 5),
            Tiling(16, 64, 128, 1, 4, 4),
            Tiling(16, 64, 256, 1, 4, 3),
            Tiling(16, 128, 128, 1, 4, 3),
            Tiling(16, 128, 128, 1, 8, 5),
        ),
        (
            Tiling(32, 128, 128, 1, 4, 3),
            Tiling(64, 64, 128, 1, 4, 3),
            Tiling(64, 128, 64, 1, 4, 3),
            Tiling(64, 128, 128, 1, 8, 4),
            Tiling(128, 128, 64, 1, 8, 3),
            Tiling(128, 256, 64, 1, 8, 4, tma=True),
        ),
        (
            Tiling(64, 256, 64, 8, 4, 4, tma=True),
            Tiling(128, 128, 64, 8, 8, 3),
            Tiling(128, 128, 64, 8, 4, 3, tma=True),
            Tiling(128, 256, 64, 16, 8, 4),
            Tiling(128, 256, 64, 1, 8, 4, tma=True),
            Tiling(128, 256, 64, 16, 8, 4, tma=True),
        ),
    ),
    "fp8_block": (
        (
            Tiling(16, 32, 128, 1, 4, 5),
            Tiling(16, 64, 128, 1, 4, 3),
            Tiling(16, 64, 128, 1, 4, 5),
            Tiling(16, 128, 128, 1, 4, 3),
            Tiling(16, 128, 128, 1, 4, 5),
            Tiling(64, 64, 128, 1, 4, 4),
        ),
        (
            Tiling(32, 64, 128, 1, 4, 4),
            Tiling(32, 128, 128, 1, 4, 3),
            Tiling(64, 64, 128, 1, 4, 4),
            Tiling(64, 128, 128, 1, 4, 3),
            Tiling(64, 128, 128, 1, 4, 4, tma=True),
            Tiling(128, 128, 128, 1, 8, 4),
        ),
        (
            Tiling(64, 128, 128, 16, 4, 3),
            Tiling(64, 128, 128, 16, 4, 4),
            Tiling(64, 128, 128, 1, 4, 3, tma=True),
            Tiling(64, 128, 128, 32, 4, 3, tma=True),
            Tiling(64, 128, 128, 16, 4, 4, tma=True),
            Tiling(128, 128, 128, 16, 8, 4, tma=True),
        ),
    ),
    "int4_w4a16": (
        (
            Tiling(16, 16, 128, 1, 2, 3),
            Tiling(16, 32, 64, 1, 2, 4),
            Tiling(16, 32, 128, 1, 4, 3),
            Tiling(16, 64, 64, 1, 4, 3),
            Tiling(16, 64, 32, 1, 2, 4),
            Tiling(16, 32, 64, 1, 4, 5),
        ),
        (
            Tiling(32, 64, 64, 1, 4, 3),
            Tiling(32, 128, 32, 1, 4, 3),
            Tiling(64, 32, 64, 1, 4, 3),
            Tiling(64, 64, 64, 1, 4, 3),
            Tiling(64, 64, 32, 1, 4, 4),
            Tiling(128, 64, 32, 1, 4, 4),
        ),
        (
            Tiling(128, 64, 32, 8, 4, 4),
            Tiling(128, 32, 64, 8, 4, 3),
            Tiling(128, 128, 32, 8, 8, 3),
            Tiling(256, 64, 32, 8, 8, 4),
            Tiling(256, 64, 64, 8, 8, 3),
            Tiling(256, 128, 32, 8, 8, 3),
        ),
    ),
}


def _tuned_tiling(path: Path, tokens: int) -> Tiling:
    table = json.loads(path.read_text())
    return Tiling.from_sglang(table[min(table, key=lambda size: abs(int(size) - tokens))])


def shipped_config(root: Path, case: Case) -> Config:
    """SGLang's choice: tuned for this Triton version, else for the newest, else its default."""
    shape, dtype = case.shape, _CONFIG_DTYPES[case.scheme]
    block = block_shape(case.scheme)
    width = shape.intermediate // 2 if case.scheme == "int4_w4a16" else shape.intermediate
    suffix = f",dtype={dtype}" if dtype else ""
    suffix += f",block_shape={block}" if case.scheme == "fp8_block" else ""

    def preference(folder: Path) -> tuple[bool, list[int]]:
        version = folder.name.split("_")[1:]
        return ".".join(version) == triton.__version__, [int(part) for part in version]

    folders = sorted((root / CONFIG_DIR).glob("triton_*"), key=preference, reverse=True)
    for label, device in _TUNED_DEVICES.items():
        stem = f"E={shape.experts},N={width},device_name={device}{suffix}"
        for folder in folders:
            up_file, down_file = folder / f"{stem}.json", folder / f"{stem}_down.json"
            if up_file.exists():
                up = _tuned_tiling(up_file, case.tokens)
                down = up._replace(tma=False)
                if down_file.exists():
                    down = _tuned_tiling(down_file, case.tokens)._replace(block_m=up.block_m)
                return Config(f"{label} {folder.name}", up, down)
    default = sys.modules[TUNING].get_default_config(
        case.tokens, shape.experts, width, shape.hidden, shape.top_k, dtype, False, block
    )
    return Config("default", Tiling.from_sglang(default), Tiling.from_sglang(default))


def candidate_configs(root: Path, case: Case) -> list[Config]:
    shipped = shipped_config(root, case)
    rows = case.tokens * case.shape.top_k / case.shape.experts
    tilings = _SWEEP[case.scheme][(rows > 12) + (rows > 96)]
    others = [tiling for tiling in tilings if not tiling == shipped.up == shipped.down]
    return [shipped, *(Config("sweep", tiling, tiling) for tiling in others)]
