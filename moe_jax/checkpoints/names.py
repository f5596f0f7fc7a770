"""What a layer's tensors are called on disk."""

import re
from collections.abc import Collection, Iterable, Mapping

from moe_jax.checkpoints.spec import LayerSpec

# Each entry of `MoE`'s state, and the ways it is spelled within a block: by the models' makers,
# and by transformers when it saves in its own form. "{e}" means one tensor per expert, and two
# names are the gate and the up half.
_SPELLINGS: Mapping[str, tuple[str, ...]] = {
    "router": ("gate.weight", "router.weight", "router.layer.weight"),
    "router_bias": ("router.bias",),
    "selection_bias": ("gate.e_score_correction_bias", "e_score_correction_bias", "gate.bias"),
    "hash_table": ("gate.tid2eid",),
    "w13": (
        "experts.{e}.gate_proj.weight experts.{e}.up_proj.weight",
        "experts.{e}.w1.weight experts.{e}.w3.weight",
        "experts.{e}.gate_up_proj.weight",
        "experts.gate_proj experts.up_proj",
        "experts.gate_up_proj",
        "input_linear.weight",
    ),
    "w2": (
        "experts.{e}.down_proj.weight",
        "experts.{e}.w2.weight",
        "experts.down_proj",
        "output_linear.weight",
    ),
    "b13": ("experts.gate_up_proj_bias",),
    "b2": ("experts.down_proj_bias",),
    "shared_w13": (
        "shared_experts.gate_proj.weight shared_experts.up_proj.weight",
        "shared_expert.gate_proj.weight shared_expert.up_proj.weight",
        "shared_experts.w1.weight shared_experts.w3.weight",
    ),
    "shared_w2": (
        "shared_experts.down_proj.weight",
        "shared_expert.down_proj.weight",
        "shared_experts.w2.weight",
    ),
    "shared_gate": ("shared_expert_gate.weight",),
}
_UNGATED_SPELLINGS = {
    **_SPELLINGS,
    "w13": ("experts.{e}.up_proj.weight", "experts.up_proj"),
    "shared_w13": ("shared_experts.up_proj.weight",),
}

# The wrappers are listed so that a vision tower's or a draft model's layers never match.
_BLOCK = (
    r"(?:(?:model|language_model|backbone)\.)*layers\.{layer}\."
    r"(?:mlp|block_sparse_moe|feed_forward|ffn|mixer)\."
)

# What a quantised checkpoint may store in place of a matrix's "weight".
CODE_FIELDS = ("weight_packed", "qweight", "blocks")


def sibling(name: str, field: str) -> str:
    """The name of a tensor that belongs to the matrix `name`, such as its "weight_scale".

    A stack of experts is not called "weight", so there the field is joined on without that word.
    """
    if name.endswith(".weight"):
        return name.removesuffix("weight") + field
    return name if field == "weight" else f"{name}_{field.removeprefix('weight_')}"


def float_names(names: Collection[str]) -> set[str]:
    """The names, with each quantised matrix's codes called as the matrix would be in floats."""
    codes = re.compile(r"\.(?:weight_packed|qweight)$")
    return {codes.sub(".weight", name).removesuffix("_blocks") for name in names}


def block_prefix(names: Collection[str], layer: int) -> str:
    """What the names of this layer's MoE tensors start with."""
    block = re.compile(_BLOCK.format(layer=layer))
    prefixes = sorted({match[0] for match in map(block.match, names) if match})
    if not prefixes:
        raise ValueError(
            f"The checkpoint has no MoE tensors for layer {layer}, such as "
            f"model.layers.{layer}.mlp.gate.weight. It has: {listed(names)}."
        )
    if len(prefixes) > 1:
        raise ValueError(f"Layer {layer} is stored more than once: {listed(prefixes)}.")
    return prefixes[0]


def find_entry(entry: str, prefix: str, names: Collection[str], spec: LayerSpec) -> list[str]:
    """The patterns under which `entry` is stored. Raises if any of its tensors is missing."""
    spellings = (_SPELLINGS if spec.activation.gated else _UNGATED_SPELLINGS)[entry]
    candidates = [[prefix + part for part in spelling.split()] for spelling in spellings]

    def present(patterns: list[str]) -> int:
        return sum(name in names for name in expand(patterns, spec.num_experts))

    best = max(candidates, key=present)
    if not present(best):
        others = f" (or {', '.join(patterns[0] for patterns in candidates[1:])})"
        raise ValueError(f"The checkpoint lacks {best[0]}{others if len(candidates) > 1 else ''}.")
    if missing := [name for name in expand(best, spec.num_experts) if name not in names]:
        raise ValueError(f"The checkpoint lacks {listed(missing)}.")
    return best


def is_per_expert(pattern: str) -> bool:
    return "{e}" in pattern


def expand(patterns: Iterable[str], num_experts: int) -> list[str]:
    """The names that the patterns stand for, experts in numerical order."""
    return [
        pattern.format(e=e)
        for pattern in patterns
        for e in range(num_experts if is_per_expert(pattern) else 1)
    ]


def listed(names: Collection[str], at_most: int = 4) -> str:
    shown = ", ".join(list(names)[:at_most]) or "nothing"
    return shown if len(names) <= at_most else f"{shown} and {len(names) - at_most} more"
