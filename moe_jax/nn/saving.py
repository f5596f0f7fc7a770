"""Writing layers out: as a whole Hugging Face checkpoint, or their factors as a PEFT adapter."""

import os
import warnings
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from flax.typing import Dtype

from moe_jax.activation import as_activation
from moe_jax.checkpoints.adapter_writing import write_adapter
from moe_jax.checkpoints.files import open_files
from moe_jax.checkpoints.floats import ROUTED
from moe_jax.checkpoints.held import Held, is_unchanged
from moe_jax.checkpoints.spec import LayerSpec
from moe_jax.checkpoints.stored import Checkpoint
from moe_jax.checkpoints.writing import write_checkpoint
from moe_jax.files import Name, check_new_folder
from moe_jax.lora import Adapters, count_adapters
from moe_jax.nn import checks
from moe_jax.nn.adapters import adapters_of
from moe_jax.nn.copying import MATRICES
from moe_jax.nn.moe import MoE


def save_pretrained(
    layers: Mapping[int, MoE],
    folder: Name,
    *,
    base: Name,
    revision: str | None = None,
    dtype: Dtype | None = None,
) -> None:
    """Write a Hugging Face checkpoint: `base`'s files, with these layers' tensors replaced.

    Whatever has not changed keeps its bits. Quantised experts are written as they are held, with
    the `quantization_config` that they need.

    Args:
        layers: by their numbers in the model. Each has the settings that `base` gives it.
        folder: must not exist. It appears once it is whole.
        base, revision: a folder or a Hub id, as in `MoE.from_pretrained`.
        dtype: to which changed floats are rounded, but never the router. None keeps every bit.
    """
    if dtype is not None:
        checks.check_float_dtype("dtype", dtype)
    checkpoint, states = _open(layers, folder, base, revision)
    for number, layer in layers.items():
        if any(adapters_of(layer)):
            raise ValueError(
                f"Layer {number} has LoRA factors, for which a checkpoint has no place. "
                "Save layer.merged(), or the factors alone with save_adapter."
            )
        if layer.scheme is not None:
            raise ValueError(
                f"Layer {number} holds floats, and computes in {layer.scheme}. Save "
                f"layer.quantized({layer.scheme!r}), or set layer.scheme = None to save the floats."
            )
    write_checkpoint(checkpoint, states, folder, dtype)


def save_adapter(
    layers: Mapping[int, MoE], folder: Name, *, base: Name, revision: str | None = None
) -> None:
    """Write these layers' LoRA factors, and nothing else of them, as a PEFT adapter for `base`.

    Args:
        layers: by their numbers in the model. Those without factors are left unadapted.
        folder, base, revision: as in `save_pretrained`.
    """
    checkpoint, states = _open(layers, folder, base, revision)
    adapted = {n: _factors(n, layer) for n, layer in layers.items() if any(adapters_of(layer))}
    if not adapted:
        raise ValueError("None of the layers has LoRA factors. with_lora gives a layer some.")
    for number, state in states.items():
        tensors, stored = checkpoint.tensors, checkpoint.layer(number)
        if changed := [
            name
            for name, held in state.items()
            if name not in MATRICES and not is_unchanged(tensors, stored, name, held, as_cast=True)
        ]:
            warnings.warn(
                f"Layer {number} differs from the base in {', '.join(changed)}, which an adapter "
                "does not hold. To keep that, give layer.merged() to save_pretrained.",
                stacklevel=2,
            )
    write_adapter(checkpoint, adapted, folder, os.fspath(base), revision)


def _open(
    layers: Mapping[int, MoE], folder: Name, base: Name, revision: str | None
) -> tuple[Checkpoint, dict[int, dict[str, Held]]]:
    """The base, and each layer's state, once all are known to fit."""
    if not isinstance(layers, Mapping):
        raise TypeError(f"layers must be a dict {{number: MoE}}, not a {type(layers).__name__}.")
    checkpoint = Checkpoint(open_files(base, revision))
    check_new_folder(folder, outside=checkpoint.config.path.parent)
    states = {}
    for number, layer in layers.items():
        if not isinstance(layer, MoE):
            raise TypeError(f"Layer {number} must be a MoE, not a {type(layer).__name__}.")
        spec = checkpoint.spec(number)
        _check_is_here(number, layer)
        _check_fits(number, layer, spec)
        places = _places(layer)
        states[number] = {
            name: Held(getattr(layer, name).get_value(), places if name in ROUTED else None)
            for name in spec.state_shapes()
        }
    return checkpoint, states


def _check_is_here(number: int, layer: MoE) -> None:
    for leaf in jax.tree.leaves(layer):
        if isinstance(leaf, jax.core.Tracer | jax.ShapeDtypeStruct):
            raise TypeError(f"Layer {number} holds no values: it is abstract, or traced.")
        if isinstance(leaf, jax.Array) and not (
            leaf.is_fully_addressable or leaf.is_fully_replicated
        ):
            raise ValueError(
                f"Layer {number} lies partly on other processes' devices. Have all of them call "
                "multihost_utils.process_allgather(layer, tiled=True), and one save the result."
            )


def _check_fits(number: int, layer: MoE, spec: LayerSpec) -> None:
    """config.json stays the base's, so a layer that differs would be loaded as another."""
    wanted = {name: value for name, value in vars(spec).items() if hasattr(layer, name)}
    found: dict[str, Any] = {name: getattr(layer, name) for name in wanted}
    for settings in wanted, found:
        shared = settings["shared_activation"] or settings["activation"]
        settings["activation"] = as_activation(settings["activation"])
        settings["shared_activation"] = as_activation(shared) if spec.shared_size else None
        if not (spec.use_router_norm or spec.use_latent_norm):
            del settings["norm_eps"]
    for name, needed in spec.all_entries().items():
        variable = getattr(layer, name)
        shape = None if variable is None else variable.get_value().shape
        if shape and name in ROUTED and layer.placement is not None:
            shape = (layer.num_experts, *shape[1:])
        wanted[name], found[name] = needed, shape
    if faults := [
        f"{it} is {found[it]}, not {wanted[it]}" for it in wanted if found[it] != wanted[it]
    ]:
        raise ValueError(
            f"Layer {number} is not what the base's config.json describes: its "
            f"{'; its '.join(faults[:4])}. Give the base that it was loaded from."
        )


def _places(layer: MoE) -> list[int]:
    """Of each logical expert's first copy."""
    if (placement := layer.placement) is None:
        return list(range(layer.num_experts))
    return np.asarray(placement.logical_to_physical)[:, 0].tolist()


def _factors(number: int, layer: MoE) -> Adapters:
    routed, shared = adapters = adapters_of(layer)
    if any(lora is not None and count_adapters(lora) is not None for lora in adapters):
        raise ValueError(
            f"Layer {number} holds several adapters, and a folder holds one. "
            "Save layer.with_adapter(index)."
        )
    routed = jax.tree.map(lambda factor: np.asarray(factor)[_places(layer)], routed)
    return Adapters(routed, jax.tree.map(np.asarray, shared))
