"""What a checkpoint's config and headers say of its layers. No tensor's data is read here."""

import dataclasses
import functools
import numbers

from moe_jax.checkpoints.config import read_config
from moe_jax.checkpoints.encodings import Quantization
from moe_jax.checkpoints.families import family_of
from moe_jax.checkpoints.files import CONFIG, Files
from moe_jax.checkpoints.floats import Entry, check_floats
from moe_jax.checkpoints.names import (
    EXPERT_NUMBER,
    Block,
    find_block,
    find_entry,
    is_per_expert,
    listed,
    names_by_layer,
    spellings,
)
from moe_jax.checkpoints.quantized import PROJECTIONS, EntryEncoding, find_encoding
from moe_jax.checkpoints.schedules import layer_kinds
from moe_jax.checkpoints.spec import LayerSpec, layer_spec
from moe_jax.checkpoints.tensors import INTEGERS, Tensors

# The entries that may be quantised.
_MATRICES = ("w13", "w2", "shared_w13", "shared_w2", *PROJECTIONS)

# These do not always agree with each other or with the tensors, so they only say where to look.
_DRAFT_COUNTS = (
    "num_nextn_predict_layers",
    "num_mtp_layers",
    "mtp_num_hidden_layers",
    "num_mtp_modules",
)


@dataclasses.dataclass(frozen=True)
class StoredLayer:
    """One MoE block. `needed` are those of its tensors that text tokens meet."""

    spec: LayerSpec
    entries: dict[str, Entry]
    encodings: dict[str, EntryEncoding | None]
    needed: list[str]
    block: Block


class Checkpoint:
    """A model's files. Its tensors are not looked at until the config has passed."""

    def __init__(self, files: Files, *, headers_only: bool = False) -> None:
        self.files, self._headers_only = files, headers_only
        self.config = read_config(files.path(CONFIG))
        self.family = family_of(self.config)
        self.kinds = layer_kinds(self.config, self.family.layers)

    @functools.cached_property
    def tensors(self) -> Tensors:
        return Tensors(self.files, headers_only=self._headers_only)

    @functools.cached_property
    def draft_layers(self) -> list[int]:
        """The numbers of the multi-token prediction layers that have experts."""
        if not (self.family.drafts or any(map(self.config.values.get, _DRAFT_COUNTS))):
            return []
        beyond = sorted(layer for layer in self._names if layer >= len(self.kinds))
        return [layer for layer in beyond if self.block(layer).has_experts]

    @property
    def moe_layers(self) -> list[int]:
        """The model's own, without draft layers."""
        return [layer for layer, kind in enumerate(self.kinds) if kind != "dense"]

    def spec(self, layer: int) -> LayerSpec:
        if isinstance(layer, bool) or not isinstance(layer, numbers.Integral):
            raise TypeError(f"layer={layer!r} must be an int.")
        is_own = 0 <= layer < len(self.kinds)
        if not is_own and (layer < 0 or layer not in self.draft_layers):
            drafts = [] if layer < 0 else self.draft_layers
            also = f", and draft layers {listed(list(map(str, drafts)))}" if drafts else ""
            raise ValueError(
                f"There is no layer {layer}: the model has layers 0 to {len(self.kinds) - 1}{also}."
            )
        kind = self.kinds[layer] if is_own else "moe"
        if kind == "dense":
            sparse = ", ".join(map(str, self.moe_layers)) or "none"
            raise ValueError(
                f"Layer {layer} is dense: it has no experts. The MoE layers are: {sparse}."
            )
        return layer_spec(self.config, self.family, layer, hashed=kind == "hash")

    def layer(self, layer: int) -> StoredLayer:
        spec, quantization = self.spec(layer), self.quantization
        block = self.block(layer)
        if not block.names:
            raise ValueError(
                f"The checkpoint has no MoE tensors for layer {layer}, such as "
                f"model.layers.{layer}.mlp.gate.weight. It has: {listed(self.tensors.names)}."
            )
        entries = self._entries(block, spec)
        encodings = self._encodings(entries, quantization)
        unused = block.named(self.family.unused)
        if spec.hash_vocab_size:  # The table leaves a bias nothing to choose.
            unused |= block.named(spellings("selection_bias", self.family, spec))
        needed = [name for name in block.names if name not in unused]
        return StoredLayer(spec, entries, encodings, needed, block)

    def check_headers(self, layer: StoredLayer) -> None:
        """Raise what reading the whole layer would, short of what only its values show."""
        for name, entry in layer.entries.items():
            if name == "hash_table":
                self.tensors.check(entry.patterns[0], entry.shape, INTEGERS)
            elif not layer.encodings.get(name):
                check_floats(self.tensors, entry)
        self.check_nothing_is_left(layer, elsewhere=set())

    def check_nothing_is_left(self, layer: StoredLayer, elsewhere: set[int]) -> None:
        """`elsewhere` are the experts that other processes read, and check."""

        def is_mine(name: str) -> bool:
            expert = EXPERT_NUMBER.search(name)
            return expert is None or int(expert[2]) not in elsewhere

        # Transformers saves a shared expert of size 0 as empty tensors.
        unread = filter(is_mine, self.tensors.unread(layer.needed))
        if unknown := [name for name in unread if 0 not in self.tensors.shape(name)]:
            raise ValueError(
                f"The checkpoint has tensors with no place in the layer that {CONFIG} describes: "
                f"{listed(unknown)}. Leaving them out could change the result."
            )

    @functools.cached_property
    def quantization(self) -> Quantization:
        return Quantization(self.config, self.files)

    @functools.cached_property
    def _names(self) -> dict[int, list[str]]:
        return names_by_layer(self.tensors.names, len(self.kinds))

    def block(self, layer: int) -> Block:
        return find_block(self._names.get(layer, []), layer, self.family)

    def _entries(self, block: Block, spec: LayerSpec) -> dict[str, Entry]:
        entries, mark = {}, self.family.interleaved
        for name, shape in spec.state_shapes().items():
            patterns = find_entry(name, block, self.family, spec)
            halved = spec.activation.gated and name.endswith("13")
            interleaved = mark is not None and mark in patterns[0]
            entries[name] = Entry(name, shape, patterns, halved, interleaved=interleaved)
        stacks = [entries[name] for name in self.family.transposed]
        stacks = [entry for entry in stacks if not is_per_expert(entry.patterns[0])]
        # Such a family's stacks also come the usual way round, and then a shape may show it.
        if not any(map(self._is_plainly_upright, stacks)):
            entries |= {entry.name: dataclasses.replace(entry, transposed=True) for entry in stacks}
        return entries

    def _is_plainly_upright(self, stack: Entry) -> bool:
        name, shape = stack.patterns[0], stack.pattern_shape
        fits = name in self.tensors.names and self.tensors.shape(name) == shape
        return fits and shape[1] != shape[2]

    def _encodings(
        self, entries: dict[str, Entry], quantization: Quantization
    ) -> dict[str, EntryEncoding | None]:
        others = {n for name in entries if name not in _MATRICES for n in entries[name].names}
        return {
            name: find_encoding(self.tensors, entry, quantization, others)
            for name, entry in entries.items()
            if name in _MATRICES
        }
