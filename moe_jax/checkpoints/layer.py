"""One layer's tensors, checked and rearranged into the layout of `MoE`'s state."""

import itertools
import os
import re
from collections.abc import Callable
from typing import Any

import numpy as np
from jax.typing import DTypeLike

from moe_jax.checkpoints.config import read_config
from moe_jax.checkpoints.encodings import Encoding, quantization_settings
from moe_jax.checkpoints.families import family_of
from moe_jax.checkpoints.files import CONFIG, open_files
from moe_jax.checkpoints.floats import held_dtype, read_floats
from moe_jax.checkpoints.names import (
    block_prefix,
    expand,
    find_entry,
    float_names,
    listed,
)
from moe_jax.checkpoints.quantized import find_encoding, read_quantized
from moe_jax.checkpoints.spec import LayerSpec, layer_spec
from moe_jax.checkpoints.tensors import INTEGERS, Tensors
from moe_jax.experts import Experts
from moe_jax.quant.array import QuantizedArray
from moe_jax.quant.schemes import SCHEMES

Shape = tuple[int, ...]

# Makes all E routed experts, given E and a way to read any range of them into host memory.
Assemble = Callable[[int, Callable[[range], Experts]], Experts]

ROUTED = ("w13", "w2", "b13", "b2")

# The entries that may be quantised. The experts stay so, and the small gates are dequantised.
_EXPERT_PAIRS = (("w13", "w2"), ("shared_w13", "shared_w2"))
_GATES = ("router", "shared_gate")
_MATRICES = (*_GATES, *itertools.chain(*_EXPERT_PAIRS))


def read_layer(
    folder_or_hub_id: str | os.PathLike[str],
    layer: int,
    dtype: DTypeLike | None,
    assemble: Assemble | None = None,
    revision: str | None = None,
) -> tuple[LayerSpec, dict[str, np.ndarray | QuantizedArray]]:
    """A layer's settings, and its state by `MoE`'s names, with parameters cast to `dtype`."""
    files = open_files(folder_or_hub_id, revision)
    config = read_config(files.path(CONFIG))
    family = family_of(config)
    spec = layer_spec(config, family, layer)
    settings = quantization_settings(config)

    tensors = Tensors(files)
    prefix = block_prefix(tensors.names, layer)
    shapes = _state_shapes(spec)
    names = tensors.names if settings is None else float_names(tensors.names)
    patterns = {entry: find_entry(entry, prefix, names, spec) for entry in shapes}
    encodings = {
        entry: find_encoding(tensors, expand(patterns[entry], spec.num_experts), settings)
        for entry in shapes
        if settings is not None and entry in _MATRICES
    }
    _check_encodings(encodings, patterns)

    def read(entry: str, experts: range | None = None) -> Any:
        found, shape, encoding = patterns[entry], shapes[entry], encodings.get(entry)
        if entry == "hash_table":
            return _read_hash_table(tensors, found[0], shape, spec.num_experts)
        if encoding is None:
            array = read_floats(tensors, entry, found, shape, family, experts)
        else:
            quantized = read_quantized(tensors, found, shape, encoding, family, experts)
            if entry not in _GATES:
                return quantized
            array = np.asarray(quantized.to_dense())
        return _cast(array, held_dtype(entry, array.dtype, dtype), found[0])

    elsewhere = set(range(spec.num_experts))

    def read_routed(experts: range) -> Experts:
        elsewhere.difference_update(experts)
        return Experts(*(read(entry, experts) for entry in ROUTED if entry in shapes))

    count = spec.num_experts
    routed = assemble(count, read_routed) if assemble else read_routed(range(count))
    arrays = {entry: getattr(routed, entry) if entry in ROUTED else read(entry) for entry in shapes}
    _check_nothing_is_left(tensors, prefix, elsewhere)
    return spec, arrays


def _state_shapes(spec: LayerSpec) -> dict[str, Shape]:
    experts, hidden, inner = spec.num_experts, spec.hidden_size, spec.intermediate_size
    parts = (2,) if spec.activation.gated else ()
    entries = {
        "router": (True, (experts, hidden)),
        "router_bias": (spec.use_router_bias, (experts,)),
        "selection_bias": (spec.use_selection_bias, (experts,)),
        "hash_table": (spec.hash_vocab_size, (spec.hash_vocab_size, spec.top_k)),
        "w13": (True, (experts, *parts, inner, hidden)),
        "w2": (True, (experts, hidden, inner)),
        "b13": (spec.use_bias, (experts, *parts, inner)),
        "b2": (spec.use_bias, (experts, hidden)),
        "shared_w13": (spec.shared_size, (*parts, spec.shared_size, hidden)),
        "shared_w2": (spec.shared_size, (hidden, spec.shared_size)),
        "shared_gate": (spec.use_shared_gate, (1, hidden)),
    }
    return {entry: shape for entry, (exists, shape) in entries.items() if exists}


def _check_encodings(encodings: dict[str, Encoding | None], patterns: dict[str, list[str]]) -> None:
    schemes = {entry: encoding.scheme for entry, encoding in encodings.items() if encoding}
    for first, second in _EXPERT_PAIRS:
        if schemes.get(first) != schemes.get(second):
            raise ValueError(
                f"{patterns[first][0]} is {schemes.get(first, 'not quantised')} and "
                f"{patterns[second][0]} is {schemes.get(second, 'not quantised')}. "
                "Mixing schemes within an expert is not supported."
            )
    for entry in _GATES:
        if entry in schemes and SCHEMES[schemes[entry]].operand is not None:
            raise ValueError(
                f"{patterns[entry][0]} is {schemes[entry]}. A router or gate that rounds its "
                "input is not supported."
            )


def _check_nothing_is_left(tensors: Tensors, prefix: str, elsewhere: set[int]) -> None:
    """`elsewhere` are the experts that other processes read, and check."""

    def is_mine(name: str) -> bool:
        expert = re.match(r"experts\.(\d+)\.", name.removeprefix(prefix))
        return expert is None or int(expert[1]) not in elsewhere

    # Transformers saves a shared expert of size 0 as empty tensors.
    unread = filter(is_mine, tensors.unread(prefix))
    if unknown := [name for name in unread if 0 not in tensors.shape(name)]:
        raise ValueError(
            f"The checkpoint has tensors with no place in the layer that {CONFIG} describes: "
            f"{listed(unknown)}. Leaving them out could change the result."
        )


def _read_hash_table(tensors: Tensors, name: str, shape: Shape, num_experts: int) -> np.ndarray:
    table = tensors.read(name, shape, INTEGERS)
    if table.min() < 0 or table.max() >= num_experts:
        raise ValueError(
            f"{name} holds ids from {table.min()} to {table.max()}; "
            f"the experts are 0 to {num_experts - 1}."
        )
    return table.astype(np.int32)


def _cast(array: np.ndarray, dtype: DTypeLike, name: str) -> np.ndarray:
    with np.errstate(over="ignore"):
        cast = array.astype(dtype, copy=False)
    if cast.dtype == np.float16 and np.isinf(cast).any():
        raise ValueError(f"{name} has values too large for float16; use bfloat16 or float32.")
    return cast
