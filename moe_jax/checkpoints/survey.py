"""What each MoE layer of a checkpoint would load as, from its config and headers alone."""

import dataclasses
import math
import warnings

from moe_jax.checkpoints.floats import Entry, check_floats, held_dtype
from moe_jax.checkpoints.spec import LayerSpec
from moe_jax.checkpoints.stored import Checkpoint, StoredLayer
from moe_jax.checkpoints.tensors import Tensors


@dataclasses.dataclass(frozen=True)
class Finding:
    """As much of one layer as is known. The values in its tensors may still be refused.

    Attributes:
        formats: for each entry of the state, the scheme or the dtype in which it is held.
        nbytes: of the state, loaded with no `dtype`.
        notes: the warnings that loading gives.
    """

    spec: LayerSpec | None = None
    formats: dict[str, str] = dataclasses.field(default_factory=dict)
    nbytes: int | None = None
    notes: tuple[str, ...] = ()
    refusal: str | None = None


def survey(checkpoint: Checkpoint) -> dict[int, Finding]:
    """By layer number, draft layers included. A Hub out of reach is an error, and no refusal."""
    try:
        checkpoint.tensors.fetch_headers()
        layers, trouble = [*checkpoint.moe_layers, *checkpoint.draft_layers], None
    except (ValueError, FileNotFoundError) as error:
        layers, trouble = checkpoint.moe_layers, str(error)
    return {layer: _find(checkpoint, layer, trouble) for layer in layers}


def _find(checkpoint: Checkpoint, layer: int, trouble: str | None) -> Finding:
    found = Finding(refusal=trouble)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        try:
            found = dataclasses.replace(found, spec=checkpoint.spec(layer))
            if trouble is None:
                stored = checkpoint.layer(layer)
                checkpoint.check_headers(stored)
                held = {name: _held(checkpoint.tensors, stored, name) for name in stored.entries}
                formats = {name: kind for name, (kind, _) in held.items()}
                found = Finding(stored.spec, formats, sum(size for _, size in held.values()))
        except (ValueError, FileNotFoundError) as error:
            found = dataclasses.replace(found, refusal=str(error))
    notes = dict.fromkeys(str(note.message) for note in caught if note.category is UserWarning)
    return dataclasses.replace(found, notes=tuple(notes))


def _held(tensors: Tensors, layer: StoredLayer, name: str) -> tuple[str, int]:
    """An entry's format and bytes, once its headers have passed."""
    entry: Entry = layer.entries[name]
    if name == "hash_table":
        return "int32", 4 * math.prod(entry.shape)
    if encoding := layer.encodings.get(name):
        return encoding.description, encoding.nbytes
    dtype = held_dtype(name, check_floats(tensors, entry), None)
    return dtype.name, dtype.itemsize * math.prod(entry.shape)
