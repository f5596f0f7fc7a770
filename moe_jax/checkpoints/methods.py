"""What `quantization_config` must say of a checkpoint that is being written."""

import collections
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from moe_jax.checkpoints.encoders import LAYOUTS, Target
from moe_jax.checkpoints.names import EXPERT_NUMBER, listed
from moe_jax.checkpoints.shards import Slot
from moe_jax.checkpoints.stored import Checkpoint
from moe_jax.checkpoints.targets import COMPRESSED, FP8, MXFP4, Change
from moe_jax.checkpoints.tensors import FLOATS
from moe_jax.quant.array import QuantizedArray
from moe_jax.quant.schemes import BLOCK_SIDE, SCHEMES

Settings = dict[str, Any]

_SKIPPED = "modules_to_not_convert"
_ANY_LAYERS = r"(.*\.)?layers\."
_FP8_INPUTS: Mapping[str, Settings] = {
    "tensor": {"strategy": "tensor"},
    "channel": {"strategy": "token"},
    "block": {"strategy": "group", "group_size": BLOCK_SIDE},
}


class Written(NamedTuple):
    change: Change
    target: Target


class Group(NamedTuple):
    """One of compressed-tensors' groups. A `group_size` of None means whole rows, or no groups."""

    scheme: str
    group_size: int | None
    has_zero_points: bool
    is_static: bool


def choose_method(changes: Sequence[Change]) -> str:
    """For these quantised entries: the method in which their like is published, if it has one."""
    schemes = {change.held.scheme for change in changes}
    if schemes == {"fp8_block"}:
        return FP8
    # This one is for interleaved stacks of [inputs, outputs], and for nothing else in the block.
    stacks = [change.stored.entries["w13"] for change in changes if change.entry.is_routed]
    fits = len(stacks) == len(changes) and all(it.transposed and it.interleaved for it in stacks)
    return MXFP4 if fits and schemes == {"mxfp4"} else COMPRESSED


def new_settings(
    method: str, checkpoint: Checkpoint, quantized: Sequence[Written], slots: Mapping[str, Slot]
) -> Settings:
    """For a checkpoint of these tensors, in which nothing else is quantised."""
    if method == COMPRESSED:
        return _compressed(checkpoint, quantized)
    routed = {change.number for change, _ in quantized if change.entry.is_routed}
    in_floats = [n for n in (*checkpoint.moe_layers, *checkpoint.draft_layers) if n not in routed]
    skipped = _float_modules(checkpoint, in_floats, slots)
    if method == MXFP4:
        return {"quant_method": method, _SKIPPED: skipped}
    # Transformers splits and joins some modules as it loads them, and those no name would reach.
    own = [
        (_ANY_LAYERS, it.number, name) for it, _ in quantized for name in _in_memory(checkpoint, it)
    ]
    return {
        "quant_method": method,
        "activation_scheme": "dynamic",
        "weight_block_size": [BLOCK_SIDE] * 2,
        _SKIPPED: [*skipped, *([f"(?!{'|'.join(_by_layer(own))}).*"] if own else [])],
    }


def with_floats(
    settings: Settings, checkpoint: Checkpoint, floats: Sequence[Written], slots: Mapping[str, Slot]
) -> Settings:
    """The base's settings, once these of its quantised entries have become floats."""
    if settings.get("quant_method") == COMPRESSED:
        key, modules = "ignore", _patterns(checkpoint, floats)
    else:
        key = "ignored_layers" if settings.get("ignored_layers") else _SKIPPED
        layers = {change.number for change, _ in floats if change.entry.is_routed}
        modules = _float_modules(checkpoint, layers, slots)
        modules += [
            it.stored.block.stem + name for it, _ in floats for name in _in_memory(checkpoint, it)
        ]
    lists = {name: settings.get(name) or [] for name in {key, _SKIPPED} & {key, *settings}}
    if not all(isinstance(own, list) and {*map(type, own)} <= {str} for own in lists.values()):
        raise ValueError(f"{checkpoint.config.path} needs a list of names as {listed(lists)}.")
    return settings | {name: list(dict.fromkeys([*own, *modules])) for name, own in lists.items()}


def _float_modules(
    checkpoint: Checkpoint, layers: Collection[int], slots: Mapping[str, Slot]
) -> list[str]:
    """Whatever is not listed is taken to be quantised. `layers` have their experts in floats."""
    modules = {"lm_head"}  # It may be tied to the embedding, and so have no tensor.
    for name, slot in slots.items():
        if name.endswith(".weight") and len(slot.shape) > 1 and slot.dtype in FLOATS:
            expert = EXPERT_NUMBER.search(name)
            modules.add(name[: expert.end(1) - 1] if expert else name.removesuffix(".weight"))
    if experts := checkpoint.family.modules.experts:
        modules |= {block.stem + experts for block in map(checkpoint.block, layers) if block.names}
    return sorted(modules)


def _compressed(checkpoint: Checkpoint, quantized: Sequence[Written]) -> Settings:
    members = collections.defaultdict(list)
    for written, group in zip(quantized, groups_of(quantized), strict=True):
        members[group].append(written)
    groups = {
        f"group_{number}": {"targets": _patterns(checkpoint, members[group]), **_rule(group)}
        for number, group in enumerate(members)
    }
    formats = {group["format"] for group in groups.values()}
    return {
        "quant_method": COMPRESSED,
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": groups,
        "ignore": [],
    }


def groups_of(quantized: Sequence[Written]) -> list[Group]:
    """A whole row may be as long as a group, so the other matrices tell which was meant."""
    arrays: list[QuantizedArray] = [change.held.value for change, _ in quantized]
    in_groups = {array.scheme for array in arrays if array.block[1] != array.shape[-1]}

    def group_size(array: QuantizedArray) -> int | None:
        sizes = SCHEMES[array.scheme].group_sizes
        is_grouped = array.block[1] in sizes and (array.scheme in in_groups or len(sizes) == 1)
        return array.block[1] if is_grouped else None

    return [
        Group(a.scheme, group_size(a), a.zero_points is not None, a.input_scale is not None)
        for a in arrays
    ]


def _rule(group: Group) -> Settings:
    scheme, layout = SCHEMES[group.scheme], LAYOUTS[group.scheme]
    weights: Settings = {
        "type": "int" if layout == "packed" else "float",
        "num_bits": scheme.bits,
        "symmetric": not group.has_zero_points,
        "dynamic": False,
        "strategy": scheme.span,
    }
    if scheme.span == "block":
        weights["block_structure"] = [BLOCK_SIDE] * 2
    if scheme.span == "group":
        weights |= {"group_size": group.group_size} if group.group_size else {"strategy": "channel"}
    if layout == "fp4":
        weights["scale_dtype"] = "torch.uint8"
    inputs = {"type": "float", "num_bits": 8, "symmetric": True, "dynamic": not group.is_static}
    inputs |= _FP8_INPUTS.get(scheme.span, _FP8_INPUTS["channel"])
    storage = {"bytes": "float", "fp4": "mxfp4-pack", "packed": "pack"}[layout]
    return {
        "format": f"{storage}-quantized",
        "weights": weights,
        "input_activations": None if scheme.operand is None else inputs,
    }


def _patterns(checkpoint: Checkpoint, written: Iterable[Written]) -> list[str]:
    """Targets for just these matrices, by their names on disk and a shared expert's in memory."""
    modules = []
    for change, target in written:
        stem = change.stored.block.stem
        before, number, after = re.split(r"([0-9]+)\.", stem, maxsplit=1)
        for pattern in target.entry.patterns:
            name = after + pattern.removeprefix(stem).removesuffix(".weight")
            modules.append((re.escape(before), int(number), name))
        if not change.entry.is_routed:
            modules += [(_ANY_LAYERS, change.number, it) for it in _in_memory(checkpoint, change)]
    return [f"re:{pattern}" for pattern in _by_layer(modules)]


def _in_memory(checkpoint: Checkpoint, change: Change) -> list[str]:
    """The modules of its layer in which transformers holds an entry of the experts."""
    modules = checkpoint.family.modules
    if change.entry.is_routed:
        return [modules.experts] if modules.experts else []
    *ups, down = (f"{modules.shared}.{it}" for it in modules.shared_projections.split())
    return {"shared_w13": ups, "shared_w2": [down]}.get(change.name, [])


def _by_layer(modules: Iterable[tuple[str, int, str]]) -> list[str]:
    """Patterns, from one for what precedes a layer's number, that number, and a name within it."""
    numbers = collections.defaultdict(set)
    for before, number, name in modules:
        numbers[before, re.escape(name).replace(re.escape("{e}"), r"\d+")].add(number)
    return [
        rf"{before}({'|'.join(map(str, sorted(layers)))})\.{name}$"
        for (before, name), layers in numbers.items()
    ]
