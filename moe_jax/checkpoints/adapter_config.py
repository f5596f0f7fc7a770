"""PEFT's adapter_config.json: what is refused, and each module's rank and scale."""

import collections
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from moe_jax.checkpoints.config import Config
from moe_jax.checkpoints.patterns import first_matches

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
PREFIX = "base_model.model."  # Of every tensor's name.
A, B = ".lora_A.weight", ".lora_B.weight"

# With any of these, the update is not scale·B·A.
_VARIANTS = {
    "use_dora": "DoRA",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "BD-LoRA",
    "lora_bias": "a bias on B",
    "alora_invocation_tokens": "activated LoRA",
    "layer_replication": "replicated layers",
    "arrow_config": "Arrow",
    "kasa_config": "KaSA",
    "monteclora_config": "MonteCLoRA",
    "velora_config": "VeLoRA",
}
# The other keys of the form that PEFT gives its variants. They bear on the scale or on training.
_HARMLESS = re.compile(r"use_rslora|(runtime|megatron|loftq|eva|corda|astra|lora_ga)_config")
# The other ways to start an adapter change the base's weights too.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
_ONE_MODULE = re.compile(r"[\w.]*layers\.([0-9]{1,9})\.[\w.]+")
_UPRIGHT_SINCE = (0, 19, 1)


class Size(NamedTuple):
    rank: int
    scale: float


def check_is_plain_lora(config: Config) -> None:
    if config.get("peft_type", str) != "LORA":
        config.refuse("peft_type", "only LORA is supported")
    for key in filter(config.values.get, config.values):
        is_new = re.fullmatch(r"use_\w+|\w+_config", key) and not _HARMLESS.fullmatch(key)
        if key in _VARIANTS or is_new:
            config.refuse(
                key,
                f"{_VARIANTS.get(key, 'that variant')} is not supported, only plain LoRA. Merge it "
                "with PEFT's merge_and_unload, and load the result",
            )
    if config.values.get("init_lora_weights", True) not in _PLAIN_STARTS:
        config.refuse(
            "init_lora_weights",
            "such an adapter is for a base whose weights have been changed. Have PEFT save it with "
            "path_initial_model_for_weight_conversion, or set this to true if the base is that one",
        )


def sizes_of(config: Config, modules: Sequence[str], layer: int) -> list[Size]:
    """Of modules of this layer, by their names in PEFT."""
    config = config.with_defaults({"r": 8, "lora_alpha": 8, "use_rslora": False})
    ranks = [it.count(key) for it, key in _settings(config, "r", "rank_pattern", modules, layer)]
    alphas = _settings(config, "lora_alpha", "alpha_pattern", modules, layer)
    divisor = math.sqrt if config.get("use_rslora", bool) else float
    return [
        Size(rank, section.get(key, float) / divisor(rank))
        for rank, (section, key) in zip(ranks, alphas, strict=True)
    ]


def _settings(
    config: Config, usual: str, key: str, modules: Sequence[str], layer: int
) -> list[tuple[Config, str]]:
    """Where each module's value stands: under the first pattern that ends its name, or `usual`."""
    if key not in config:
        return [(config, usual)] * len(modules)
    section = config.section(key)
    # Some adapters name every module of the model, which would take too long to compile.
    named = {pattern: _ONE_MODULE.fullmatch(pattern) for pattern in section.values}
    patterns = [pattern for pattern, it in named.items() if it is None or int(it[1]) == layer]
    whole = [rf"(.*\.)?({pattern})$" for pattern in patterns]
    found = first_matches(whole, modules, f"of {key} in {config.path}")
    return [(config, usual) if index is None else (section, patterns[index]) for index in found]


def is_targeted(config: Config, parameter: str) -> bool:
    targets = config.get_list("target_parameters", str) if "target_parameters" in config else []
    return any(f".{parameter}".endswith(f".{target}") for target in targets)


def knows_stacks(config: Config) -> bool:
    """Whether the PEFT that wrote it told a stack's inputs from its outputs."""
    numbers = re.findall(r"[0-9]{1,9}", str(config.values.get("peft_version", "")))
    return tuple(map(int, numbers[:3])) >= _UPRIGHT_SINCE


def new_config(modules: Mapping[str, Size], parameters: Mapping[str, Size]) -> dict[str, Any]:
    """For an adapter of these linear modules and stacks, each known by the end of its name."""
    sizes = {**modules, **parameters}
    ((usual, _),) = collections.Counter(sizes.values()).most_common(1)
    others = {re.escape(name): size for name, size in sizes.items() if size != usual}

    def alpha(size: Size) -> float:
        product = size.rank * size.scale
        return round(product) if round(product) / size.rank == size.scale else product

    return {
        "peft_type": "LORA",
        "peft_version": "0.22.0",  # Whose layout this is.
        "inference_mode": True,
        "r": usual.rank,
        "lora_alpha": alpha(usual),
        "rank_pattern": {name: size.rank for name, size in others.items()},
        "alpha_pattern": {name: alpha(size) for name, size in others.items()},
        "target_modules": list(modules),
        "target_parameters": list(parameters),
    }
