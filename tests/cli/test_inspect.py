import re

import jax
import numpy as np
import pytest

from moe_jax.checkpoints.files import open_files
from moe_jax.checkpoints.layer import read_layer
from moe_jax.checkpoints.stored import Checkpoint as Stored
from moe_jax.checkpoints.survey import survey
from moe_jax.cli import main
from moe_jax.nn import MoE
from tests.checkpoints.folders import FIXTURES, QUANTIZED, Checkpoint
from tests.checkpoints.hub import MODEL, http, serve

FOLDERS = sorted([*FIXTURES.iterdir(), *QUANTIZED.iterdir()])


def inspect(model, capsys):
    """The exit status, the summary's rows, and the rows of each run of like layers."""
    status = main(["inspect", str(model)])
    parts = capsys.readouterr().out.split("\n\n")
    summary, *groups = (dict(re.findall(r"^(\w+) +(.*)$", part, re.MULTILINE)) for part in parts)
    return status, summary, {rows.pop("layers"): rows for rows in groups}


@pytest.fixture
def deepseek():
    """Layer 0 is dense, 1 to 3 have experts, and so has the draft layer."""
    checkpoint = Checkpoint.named("deepseek_v3")
    checkpoint.config["first_k_dense_replace"] = 1
    checkpoint.tensors = {
        name.replace("layers.3.", f"layers.{layer}."): tensor
        for name, tensor in checkpoint.tensors.items()
        for layer in range(1, 5)
    }
    return checkpoint


def test_like_layers_are_described_once(deepseek, tmp_path, capsys):
    status, summary, groups = inspect(deepseek.save(tmp_path), capsys)

    assert status == 0
    assert summary == {
        "model": f"{tmp_path}: deepseek_v3, 4 layers",
        "moe": "1-3",
        "draft": "4",
        "total": "21.19 KiB in the layers that load",
    }
    assert groups == {
        "1-4": {
            "experts": "E=12 H=16 I=4, silu",
            "routing": "k=3 by score, sigmoid, selection bias, 2 of 4 groups, renormalised, "
            "times 2.5",
            "shared": "I=4",
            "format": "router bfloat16; experts bfloat16; shared bfloat16",
            # 13 experts of 3·16·4 and a router of 12·16 in bfloat16, and 12 biases in float32.
            "memory": "5.297 KiB for 2,700 values a layer",
        }
    }


@pytest.mark.filterwarnings("ignore:No one scheme")
@pytest.mark.parametrize(
    "folder", FOLDERS, ids=lambda folder: f"{folder.parent.name}/{folder.name}"
)
def test_the_headers_tell_what_the_layer_will_hold(folder):
    number = Checkpoint.named(folder.name, root=folder.parent).layer
    finding = survey(Stored(open_files(folder), headers_only=True))[number]

    _, state = read_layer(folder, number, None)

    assert finding.refusal is None
    held = sum(leaf.nbytes for leaf in jax.tree.leaves(state))
    # At these widths much of a quantised matrix is padding, which is not counted.
    assert finding.nbytes == held if folder.parent == FIXTURES else finding.nbytes <= held
    for name, array in state.items():
        told = finding.formats[name].replace("dequantised", "float32")
        assert told.startswith(getattr(array, "scheme", None) or array.dtype.name)


def test_the_memory_of_quantised_experts_that_need_no_padding(tmp_path):
    checkpoint, block = Checkpoint.named("mixtral"), "model.layers.1.block_sparse_moe."
    checkpoint.config |= {"hidden_size": 128, "intermediate_size": 128}
    checkpoint.config["quantization_config"] = {"quant_method": "mxfp4"}
    checkpoint.tensors = {block + "gate.weight": np.ones((12, 128), np.float32)}
    for name in (f"{block}experts.{e}.w{n}" for e in range(12) for n in (1, 2, 3)):
        checkpoint.tensors[f"{name}.weight"] = np.ones((128, 64), np.uint8)
        checkpoint.tensors[f"{name}.weight_scale"] = np.ones((128, 4), np.uint8)

    held = jax.tree.leaves(read_layer(checkpoint.save(tmp_path), 1, None)[1])

    assert survey(Stored(open_files(tmp_path)))[1].nbytes == sum(leaf.nbytes for leaf in held)


def test_each_refusal_is_the_loaders_own(deepseek, tmp_path, capsys):
    for layer in (1, 3):
        deepseek.tensors[f"model.layers.{layer}.mlp.experts.7.up_proj.weight"] = np.ones((16, 4))
    deepseek.tensors["model.layers.4.mlp.\x1b[2J"] = np.ones(1)
    deepseek.config["scoring_func"] = "softmax"

    status, summary, groups = inspect(deepseek.save(tmp_path), capsys)

    assert (status, summary["refused"]) == (1, "1, 3-4")
    with pytest.warns(UserWarning) as warned, pytest.raises(ValueError) as refusal:
        MoE.from_pretrained(tmp_path, layer=3)
    assert groups["1, 3"]["refused"] == str(refusal.value).replace("layers.3", "layers.N")
    assert "no place in the layer" in groups["4"]["refused"]
    assert r"mlp.\x1b[2J" in groups["4"]["refused"]
    assert groups["2"]["note"] == str(warned[0].message)
    assert "refused" not in groups["2"]


def test_a_config_without_weights_still_tells_the_shapes(deepseek, tmp_path, capsys):
    (deepseek.save(tmp_path) / "model.safetensors").unlink()
    status, _, groups = inspect(tmp_path, capsys)
    assert status == 1
    assert groups["1-3"]["memory"] == "2,700 values a layer"
    assert "needs model.safetensors" in groups["1-3"]["refused"]


@pytest.mark.parametrize("shard_of", [None, lambda name: f"{len(name) % 2}.safetensors"])
def test_from_the_hub_only_headers_are_fetched(deepseek, shard_of, tmp_path, monkeypatch, capsys):
    hub = serve(tmp_path, monkeypatch)
    deepseek.tensors |= {name: np.zeros(2**19) for name in ("big", "huge")}  # 4 MiB each.
    expected = inspect(deepseek.save(hub.folder, shard_of), capsys)[2]

    status, _, groups = inspect(MODEL, capsys)

    assert (status, groups) == (0, expected)
    assert hub.bytes_sent < 2**18


def test_a_hub_out_of_reach_is_no_refusal(deepseek, tmp_path, monkeypatch, capsys):
    hub = serve(tmp_path, monkeypatch)
    deepseek.save(hub.folder, lambda name: "shard.safetensors")
    hub.troubles["GET", "shard.safetensors"] = http.ReadTimeout("timed out")
    assert main(["inspect", MODEL]) == 2
    assert "ReadTimeout" in capsys.readouterr().err


@pytest.mark.parametrize(
    "header", [b"{", b"[]", b'{"a": {"dtype": 1, "shape": [], "data_offsets": [0, 0]}}']
)
def test_a_bad_header_on_the_hub_is_named(deepseek, header, tmp_path, monkeypatch, capsys):
    hub = serve(tmp_path, monkeypatch)
    path = deepseek.save(hub.folder) / "model.safetensors"
    path.write_bytes(len(header).to_bytes(8, "little") + header)
    status, _, groups = inspect(MODEL, capsys)
    assert status == 1
    assert "not a safetensors file" in groups["1-3"]["refused"]
