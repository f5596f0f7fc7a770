"""Under which names a changed entry is written, and which of the base's tensors it replaces."""

import dataclasses
from collections.abc import Iterator, Mapping

import numpy as np
from jax.typing import DTypeLike

from moe_jax.checkpoints.encoders import LAYOUTS, Target, can_join, encode
from moe_jax.checkpoints.family import Family
from moe_jax.checkpoints.floats import Entry, held_dtype
from moe_jax.checkpoints.held import Held
from moe_jax.checkpoints.layer import cast
from moe_jax.checkpoints.names import EXPERT_NUMBER, is_per_expert, sibling, stack_names
from moe_jax.checkpoints.quantized import EntryEncoding
from moe_jax.checkpoints.shards import Replacement, Slot
from moe_jax.checkpoints.stored import StoredLayer
from moe_jax.checkpoints.tensors import Tensors, dtype_name
from moe_jax.quant.array import QuantizedArray

FP8, MXFP4, COMPRESSED = "fp8", "mxfp4", "compressed-tensors"

# Each `quant_method`'s fields for the codes of fp8, for other codes, and for the scales.
_FIELDS: Mapping[str, tuple[str, str, str]] = {
    FP8: ("weight", "", "weight_scale_inv"),
    MXFP4: ("", "blocks", "scales"),
    COMPRESSED: ("weight", "weight_packed", "weight_scale"),
}
_VALUES = ("codes", "scales", "zero_points", "input_scale")  # A matrix's other tensors can stay.


@dataclasses.dataclass(frozen=True)
class Change:
    """An entry of one layer whose values are not the base's."""

    number: int
    stored: StoredLayer
    name: str
    held: Held

    def __str__(self) -> str:
        return f"Layer {self.number}'s {self.name}"

    @property
    def entry(self) -> Entry:
        """How it lies in the base."""
        return self.stored.entries[self.name]

    @property
    def encoding(self) -> EntryEncoding | None:
        """In the base. None for floats."""
        return self.stored.encodings.get(self.name)

    @property
    def old_names(self) -> dict[str, list[str]]:
        """The base's tensors for each of its matrices, the codes or floats first."""
        if self.encoding is None:
            return {name: [name] for name in self.entry.names}
        return {
            name: [field.name for field in source.fields.values()] or [name]
            for name, source in self.encoding.sources.items()
        }


def in_floats(entry: Entry) -> Target:
    return Target(entry, [{"codes": pattern} for pattern in entry.patterns])


def as_in_base(change: Change, tensors: Tensors) -> Target | None:
    """The base's own tensors, if they can hold these quantised matrices."""
    array, entry, stored = change.held.value, change.entry, change.encoding
    if stored is None or (held := stored.held) is None:
        return None
    is_alike = (
        all(source.encoding == held for source in stored.sources.values())
        and (held.scheme, held.layout) == (array.scheme, LAYOUTS[array.scheme])
        and held.block == array.block
        and (held.zero_points == "no") == (array.zero_points is None)
        and held.static_input == (array.input_scale is not None)
        and (not entry.is_joined or can_join(entry, array))
    )
    if not is_alike:
        return None
    fields = [stored.sources[pattern.format(e=0)].fields for pattern in entry.patterns]
    types = {role: tensors.dtype(field.name) for role, field in fields[0].items()}
    has_exponents = held.layout == "bytes" and types["scales"] in ("U8", "F8_E8M0")
    if has_exponents or "group_ids" in types or types.get("zero_points") == "I8":
        return None
    names = [
        {role: EXPERT_NUMBER.sub(r"\1{e}.", own[role].name) for role in _VALUES if role in own}
        for own in fields
    ]
    return Target(entry, names)


def by_method(change: Change, method: str, family: Family, *, as_stack: bool) -> Target:
    """The tensors that `method` has for it. Without `as_stack`, each expert gets its own."""
    array, entry = change.held.value, change.entry
    is_quantized = isinstance(array, QuantizedArray)
    if method == FP8 and is_quantized and entry.is_stacked and as_stack:
        # Transformers would rename the codes, but not their scales.
        owner = f"{change.stored.block.stem}{family.modules.experts}"
        stack = stack_names(change.stored.spec)[entry.name]
        entry = Entry(entry.name, entry.shape, [f"{owner}.{stack}"], entry.halved)
    must_part = is_quantized and entry.is_joined and not can_join(entry, array)
    if must_part or (entry.is_stacked and not as_stack):
        entry = _apart(change, family)
    if not is_quantized:
        return in_floats(entry)
    fp8_codes, other_codes, scales = _FIELDS[method]
    layout = LAYOUTS[array.scheme]
    fields = {
        "codes": fp8_codes if layout == "bytes" else other_codes,
        "scales": scales,
        "zero_points": array.zero_points is not None and "weight_zero_point",
        "input_scale": array.input_scale is not None and "input_scale",
        "shape": layout == "packed" and "weight_shape",
    }
    names = [
        {role: sibling(pattern, str(field)) for role, field in fields.items() if field}
        for pattern in entry.patterns
    ]
    return Target(entry, names)


def _apart(change: Change, family: Family) -> Entry:
    """With a matrix for each expert's gate, up and down."""
    entry, first = change.entry, change.entry.patterns[0]
    gate, up, down = "gate_proj", "up_proj", "down_proj"
    if entry.is_routed:
        owner = next(filter(first.startswith, change.stored.block.prefixes)) + "experts.{e}"
        gate, up, down = (family.modules.one_by_one or f"{gate} {up} {down}").split()
    else:
        owner = first.rsplit(".", 2)[0]
    projections = [down] if entry.name.endswith("w2") else [gate, up] if entry.halved else [up]
    patterns = [f"{owner}.{projection}.weight" for projection in projections]
    return Entry(entry.name, entry.shape, patterns, entry.halved)


def replacement(
    change: Change, target: Target, tensors: Tensors, dtype: DTypeLike | None, *, in_place: bool
) -> Replacement:
    """With `in_place`, those of the base's tensors stay that `target` does not name."""
    entry, old = change.entry, change.old_names
    count = entry.shape[0] if entry.is_routed else 1

    def encoded() -> Iterator[dict[str, np.ndarray]]:
        for part in change.held.parts():
            if change.name == "hash_table":
                part = part.astype(tensors.numpy_dtype(entry.patterns[0]))
            elif dtype is not None and not change.held.scheme:
                part = cast(part, held_dtype(change.name, part.dtype, dtype), str(change))
            yield encode(part, target)

    def pieces() -> Iterator[tuple[str, np.ndarray]]:
        for e, arrays in enumerate(encoded()):
            yield from ((pattern.format(e=e), array) for pattern, array in arrays.items())

    added = {}
    for pattern, array in next(encoded()).items():
        stack = (count,) if entry.is_routed and not is_per_expert(pattern) else ()
        for e in range(count if is_per_expert(pattern) else 1):
            name, neighbour = pattern.format(e=e), old[entry.patterns[0].format(e=e)][0]
            shard = tensors.shard_of.get(name, tensors.shard_of[neighbour])
            whole = np.broadcast_to(array, (*stack, *array.shape))
            slot = Slot(shard, dtype_name(array.dtype), whole.shape, whole.nbytes)
            added[name] = _like_the_old(slot, name, tensors) if name in tensors.names else slot
    removed = list(added) if in_place else [name for names in old.values() for name in names]
    return Replacement(removed, added, pieces)


def _like_the_old(slot: Slot, name: str, tensors: Tensors) -> Slot:
    """Writers differ on axes of 1, on flat stacks, and on what they call plain bytes."""
    if np.prod(tensors.shape(name)) != np.prod(slot.shape):
        return slot
    is_bytes = slot.dtype == "U8" and tensors.dtype(name) in ("I8", "F8_E8M0")
    return slot._replace(
        shape=tensors.shape(name), dtype=tensors.dtype(name) if is_bytes else slot.dtype
    )
