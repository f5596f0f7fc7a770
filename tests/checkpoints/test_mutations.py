"""A checkpoint with one thing changed gives the right layer, or an error that names the cause."""

import json
import random
import re

import jax
import pytest

from moe_jax.checkpoints.layer import read_layer
from tests.checkpoints.folders import FIXTURES, INDEX, QUANTIZED, Checkpoint

FORMATS = ("awq", "ct_nvfp4", "ct_w4a16_asym", "fp8_block", "gpt_oss", "gptq_asym")
FOLDERS = [*sorted(FIXTURES.iterdir()), *(QUANTIZED / name for name in FORMATS)]
JUNK = ["x", ["x"], [[1]], {"x": 1}, float("nan"), float("-inf"), 10**40, True, 1.5]
OF_EXPERTS = re.compile(
    "expert|moe|rout|top|group|dense|act|swiglu|scor|mlp|size|layers|model_type"
)
TRIALS = 3  # For each fixture, of each file.

pytestmark = pytest.mark.filterwarnings("ignore:.*does not obey")


class Trial:
    """A fixture in two shards, and the layer that it holds."""

    def __init__(self, fixture, folder):
        self.checkpoint = Checkpoint.named(fixture.name, root=fixture.parent)
        self.folder, self.rng = folder, random.Random(fixture.name)
        self.checkpoint.save(folder, lambda name: f"{len(name) % 2}.safetensors")
        self.spec, self.state = self._read()

    def spec_with(self, file, content, *causes):
        """None if it is refused, for one of `causes`. Its weights must be the fixture's."""
        path = self.folder / file
        original = path.read_bytes()
        path.write_bytes(content)
        try:
            spec, state = self._read()
        except (ValueError, FileNotFoundError) as error:
            assert any(cause in str(error) for cause in causes), (error, causes)
            return None
        finally:
            path.write_bytes(original)
        assert state == self.state, causes
        return spec

    def garbled(self, content, end):
        """Cut off, or with one byte changed, before `end`."""
        at = self.rng.randrange(end)
        rest = bytes([self.rng.randrange(256)]) + content[at + 1 :]
        return content[:at] + self.rng.choice([b"", rest])

    def _read(self):
        spec, state = read_layer(self.folder, self.checkpoint.layer, None)
        return spec, [(a.dtype, a.shape, a.tobytes()) for a in jax.tree.leaves(state)]


@pytest.fixture(params=FOLDERS, ids=lambda folder: f"{folder.parent.name}/{folder.name}")
def trial(request, tmp_path):
    return Trial(request.param, tmp_path)


def mutate_config(trial):
    config, rng = trial.checkpoint.text_config, trial.rng
    key = rng.choice(sorted(filter(OF_EXPERTS.search, config)))
    value = config[key]

    def spec_with(changed, *causes):
        config.pop(key)
        config.update(changed)
        content = json.dumps(trial.checkpoint.config).encode()
        config[key] = value
        return trial.spec_with("config.json", content, key, *causes)

    # Junk is refused by its key, unless the layer owes nothing to that key.
    fair = {bool: True, float: 1.5, list: 1.5}.get(type(value))
    junk = [other for other in JUNK if other != fair]
    assert spec_with({key: rng.choice(junk)}, "has ") in (None, trial.spec), key

    # Another value of its kind may be a fair setting, but cannot change which weights are read.
    misfits = ("config.json", "checkpoint lacks", "has shape", "is dense", "no layer")
    spec_with(rng.choice([{}, {key: None}]), *misfits)
    if type(value) in (int, float):
        spec = spec_with({key: value + 1}, *misfits) or trial.spec
        changed = [new for name, new in vars(spec).items() if new != getattr(trial.spec, name)]
        assert all(str(value + 1) in str(new) for new in changed), key


def mutate_quantization(trial):
    """Junk anywhere in its settings is refused, or they were not needed."""
    owner, key = trial.checkpoint.config, "quantization_config"
    while isinstance(owner[key], dict) and owner[key] and trial.rng.random() < 0.9:
        owner, key = owner[key], trial.rng.choice(sorted(owner[key]))
    value = owner[key]
    owner[key] = trial.rng.choice([other for other in JUNK if other is not True])
    content = json.dumps(trial.checkpoint.config).encode()
    owner[key] = value
    assert trial.spec_with("config.json", content, "config.json") in (None, trial.spec), key


def mutate_index(trial):
    rng, content = trial.rng, (trial.folder / INDEX).read_bytes()
    shard_of = json.loads(content)["weight_map"]
    name = rng.choice(sorted(shard_of))
    shard = shard_of.pop(name)
    places = [
        *JUNK,
        None,
        "0.safetensors",
        "1.safetensors",
        "config.json",
        f"../{shard}",
        "\0",
        ".",
    ]
    changes = [
        {},
        {name: rng.choice(places)},
        {name + "x": shard},
        {name: shard, name + "x": shard},
    ]
    changed = json.dumps({"weight_map": shard_of | rng.choice(changes)}).encode()
    if rng.random() < 0.3:
        changed = trial.garbled(content, len(content))
    causes = (INDEX, "lacks", "has no file", "not a safetensors file", "more than once")
    assert trial.spec_with(INDEX, changed, *causes) in (None, trial.spec)


def mutate_header(trial):
    rng = trial.rng
    file = rng.choice(sorted(path.name for path in trial.folder.glob("*.safetensors")))
    content = (trial.folder / file).read_bytes()
    end = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(content[8:end])
    name = rng.choice(sorted(header))
    info = header.pop(name)
    changes = [
        {rng.choice(sorted(info)): rng.choice([*JUNK, None])},
        {"dtype": rng.choice(["I16", "F32", "F8_E4M3", "BOOL"])},
        {"shape": rng.choice([info["shape"][::-1], [*info["shape"], 1], [*info["shape"], 2]])},
        {
            "data_offsets": [
                offset + rng.choice([-2, 0, 2, 2**40]) for offset in info["data_offsets"]
            ]
        },
    ]
    tensor = rng.choice([{}, {name + "x": info}, *({name: info | change} for change in changes)])
    text = json.dumps(header | tensor).encode()
    changed = len(text).to_bytes(8, "little") + text + content[end:]
    if rng.random() < 0.3:
        changed = trial.garbled(content, end)
    assert trial.spec_with(file, changed, file, name) in (None, trial.spec)


def test_one_change_to_the_config_the_index_or_a_header(trial):
    for _ in range(TRIALS):
        mutate_config(trial)
        mutate_index(trial)
        mutate_header(trial)
        if "quantization_config" in trial.checkpoint.config:
            mutate_quantization(trial)
