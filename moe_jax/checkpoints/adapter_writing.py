"""LoRA factors as a PEFT adapter, in the form that `adapters.py` calls that of stacks."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import jax
import numpy as np
import safetensors.numpy

from moe_jax.checkpoints.adapter_config import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    PREFIX,
    A,
    B,
    Size,
    new_config,
)
from moe_jax.checkpoints.family import Family
from moe_jax.checkpoints.names import stack_names
from moe_jax.checkpoints.shards import write_json
from moe_jax.checkpoints.spec import LayerSpec
from moe_jax.checkpoints.stored import Checkpoint
from moe_jax.files import Name, new_folder
from moe_jax.lora import Adapters, LoRA, updates_of


class _Pair(NamedTuple):
    """`name` is in PEFT's config and `stem` in its tensors' names, both within the layer."""

    name: str
    stem: str
    a: np.ndarray
    b: np.ndarray
    size: Size


def write_adapter(
    base: Checkpoint,
    layers: Mapping[int, Adapters],
    folder: Name,
    base_name: str,
    revision: str | None,
) -> None:
    """The factors are in host memory, with the logical experts in order."""
    family, tensors = base.family, {}
    modules: dict[str, Size] = {}
    parameters: dict[str, Size] = {}
    for number, (routed, shared) in sorted(layers.items()):
        if family.modules.experts is None or number >= len(base.kinds):
            raise ValueError(
                f"Transformers has no one module with the stacks of layer {number}'s experts, so "
                "PEFT cannot adapt them. Give layer.merged() to save_pretrained."
            )
        # PEFT renames the layers as transformers does, so mostly those on disk will do.
        spec, own = base.spec(number), family.modules.layers
        stem = base.block(number).stem if own is None else f"{own}.{number}."
        stacks = list(_stacks(routed, family, spec)) if routed else []
        linears = list(_linears(shared, family)) if shared else []
        parameters |= {f"layers.{number}.{pair.name}": pair.size for pair in stacks}
        modules |= {f"layers.{number}.{pair.name}": pair.size for pair in linears}
        for pair in *stacks, *linears:
            tensors[f"{PREFIX}{stem}{pair.stem}{A}"] = np.ascontiguousarray(pair.a)
            tensors[f"{PREFIX}{stem}{pair.stem}{B}"] = np.ascontiguousarray(pair.b)
    is_causal = "ForCausalLM" in str(base.config.values.get("architectures"))
    config = new_config(modules, parameters) | {
        "base_model_name_or_path": base_name,
        "revision": revision,
        "task_type": "CAUSAL_LM" if is_causal else None,  # PEFT's Auto classes need one.
    }
    content = safetensors.numpy.save(tensors, {"format": "pt"})
    with new_folder(folder) as draft:
        (draft / ADAPTER_WEIGHTS).write_bytes(content)
        write_json(draft / ADAPTER_CONFIG, config)


def _stacks(lora: LoRA, family: Family, spec: LayerSpec) -> Iterator[_Pair]:
    owner, names = family.modules.experts, stack_names(spec).values()
    outer = family.modules.in_adapters.get(str(owner), str(owner))
    stems, updates = (f"{outer}.base_layer", outer), jax.device_get(updates_of(lora))
    for name, stem, (a, b) in zip(names, stems, updates, strict=True):
        if family.interleaved is not None and family.interleaved in name:
            b = b.reshape(len(b), 2, -1, b.shape[-1]).swapaxes(1, 2).reshape(b.shape)
        size = Size(a.shape[1], lora.scale)
        if family.modules.is_mistaken:
            a, b = b.mT, a.mT
        rows = a.reshape(-1, a.shape[-1]), b.transpose(1, 2, 0).reshape(b.shape[1], -1)
        yield _Pair(f"{owner}.{name}", stem, *rows, size)


def _linears(lora: LoRA, family: Family) -> Iterator[_Pair]:
    owner, projections = family.modules.shared, family.modules.shared_projections.split()
    stem = family.modules.in_adapters.get(owner, owner)
    pairs = [(a[0], b[0]) for a, b in jax.device_get(updates_of(lora))]
    if len(projections) == 3:
        up_a = np.broadcast_to(lora.up_a[0], (2, *lora.up_a.shape[-2:]))
        pairs[:1] = zip(up_a, np.asarray(lora.up_b[0]), strict=True)
    for projection, (a, b) in zip(projections, pairs, strict=True):
        yield _Pair(f"{owner}.{projection}", f"{stem}.{projection}", a, b, Size(len(a), lora.scale))
