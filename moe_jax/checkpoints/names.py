"""What a layer's tensors are called on disk."""

import collections
import dataclasses
import functools
import re
from collections.abc import Collection, Iterable, Mapping

from moe_jax.checkpoints.family import Family
from moe_jax.checkpoints.spec import LayerSpec

# A spelling is a name within the block, or two: the gate half and the up half. "{e}" in a name
# means one tensor per expert. The models' makers, transformers and the quantisers all differ.
_SPELLINGS: Mapping[str, tuple[str, ...]] = {
    "router": (
        "gate.weight",
        "router.weight",
        "gate.wg.weight",
        *(f"router.{part}.weight" for part in ("layer", "gate", "proj", "classifier", "linear")),
    ),
    "router_bias": ("router.bias", "router.linear.bias"),
    "router_norm": ("router.scale",),
    "expert_scale": ("router.per_expert_scale",),
    "selection_bias": (
        *(
            f"{owner}e_score_correction_bias"
            for owner in ("gate.", "", "router.", "experts.", "moe_statics.", "gate.moe_statics.")
        ),
        *("gate.bias", "expert_bias", "gate.expert_bias", "router_bias"),
    ),
    "hash_table": ("gate.tid2eid",),
    "latent_in": ("fc1_latent_proj.weight", "routed_expert_down_proj.weight"),
    "latent_norm": ("routed_expert_norm.weight",),
    "latent_out": ("fc2_latent_proj.weight", "routed_expert_up_proj.weight"),
    "shared_gate": ("shared_expert_gate.weight",),
}

# An expert's tensors are spelled by putting the name of a projection, at "*", into a form.
_GATED_UP = ("gate_proj up_proj", "w1 w3", "linear_gate up_proj", "gate_up_proj", "input_linear")
_UP = ("up_proj",)
_DOWN = ("down_proj", "w2", "output_linear")
_MATRIX = (
    "experts.{e}.*.weight",
    "experts.*s.{e}.weight",
    "experts.*",
    "experts.*.weight",
    "*.weight",
)
_BIAS = ("experts.{e}.*.bias", "experts.*s.{e}.bias", "experts.*_bias", "experts.*.bias")
_SHARED = ("shared_experts", "shared_expert", "shared_mlp", "share_expert")
_FORMS: Mapping[str, tuple[str, ...]] = {
    "w": _MATRIX,
    "b": _BIAS,
    "shared_w": tuple(f"{owner}.*.weight" for owner in _SHARED),
    "shared_b": tuple(f"{owner}.*.bias" for owner in _SHARED),
}

# The wrappers are listed so that a vision or speech tower's layers never match.
_LAYER = re.compile(
    r"(?:(?:model|language_model|backbone|thinker|llm|transformer|encoder|decoder)\.)*"
    r"(?:layers|blocks|(?P<draft>mtp\.layers|mtp_layers|mtp_block|mtp))\.(?P<number>[0-9]{1,9})\."
    r"(?:(?:mtp_block|transformer_block|transformer_layer)\.)?"
)
_CONTAINERS = ("mlp", "block_sparse_moe", "feed_forward", "ffn", "mixer", "moe")
_LOOSE = ("router", "gate", "experts", *_SHARED)  # Parts that some keep outside any container.

EXPERT_NUMBER = re.compile(r"(\.experts\.(?:\w+s\.)?)([0-9]{1,9})\.")

# What a quantised checkpoint may store in place of a matrix's "weight".
CODE_FIELDS = ("weight_packed", "qweight", "blocks")

_SHOWN = 4  # Names in an error.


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


@dataclasses.dataclass(frozen=True)
class Block:
    """The tensors of one layer's MoE block, and what may stand before a spelling in their names."""

    prefixes: tuple[str, ...]
    names: tuple[str, ...]

    @functools.cached_property
    def matrix_names(self) -> set[str]:
        return float_names(self.names)

    @functools.cached_property
    def counts(self) -> Mapping[str, int]:
        """How many of `matrix_names` each pattern stands for."""
        return collections.Counter(EXPERT_NUMBER.sub(r"\1{e}.", name) for name in self.matrix_names)

    @property
    def has_experts(self) -> bool:
        return any("expert" in name for name in self.names)

    @functools.cached_property
    def stem(self) -> str:
        """What begins the names in its layer, such as "model.layers.3."."""
        return next(filter(None, map(_LAYER.match, self.names)))[0]

    def named(self, spellings: Iterable[str]) -> set[str]:
        return {prefix + spelling for prefix in self.prefixes for spelling in spellings}


def names_by_layer(names: Iterable[str], num_layers: int) -> dict[int, list[str]]:
    """Draft layers that are numbered on their own count on from the model's last layer."""
    layers = collections.defaultdict(list)
    for match in filter(None, map(_LAYER.match, names)):
        layers[int(match["number"]) + (num_layers if match["draft"] else 0)].append(match.string)
    return dict(layers)


def find_block(names: Iterable[str], layer: int, family: Family) -> Block:
    """Of a layer's tensors, those of its MoE block."""
    containers = [name for name in _CONTAINERS if not (family.dense_mlp and name == "mlp")]
    stems, prefixes, found = set(), set(), []
    for match in filter(None, map(_LAYER.match, names)):
        part, dot, _ = match.string[match.end() :].partition(".")
        if dot and part in (*containers, *_LOOSE):
            stems.add(match[0])
            prefixes.add(f"{match[0]}{part}." if part in containers else match[0])
            found.append(match.string)
    if len(stems) > 1:
        raise ValueError(f"Layer {layer} is stored more than once: {listed(sorted(prefixes))}.")
    return Block(tuple(sorted(prefixes, reverse=True)), tuple(found))


def find_entry(entry: str, block: Block, family: Family, spec: LayerSpec) -> list[str]:
    """The patterns under which `entry` is stored. Raises if any of its tensors is missing."""
    names, stored = block.matrix_names, block.counts
    candidates = [
        [prefix + part for part in spelling.split()]
        for prefix in block.prefixes
        for spelling in spellings(entry, family, spec)
    ]
    best = max(candidates, key=lambda patterns: sum(stored[pattern] for pattern in patterns))
    if not any(stored[pattern] for pattern in best):
        raise ValueError(f"The checkpoint lacks {best[0]}, under that or any other known name.")
    if missing := [name for name in expand(best, spec.num_experts) if name not in names]:
        raise ValueError(f"The checkpoint lacks {listed(missing)}.")
    return best


def spellings(entry: str, family: Family, spec: LayerSpec) -> tuple[str, ...]:
    if entry in _SPELLINGS:
        return _SPELLINGS[entry]
    up = _GATED_UP if spec.activation.gated else _UP
    usual = (
        " ".join(form.replace("*", half) for half in projection.split())
        for form in _FORMS[entry.rstrip("123")]
        for projection in (up if entry.endswith("13") else _DOWN)
    )
    return (family.spellings[entry], *usual) if entry in family.spellings else tuple(usual)


def stack_names(spec: LayerSpec) -> dict[str, str]:
    """What transformers calls the routed experts' matrices in memory, by entry."""
    return {"w13": "gate_up_proj" if spec.activation.gated else "up_proj", "w2": "down_proj"}


def is_per_expert(pattern: str) -> bool:
    return "{e}" in pattern


def expand(patterns: Iterable[str], num_experts: int) -> list[str]:
    """The names that the patterns stand for, experts in numerical order."""
    return [
        pattern.format(e=e)
        for pattern in patterns
        for e in range(num_experts if is_per_expert(pattern) else 1)
    ]


def listed(names: Collection[str]) -> str:
    shown, others = ", ".join(list(names)[:_SHOWN]) or "nothing", len(names) - _SHOWN
    return f"{shown} and {others} more" if others > 0 else shown
