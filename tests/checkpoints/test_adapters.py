"""Adapters that PEFT wrote, altered copies of them, and those that `save_adapter` writes."""

import dataclasses
import functools
import json
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors
from flax import nnx
from safetensors.numpy import load_file, save_file

from moe_jax import MoE, save_adapter
from moe_jax.nn.adapters import adapters_of, with_adapters
from moe_jax.parallel import Placement
from tests.checkpoints import hub
from tests.checkpoints.folders import FIXTURES, Checkpoint, contents, worst_token_error
from tests.limits import disk_with_room_for

ADAPTERS = Path(__file__).parent / "adapters"
CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
BLOCK = "base_model.model.model.layers.1.block_sparse_moe."
A = f"{BLOCK}experts.lora_A.weight"


@dataclasses.dataclass
class Adapter:
    config: dict
    tensors: dict
    expected: dict
    base: Path
    layer: int

    @classmethod
    def named(cls, name):
        folder = ADAPTERS / name
        with safetensors.safe_open(folder / "expected.safetensors", "numpy") as file:
            base = file.metadata()["base"]
        config, expected = (
            json.loads((folder / CONFIG).read_bytes()),
            folder / "expected.safetensors",
        )
        tensors, layer = load_file(folder / WEIGHTS), Checkpoint.named(base).layer
        return cls(config, tensors, load_file(expected), FIXTURES / base, layer)

    def save(self, folder):
        folder.mkdir(exist_ok=True)
        (folder / CONFIG).write_text(json.dumps(self.config), "utf-8-sig")
        save_file(self.tensors, folder / WEIGHTS)
        return folder

    def load(self, folder):
        return MoE.from_pretrained(self.base, layer=self.layer, adapter=folder, dtype="float32")


def updates(layer):
    """scale·b·a for each matrix that has factors, by NumPy."""
    found = {}
    for prefix, lora in zip(("", "shared_"), jax.device_get(adapters_of(layer)), strict=True):
        if lora is not None:
            up_a = lora.up_a[:, None] if lora.up_a.ndim < lora.up_b.ndim else lora.up_a
            found[f"{prefix}w13"] = lora.scale * lora.up_b @ up_a
            found[f"{prefix}w2"] = lora.scale * lora.down_b @ lora.down_a
    return found


def merged(layer):
    """Which compiles much sooner than the layer with its factors."""
    plain = layer.with_adapter(None)
    for name, update in updates(layer).items():
        old = np.asarray(getattr(plain, name).get_value())
        getattr(plain, name).set_value(old + update.reshape(old.shape))
    return plain


def assert_same_updates(layer, other):
    same = functools.partial(np.testing.assert_allclose, rtol=1e-5, atol=1e-6)
    jax.tree.map(same, updates(layer), updates(other))


@pytest.mark.parametrize("name", sorted(folder.name for folder in ADAPTERS.iterdir()))
def test_pefts_adapters_give_pefts_outputs_and_can_be_written_again(name, tmp_path):
    adapter = Adapter.named(name)
    layer = adapter.load(ADAPTERS / name)
    assert (
        worst_token_error(layer if name == "patterns" else merged(layer), adapter.expected) < 1e-4
    )

    save_adapter({adapter.layer: layer}, tmp_path / "new", base=adapter.base)
    assert_same_updates(adapter.load(tmp_path / "new"), layer)


@pytest.mark.parametrize("name", ["stacks", "interleaved", "inputs_first", "joined_shared"])
def test_the_tensors_are_written_as_peft_writes_them(name, tmp_path):
    adapter = Adapter.named(name)
    save_adapter(
        {adapter.layer: adapter.load(ADAPTERS / name)}, tmp_path / "new", base=adapter.base
    )
    np.testing.assert_equal(load_file(tmp_path / "new" / WEIGHTS), adapter.tensors)
    config = json.loads((tmp_path / "new" / CONFIG).read_bytes())
    assert config.keys() <= adapter.config.keys()
    assert config["task_type"] == (None if name == "inputs_first" else "CAUSAL_LM")
    assert all(config[key] == adapter.config[key] for key in ("r", "lora_alpha", "rank_pattern"))


@pytest.mark.parametrize("form", ["{e}.{name}", "{name}s.{e}"])
def test_interleaved_factors_mean_the_same_expert_by_expert(form, tmp_path):
    adapter, experts = Adapter.named("interleaved"), "base_model.model.model.layers.1.mlp.experts"
    stacks, adapter.tensors = adapter.tensors, {}
    for name, stem in ("gate_up_proj", f"{experts}.base_layer"), ("down_proj", experts):
        a, b = (stacks[f"{stem}.lora_{factor}.weight"] for factor in "AB")
        for e in range(12):
            module = f"{experts}.{form.format(e=e, name=name)}"
            adapter.tensors[f"{module}.lora_A.weight"] = a[2 * e : 2 * e + 2]
            adapter.tensors[f"{module}.lora_B.weight"] = b[:, e::12].copy()
    assert_same_updates(
        adapter.load(adapter.save(tmp_path)), adapter.load(ADAPTERS / "interleaved")
    )


def test_factors_are_written_in_the_logical_order(tmp_path):
    adapter = Adapter.named("stacks")
    layer = adapter.load(ADAPTERS / "stacks")
    moved = layer.with_placement(Placement.of(np.arange(13)[::-1] % 12, 12))
    save_adapter({1: moved}, tmp_path / "new", base=adapter.base)
    np.testing.assert_equal(load_file(tmp_path / "new" / WEIGHTS), adapter.tensors)


def test_from_the_hub(tmp_path, monkeypatch):
    adapter = Adapter.named("stacks")
    adapter.save(hub.serve(tmp_path, monkeypatch).folder)
    assert_same_updates(adapter.load(hub.MODEL), adapter.load(ADAPTERS / "stacks"))


def test_an_adapter_of_other_layers_leaves_this_one_alone_aloud(tmp_path):
    adapter = Adapter.named("stacks")
    adapter.tensors = {k.replace("layers.1", "layers.11"): v for k, v in adapter.tensors.items()}
    with pytest.warns(UserWarning, match="nothing in the MoE block of layer 1"):
        assert not any(adapters_of(adapter.load(adapter.save(tmp_path))))


@pytest.mark.parametrize(
    ("config", "tensors", "complaint"),
    [
        ({"use_dora": True}, {}, "DoRA is not supported"),
        ({"alora_invocation_tokens": [1]}, {}, "activated LoRA"),
        ({"next_years_config": {"on": 1}}, {}, "next_years_config.*not supported"),
        ({"peft_type": "IA3"}, {}, "IA3.*only LORA"),
        ({"init_lora_weights": "pissa_niter_4"}, {}, "pissa.*weights have been changed"),
        ({"r": 3}, {}, r"rank 3 need floats of shape \(36, 16\)"),
        ({"r": 0}, {}, "r=0"),
        ({"lora_alpha": "3"}, {}, "lora_alpha=.*finite number"),
        ({"rank_pattern": {"(": 2}}, {}, "patterns of rank_pattern.*cannot be used"),
        ({"target_parameters": ["down_proj"]}, {}, "2 pairs.*name 1 of its stacks"),
        ({}, {f"{BLOCK}router.lora_A.weight": np.ones(2)}, "more of the block.*router.lora_A"),
        ({}, {f"{BLOCK}router.weight": np.ones(2)}, "more of the block.*router.weight"),
        ({}, {f"{BLOCK}experts.12.w1.lora_A.weight": np.ones(2)}, "more of the block.*experts.12"),
        ({}, {f"{BLOCK}experts.2.w1.lora_A.weight": np.ones(2)}, "lacks .*w1.lora_B"),
        ({}, {A: np.ones((24, 8), np.int8)}, "is I8 of shape"),
        (
            {},
            {
                f"{BLOCK}experts.2.w2.lora_A.weight": np.ones((2, 8)),
                f"{BLOCK}experts.2.w2.lora_B.weight": np.ones((16, 2)),
            },
            "two pairs",
        ),
    ],
)
def test_what_is_not_plain_lora_on_the_experts_is_named(config, tensors, complaint, tmp_path):
    adapter = Adapter.named("stacks")
    adapter.config |= config
    adapter.tensors |= tensors
    with pytest.raises(ValueError, match=complaint):
        adapter.load(adapter.save(tmp_path))


def test_a_square_stack_of_an_older_peft_is_not_guessed_at(tmp_path):
    adapter = Adapter.named("square_stack")
    adapter.config["peft_version"] = "0.19.0"
    with pytest.raises(ValueError, match=r"exchanged them before 0\.19\.1"):
        adapter.load(adapter.save(tmp_path))


def test_a_pattern_cannot_hang_the_loader(tmp_path, monkeypatch):
    monkeypatch.setattr("moe_jax.checkpoints.patterns._SECONDS", 0.2)
    adapter = Adapter.named("stacks")
    adapter.config["alpha_pattern"] = {"(.*)*(.*)*!": 1}
    with pytest.raises(ValueError, match=r"take over 0\.2 seconds"):
        adapter.load(adapter.save(tmp_path))


def test_a_pickle_is_never_opened(tmp_path):
    adapter = Adapter.named("stacks")
    (adapter.save(tmp_path) / WEIGHTS).rename(tmp_path / "adapter_model.bin")
    with pytest.raises(FileNotFoundError, match=r"pickle.*safe_serialization=True"):
        adapter.load(tmp_path)


def test_what_an_adapter_cannot_hold_is_named(tmp_path):
    adapter = Adapter.named("stacks")
    layer, new = adapter.load(ADAPTERS / "stacks"), tmp_path / "new"
    several = jax.tree.map(lambda factor: np.stack([factor] * 2), adapters_of(layer))
    dbrx = MoE.from_pretrained(FIXTURES / "dbrx", layer=3).with_lora(1, rngs=nnx.Rngs(0))
    for layers, base, complaint in [
        ({1: layer.with_adapter(None)}, adapter.base, "None of the layers"),
        ({1: with_adapters(layer, several)}, adapter.base, r"with_adapter\(index\)"),
        ({3: dbrx}, FIXTURES / "dbrx", "PEFT cannot adapt"),
    ]:
        with pytest.raises(ValueError, match=complaint):
            save_adapter(layers, new, base=base)
    with disk_with_room_for(100), pytest.raises(OSError, match="Cannot write"):
        save_adapter({1: layer}, new, base=adapter.base)
    assert not list(tmp_path.iterdir())

    layer.router.set_value(np.ones((12, 16), np.float32))
    with pytest.warns(UserWarning, match="differs from the base in router"):
        save_adapter({1: layer}, new, base=adapter.base)
    before = contents(new)
    with pytest.raises(FileExistsError):
        save_adapter({1: layer}, new, base=adapter.base)
    assert contents(new) == before
