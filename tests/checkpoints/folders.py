"""The stored fixtures, and ways to write altered copies of them."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import safetensors
from flax import nnx
from safetensors.numpy import load_file, save_file

from moe_jax.nn import MoE

FIXTURES = Path(__file__).parent / "fixtures"
INDEX = "model.safetensors.index.json"


@dataclasses.dataclass
class Checkpoint:
    """A fixture in memory, free to be edited before it is saved."""

    config: dict
    tensors: dict
    expected: dict
    layer: int
    moe_layers: list

    @classmethod
    def named(cls, name, weights="model.safetensors"):
        folder = FIXTURES / name
        with safetensors.safe_open(folder / "expected.safetensors", "numpy") as file:
            case = json.loads(file.metadata()["case"])
        config = json.loads((folder / "config.json").read_bytes())
        expected = load_file(folder / "expected.safetensors")
        return cls(config, load_file(folder / weights), expected, **case)

    def save(self, folder, shard_of=None):
        """Write one file, or shards and an index if `shard_of` maps tensor names to files."""
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(json.dumps(self.config, indent=2))
        files = {name: shard_of(name) if shard_of else "model.safetensors" for name in self.tensors}
        for file in set(files.values()):
            held = [name for name in files if files[name] == file]
            save_file({name: self.tensors[name].copy() for name in held}, folder / file)
        if shard_of:
            (folder / INDEX).write_text(json.dumps({"weight_map": files}))
        return folder

    def load(self, folder, **options):
        return MoE.from_pretrained(self.save(folder), **{"layer": self.layer, **options})


def state_of(layer):
    return {name: np.asarray(value) for name, value in nnx.to_pure_dict(nnx.state(layer)).items()}


def assert_same_layer(layer, fixture):
    """The layer has the settings and the very bits that the untouched fixture gives."""
    other = MoE.from_pretrained(FIXTURES / fixture, layer=Checkpoint.named(fixture).layer)
    assert nnx.graphdef(layer) == nnx.graphdef(other)
    np.testing.assert_equal(state_of(layer), state_of(other))
