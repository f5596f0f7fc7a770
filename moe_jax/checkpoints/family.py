"""What a row of the table of model families holds."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from moe_jax.checkpoints.schedules import Schedule, every_layer


@dataclasses.dataclass(frozen=True)
class Modules:
    """How transformers holds the block. PEFT and a `quantization_config` speak of these names.

    Attributes:
        experts: the module with the two stacks, within the layer. None if there is no such one.
        shared: the shared expert's module.
        shared_projections: its gate, up and down. Gate and up may be one, or there may be no gate.
        one_by_one: the gate, up and down under which it loads experts that are not stored as
            stacks. None if it does not.
        is_mistaken: whether PEFT takes the stacks' inputs for their outputs.
        in_adapters: for a module whose own name PEFT would garble, the one that it renames right.
        layers: what precedes a layer's number, if PEFT cannot tell that from the name on disk.
    """

    experts: str | None = "mlp.experts"
    shared: str = "mlp.shared_experts"
    shared_projections: str = "gate_proj up_proj down_proj"
    one_by_one: str | None = "gate_proj up_proj down_proj"
    is_mistaken: bool = False
    in_adapters: Mapping[str, str] = dataclasses.field(default_factory=dict)
    layers: str | None = None


@dataclasses.dataclass(frozen=True)
class Family:
    """One `model_type`.

    Attributes:
        arguments: `MoE`'s, where they are not its defaults. Each is a value or a `Reader`.
        layers: what kind each layer is.
        by_layer: keys of config.json that may hold a list, with a value for each layer.
        drafts: whether draft layers may be stored though config.json does not count any.
        spellings: names of its own for entries of the state, as in `names.py`.
        unused: tensors in the block that no text token meets.
        dense_mlp: whether "mlp" is a dense MLP beside the experts, and not their block.
        transposed: the entries whose stacks its makers store as [E, inputs, outputs].
        interleaved: gate and up rows alternate in a tensor that has this in its name.
        modules: how transformers holds the block.
    """

    arguments: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    layers: Schedule = every_layer
    by_layer: tuple[str, ...] = ()
    drafts: bool = False
    spellings: Mapping[str, str] = dataclasses.field(default_factory=dict)
    unused: tuple[str, ...] = ()
    dense_mlp: bool = False
    transposed: tuple[str, ...] = ()
    interleaved: str | None = None
    modules: Modules = dataclasses.field(default_factory=Modules)

    def but(self, **changes: Any) -> "Family":
        """A relative of this family. What is not one of its fields is one of its `arguments`."""
        fields = {name: changes.pop(name) for name in vars(self) if name in changes}
        return dataclasses.replace(self, arguments={**self.arguments, **changes}, **fields)
