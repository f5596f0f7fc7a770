"""A whole checkpoint: a base's files, with some layers' tensors replaced."""

import itertools
import re
import shutil
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from jax.typing import DTypeLike

from moe_jax.checkpoints import methods, obstacles, targets
from moe_jax.checkpoints.config import QUANTIZATION_KEYS, TEXT_SECTIONS
from moe_jax.checkpoints.encoders import LAYOUTS
from moe_jax.checkpoints.files import CONFIG
from moe_jax.checkpoints.held import Held, is_unchanged
from moe_jax.checkpoints.limits import MAX_CONFIG_BYTES
from moe_jax.checkpoints.methods import Written
from moe_jax.checkpoints.names import CODE_FIELDS, listed
from moe_jax.checkpoints.shards import Slot, kept_slots, write_json, write_shards
from moe_jax.checkpoints.stored import Checkpoint
from moe_jax.checkpoints.targets import COMPRESSED, FP8, MXFP4, Change
from moe_jax.checkpoints.tensors import INDEX
from moe_jax.files import Name, new_folder, read_json_object
from moe_jax.quant.array import ActivationOrderedArray

# Other copies of the weights would be out of date, and some loaders prefer them.
_WEIGHTS = re.compile(
    r".*\.(safetensors|bin|pt|pth|ckpt|h5|msgpack|gguf|onnx|onnx_data)(\.index\.json)?", re.DOTALL
)
_QUANTIZATION_FILES = ("hf_quant_config.json", "quantize_config.json", "quantization_config.json")
_EXPERTS = ("w13", "w2")

# By layer number, and then by the entry's name.
States = Mapping[int, Mapping[str, Held]]


def write_checkpoint(
    base: Checkpoint, layers: States, folder: Name, dtype: DTypeLike | None
) -> None:
    """Names, shapes and the config are settled before the first byte is written."""
    tensors = base.tensors
    written, method, keeps_method = _plan(base, layers)
    replacements = [
        targets.replacement(c, to, tensors, dtype, in_place=keeps_method and bool(c.held.scheme))
        for c, to in written
    ]
    slots = kept_slots(tensors, {name for it in replacements for name in it.removed})
    slots |= {name: slot for it in replacements for name, slot in it.added.items()}

    config = _config(base, written, slots, method, keeps_method)
    others = _other_files(base, stale=_QUANTIZATION_FILES if config and not keeps_method else ())
    paths = {name: base.files.path(name) for name in others}
    if method:
        _warn_of(obstacles.of_new_method(base, written, method))
    elif keeps_method:
        _warn_of(obstacles.of_floats(base, _dequantized(written)))
    with new_folder(folder) as draft:
        write_shards(draft, base.files, tensors, replacements)
        for name, path in paths.items():
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, draft / name)
        # Last, so that nothing takes the draft for a model if the power fails.
        if config is None:
            shutil.copyfile(base.config.path, draft / CONFIG)
        else:
            write_json(draft / CONFIG, config)


def _plan(base: Checkpoint, layers: States) -> tuple[list[Written], str | None, bool]:
    """What is written and how, a new `quant_method` if one is needed, and if the base's stays."""
    changes = list(_changes(base, layers))
    replaced = {name for it in changes for names in it.old_names.values() for name in names}
    kept = kept_slots(base.tensors, replaced).items()
    has_codes = bool(any(itertools.starmap(_holds_codes, kept)) and base.quantization.method)
    written = [
        Written(change, targets.in_floats(change.entry))
        for change in changes
        if not change.held.scheme
    ]
    quantized = [change for change in changes if change.held.scheme]
    for change in quantized:
        if target := targets.as_in_base(change, base.tensors):
            written.append(Written(change, target))
        elif has_codes:
            raise _second_format(base, change)
        else:
            method = methods.choose_method(quantized)
            return _by_method(base, layers, changes, method), method, False
    return written, None, has_codes or bool(quantized)


def _changes(base: Checkpoint, layers: States) -> Iterator[Change]:
    for number, state in layers.items():
        stored = base.layer(number)
        base.check_headers(stored)
        for name, held in state.items():
            if is_unchanged(base.tensors, stored, name, held):
                continue
            change = Change(number, stored, name, held)
            is_ordered = isinstance(held.value, ActivationOrderedArray)
            if held.scheme and (held.scheme not in LAYOUTS or is_ordered):
                raise ValueError(
                    f"{change} is {held.scheme}{' in activation order' * is_ordered}, which cannot "
                    f"be written. Save layer.dequantized(), or quantise that as one of "
                    f"{', '.join(LAYOUTS)}."
                )
            yield change


def _holds_codes(name: str, slot: Slot) -> bool:
    return name.endswith(CODE_FIELDS) or slot.dtype.startswith(("F8", "F6", "F4", "I8", "U8"))


def _second_format(base: Checkpoint, change: Change) -> ValueError:
    stored = change.encoding
    return ValueError(
        f"{change} is {change.held.scheme}. The base holds it as "
        f"{stored.description if stored else 'floats'}, and its {base.quantization.method} tensors "
        "cannot take these codes and scales. Other tensors stay quantised, so the config cannot "
        "change either. Quantise it as the base does (shared=False spares the shared expert), save "
        "layer.dequantized(), or give a base in floats."
    )


def _by_method(
    base: Checkpoint, layers: States, changes: list[Change], method: str
) -> list[Written]:
    """A layer's w13 and w2 stay stacks, or are taken apart, together."""
    written = []
    for number, state in layers.items():
        own = {change.name: change for change in changes if change.number == number}
        routed = [own[name] for name in _EXPERTS if name in own and own[name].held.scheme]
        as_stack = all(_stays_a_stack(base, change, method) for change in routed)
        if not as_stack and routed[0].entry.is_stacked:
            own |= {name: Change(number, routed[0].stored, name, state[name]) for name in _EXPERTS}
        for name, change in own.items():
            stays = as_stack or name not in _EXPERTS
            written.append(
                Written(change, targets.by_method(change, method, base.family, as_stack=stays))
            )
    return written


def _stays_a_stack(base: Checkpoint, change: Change, method: str) -> bool:
    """Quantised experts are published one by one, but for those that are only loaded as stacks."""
    family, array = base.family, change.held.value
    if method != FP8:
        return method == MXFP4
    only_stacks = family.modules.experts is not None and family.modules.one_by_one is None
    is_aligned = not change.entry.halved or array.shape[-2] % array.block[0] == 0
    return change.entry.is_stacked and only_stacks and is_aligned and not family.transposed


def _config(
    base: Checkpoint,
    written: Sequence[Written],
    slots: Mapping[str, Slot],
    method: str | None,
    keeps_method: bool,
) -> dict[str, Any] | None:
    """The content of config.json, or None if the base's still holds."""
    floats = _dequantized(written)
    if not (method or floats):
        return None
    content = read_json_object(base.config.path, MAX_CONFIG_BYTES)
    sections = [content]
    for key in TEXT_SECTIONS:
        sections += [sections[-1][key]] if isinstance(sections[-1].get(key), dict) else []
    places = [(it, key) for it in sections for key in QUANTIZATION_KEYS if it.get(key)]
    if keeps_method and (not places or base.quantization.method not in (FP8, MXFP4, COMPRESSED)):
        raise ValueError(
            f"{floats[0].change} is in floats, but other tensors of the base stay quantised with "
            f"{base.quantization.method}, whose config cannot be rewritten. Give a base in floats, "
            "or keep the experts as they were and use save_adapter."
        )
    for section, key in places:
        settings = section.pop(key)
        if keeps_method:
            section[key] = methods.with_floats(settings, base, floats, slots)
    if method:
        quantized = [it for it in written if it.change.held.scheme]
        content["quantization_config"] = methods.new_settings(method, base, quantized, slots)
    return content


def _dequantized(written: Sequence[Written]) -> list[Written]:
    """The entries that are floats now, and were not in the base."""
    return [it for it in written if it.change.encoding and not it.change.held.scheme]


def _warn_of(causes: Iterable[str]) -> None:
    if text := "; ".join(dict.fromkeys(causes)):
        warnings.warn(f"Transformers may load this checkpoint wrongly: {text}.", stacklevel=4)


def _other_files(base: Checkpoint, stale: Iterable[str]) -> list[str]:
    """Those to copy as they are, such as the tokenizer's."""
    own = {CONFIG, *stale, *base.tensors.shard_of.values(), *[INDEX] * base.tensors.has_index}
    names = [name for name in base.files.names() if name not in own]
    if weights := list(filter(_WEIGHTS.fullmatch, names)):
        warnings.warn(
            f"Left out, since they may hold the old weights: {listed(weights)}.", stacklevel=4
        )
    return [name for name in names if not _WEIGHTS.fullmatch(name)]
