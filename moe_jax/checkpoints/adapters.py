"""One layer's LoRA factors, from a PEFT adapter.

PEFT has a pair of factors for each of an expert's matrices, or one for each stack of them:

    experts.N.gate_proj.lora_A.weight   [r, K]      lora_B   [N, r]
    experts.lora_A.weight               [E·r, K]    lora_B   [N, r·E]

Where both stacks are adapted, the first one's pair is under `experts.base_layer`.
"""

import collections
import math
import os
import warnings
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from moe_jax.checkpoints import adapter_config
from moe_jax.checkpoints.adapter_config import ADAPTER_CONFIG, ADAPTER_WEIGHTS, PREFIX, A, B
from moe_jax.checkpoints.config import Config, read_config
from moe_jax.checkpoints.family import Family
from moe_jax.checkpoints.files import Files, open_files
from moe_jax.checkpoints.floats import common_dtype
from moe_jax.checkpoints.names import (
    Block,
    find_block,
    is_per_expert,
    listed,
    names_by_layer,
    spellings,
    stack_names,
)
from moe_jax.checkpoints.spec import LayerSpec
from moe_jax.checkpoints.stored import Checkpoint
from moe_jax.checkpoints.tensors import FLOATS, Tensors
from moe_jax.lora import Adapters, LoRA


class _Module(NamedTuple):
    """What one pair of factors adapts.

    Attributes:
        name: in PEFT's config. `stem` is that in its tensors' names.
        entry: "w13", "w2", "shared_w13" or "shared_w2".
        expert: None if the pair is that of a stack, and 0 for the shared expert.
        half: 0 for the gate and 1 for up, if they are apart.
    """

    name: str
    stem: str
    entry: str
    expert: int | None
    half: int | None = None


class _Update(NamedTuple):
    module: _Module
    a: np.ndarray  # [E or 1, r, K]
    b: np.ndarray  # [E or 1, N, r]
    scale: float


def read_adapter(
    adapter: str | os.PathLike[str],
    folder_or_hub_id: str | os.PathLike[str],
    layer: int,
    spec: LayerSpec,
    revision: str | None = None,
) -> Adapters:
    """In host memory. `spec` is this layer's in the base, which the other arguments name."""
    base = Checkpoint(open_files(folder_or_hub_id, revision))
    files = open_files(adapter, marker=ADAPTER_CONFIG)
    config = read_config(files.path(ADAPTER_CONFIG))
    adapter_config.check_is_plain_lora(config)
    tensors, family = _tensors(files), base.family
    stored = {name.removeprefix(PREFIX): name for name in tensors.names}
    block = find_block(names_by_layer(stored, len(base.kinds)).get(layer, []), layer, family)
    if not block.names:
        warnings.warn(f"{adapter} adapts nothing in the MoE block of layer {layer}.", stacklevel=3)
        return Adapters(None, None)

    modules = [*_stacks(block, config, family, spec), *_matrices(block, family, spec)]
    _check_all_have_a_place(adapter, block, modules)
    sizes = adapter_config.sizes_of(config, [module.name for module in modules], layer)
    pairs = {it: (stored[it.stem + A], stored[it.stem + B]) for it in modules}
    is_exchanged = _are_exchanged(tensors, pairs, config, family, spec)
    updates = collections.defaultdict(list)
    for module, (rank, scale) in zip(modules, sizes, strict=True):
        a, b = _read_pair(tensors, pairs[module], module, rank, spec, is_exchanged)
        if family.interleaved is not None and family.interleaved in module.name:
            b = np.concatenate([b[:, 0::2], b[:, 1::2]], axis=1)
        updates[module.entry.startswith("shared")].append(_Update(module, a, b, scale))
    return Adapters(_lora(updates[False], "", spec), _lora(updates[True], "shared_", spec))


def _tensors(files: Files) -> Tensors:
    try:
        return Tensors(files, only_file=ADAPTER_WEIGHTS)
    except FileNotFoundError as error:
        raise FileNotFoundError(
            f"{error} An adapter_model.bin is a pickle, which is never opened: load it with PEFT, "
            "and save it again with safe_serialization=True."
        ) from error


def _stacks(block: Block, config: Config, family: Family, spec: LayerSpec) -> Iterator[_Module]:
    for owner in sorted(block.named(["experts"])):
        stems = [it for it in (f"{owner}.base_layer", owner) if it + A in block.names]
        stacks = {
            entry: _in_config(f"{owner}.{name}", block, family)
            for entry, name in stack_names(spec).items()
        }
        targeted = [it for it, name in stacks.items() if adapter_config.is_targeted(config, name)]
        if stems and len(stems) != len(targeted):
            raise ValueError(
                f"The adapter has {len(stems)} pairs of factors for {owner}, but the "
                f"target_parameters in {config.path} name {len(targeted)} of its stacks "
                f"({' and '.join(stack_names(spec).values())})."
            )
        for stem, entry in zip(stems, targeted, strict=False):
            yield _Module(stacks[entry], stem, entry, None)


def _matrices(block: Block, family: Family, spec: LayerSpec) -> Iterator[_Module]:
    names, seen = set(block.names), set()
    for entry in ("w13", "w2", "shared_w13", "shared_w2")[: 4 if spec.shared_size else 2]:
        is_routed = not entry.startswith("shared")
        for spelling in spellings(entry, family, spec):
            halves = spelling.split()
            for half, part in enumerate(halves if is_per_expert(spelling) == is_routed else ()):
                for pattern in block.named([part.removesuffix(".weight")]):
                    for e in range(spec.num_experts if is_routed else 1):
                        if (name := pattern.format(e=e)) + A in names and name not in seen:
                            seen.add(name)
                            yield _Module(
                                _in_config(name, block, family),
                                name,
                                entry,
                                e,
                                half if halves[1:] else None,
                            )


def _in_config(name: str, block: Block, family: Family) -> str:
    for module, stem in family.modules.in_adapters.items():
        name = name.replace(f"{block.stem}{stem}.", f"{block.stem}{module}.")
    return name


def _check_all_have_a_place(adapter: object, block: Block, modules: Sequence[_Module]) -> None:
    expected = {module.stem + factor for module in modules for factor in (A, B)}
    if missing := sorted(expected.difference(block.names)):
        raise ValueError(f"{adapter} lacks {listed(missing)}.")
    if others := sorted(set(block.names) - expected):
        raise ValueError(
            f"{adapter} changes more of the block than its experts' matrices: {listed(others)}. "
            "Merge it with PEFT's merge_and_unload, and load the result."
        )


def _sides(module: _Module, spec: LayerSpec) -> tuple[int, int]:
    """The outputs and inputs of its matrices."""
    *_, rows, columns = spec.state_shapes()[module.entry]
    is_joined = spec.activation.gated and module.entry.endswith("13") and module.half is None
    return rows * (1 + is_joined), columns


def _are_exchanged(
    tensors: Tensors,
    pairs: dict[_Module, tuple[str, str]],
    config: Config,
    family: Family,
    spec: LayerSpec,
) -> bool:
    """Whether the stacks' A's meet their outputs, and the B's their inputs."""
    stacks = [module for module in pairs if module.expert is None]
    for module in stacks:
        (rows, columns), (a, b) = _sides(module, spec), map(tensors.shape, pairs[module])
        if rows != columns:
            return (a[-1:], b[:1]) == ((rows,), (columns,))
    if stacks and not adapter_config.knows_stacks(config):
        raise ValueError(
            f"{stacks[0].name} is square, so its factors do not show which is for its inputs, and "
            f"PEFT exchanged them before 0.19.1. If they lie as in later versions, set "
            f"peft_version to one of those in {config.path}."
        )
    return family.modules.is_mistaken


def _read_pair(
    tensors: Tensors,
    names: tuple[str, str],
    module: _Module,
    rank: int,
    spec: LayerSpec,
    is_exchanged: bool,
) -> tuple[np.ndarray, np.ndarray]:
    count = spec.num_experts if module.expert is None else 1
    is_exchanged &= module.expert is None
    rows, columns = _sides(module, spec)[:: -1 if is_exchanged else 1]
    shapes = (count * rank, columns), (rows, rank * count)
    for name, shape in zip(names, shapes, strict=True):
        if tensors.shape(name) != shape or tensors.dtype(name) not in FLOATS:
            raise ValueError(
                f"{name} is {tensors.dtype(name)} of shape {tensors.shape(name)!r:.80}, but the "
                f"base's matrices and rank {rank} need floats of shape {shape}."
            )
    a, b = map(tensors.read, names, shapes)
    a, b = a.reshape(count, rank, columns), b.reshape(rows, rank, count).transpose(2, 0, 1)
    return (b.mT, a.mT) if is_exchanged else (a, b)


def _lora(updates: list[_Update], prefix: str, spec: LayerSpec) -> LoRA | None:
    """Ranks are filled up with zeros. Scales that differ from the first go into the b's."""
    if not updates:
        return None
    scale = next((update.scale for update in updates if update.scale), 0.0)
    for i, it in enumerate(updates):
        if not math.isclose(it.scale, scale, rel_tol=1e-12):
            updates[i] = it._replace(b=it.b.astype(np.float32) * np.float32(it.scale / scale))
    dtype = common_dtype(factor.dtype for update in updates for factor in (update.a, update.b))

    def factors(entry: str, parts: int) -> tuple[np.ndarray, np.ndarray]:
        own = [update for update in updates if update.module.entry == entry]
        count, (*_, rows, columns) = 1 if prefix else spec.num_experts, spec.state_shapes()[entry]
        rank = max((update.a.shape[1] for update in own), default=1)
        a = np.zeros((count, parts, rank, columns), dtype)
        b = np.zeros((count, parts, rows, rank), dtype)
        is_taken = np.zeros((count, parts), bool)
        for module, own_a, own_b, _ in own:
            at = _only(module.expert), _only(module.half)
            if is_taken[at].any():
                raise ValueError(f"The adapter has two pairs of factors for {module.name}.")
            is_taken[at], own_rank = True, own_a.shape[1]
            a[*at, :own_rank] = own_a[:, None]
            b[*at, :, :own_rank] = own_b.reshape(len(own_b), -1, rows, own_rank)
        return (a[:, 0] if (a == a[:, :1]).all() else a), (b if parts == 2 else b[:, 0])

    up = factors(f"{prefix}w13", 1 + spec.activation.gated)
    return LoRA(*up, *factors(f"{prefix}w2", 1), scale)  # type: ignore[arg-type]


def _only(index: int | None) -> slice:
    return slice(None) if index is None else slice(index, index + 1)
