"""The stored fixtures, and ways to write altered copies of them."""

import dataclasses
import json
from pathlib import Path

import jax
import ml_dtypes
import numpy as np
import safetensors
from flax import nnx
from safetensors.numpy import load_file, save_file

from moe_jax.nn import MoE

FIXTURES = Path(__file__).parent / "fixtures"
QUANTIZED = Path(__file__).parent / "quantized"
NAMES = sorted(folder.name for folder in FIXTURES.iterdir())
INDEX = "model.safetensors.index.json"
DTYPES = {
    "BF16": ml_dtypes.bfloat16,
    "F16": np.float16,
    "F32": np.float32,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E8M0": np.uint8,
    "I8": np.int8,
    "I32": np.int32,
    "I64": np.int64,
    "U8": np.uint8,
}


def load_tensors(path):
    """Unlike `load_file`, this reads fp8."""
    return {
        name: np.frombuffer(tensor["data"], DTYPES[tensor["dtype"]]).reshape(tensor["shape"])
        for name, tensor in safetensors.deserialize(path.read_bytes())
    }


def tensors_in(folder):
    return {k: v for path in folder.glob("*.safetensors") for k, v in load_tensors(path).items()}


def contents(folder):
    files = filter(Path.is_file, folder.rglob("*"))
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


@dataclasses.dataclass
class Checkpoint:
    """A fixture in memory, free to be edited before it is saved."""

    config: dict
    tensors: dict
    expected: dict
    layer: int
    moe_layers: list

    @classmethod
    def named(cls, name, weights="model.safetensors", root=FIXTURES):
        folder = root / name
        with safetensors.safe_open(folder / "expected.safetensors", "numpy") as file:
            case = json.loads(file.metadata()["case"])
        config = json.loads((folder / "config.json").read_bytes())
        expected = load_file(folder / "expected.safetensors")
        return cls(config, load_tensors(folder / weights), expected, **case)

    @property
    def text_config(self):
        config = self.config.get("thinker_config", self.config)
        return config.get("text_config", config)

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


_call = jax.jit(lambda layer, x, ids: layer(x, token_ids=ids))  # Like families share a compile.


def worst_token_error(layer, expected):
    y = _call(layer, expected["x"], expected["token_ids"])
    error = np.linalg.norm(np.asarray(y, np.float32) - expected["y"], axis=-1)
    return (error / np.linalg.norm(expected["y"], axis=-1)).max()


def assert_same_layer(layer, fixture):
    """The layer has the settings and the very bits that the untouched fixture gives."""
    other = MoE.from_pretrained(FIXTURES / fixture, layer=Checkpoint.named(fixture).layer)
    assert nnx.graphdef(layer) == nnx.graphdef(other)
    np.testing.assert_equal(state_of(layer), state_of(other))
