import codecs
import json
import subprocess
import sys
from unittest import mock

import huggingface_hub
import numpy as np
import pytest

from moe_jax.nn import MoE
from tests.checkpoints.folders import FIXTURES, INDEX, Checkpoint, assert_same_layer

COMMIT = "c0ffee"


def shard_of(name):
    if not name.startswith("model.layers.1."):
        return "other.safetensors"
    return "down.safetensors" if ".w2." in name else "up.safetensors"


@pytest.fixture
def mixtral():
    """Layer 1, among tensors whose names come close to its own."""
    checkpoint = Checkpoint.named("mixtral")
    for name in list(checkpoint.tensors):
        for neighbour in ("model.layers.11.", "mtp.layers.1.", "vision_model.model.layers.1."):
            checkpoint.tensors[name.replace("model.layers.1.", neighbour)] = np.zeros(1)
    return checkpoint


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """A stand-in for the Hub that serves one snapshot folder and logs what it hands out."""
    snapshot, downloads = tmp_path / "snapshots" / COMMIT, []

    def download(repo_id, filename, *, revision):
        if repo_id != "someone/tiny":
            raise OSError("Repository Not Found")
        if revision not in (None, "v2", COMMIT):
            raise huggingface_hub.errors.RevisionNotFoundError(revision, response=mock.MagicMock())
        if not (snapshot / filename).exists():
            raise huggingface_hub.errors.EntryNotFoundError(filename)
        downloads.append((filename, revision))
        return str(snapshot / filename)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    return snapshot, downloads


def test_only_this_layers_tensors_are_read(mixtral, tmp_path):
    assert_same_layer(mixtral.load(tmp_path), "mixtral")


def test_only_this_layers_shards_are_opened(mixtral, tmp_path):
    (mixtral.save(tmp_path, shard_of) / "other.safetensors").unlink()
    assert_same_layer(MoE.from_pretrained(tmp_path, layer=1), "mixtral")


@pytest.mark.parametrize(
    ("sharding", "files"),
    [(None, ["model.safetensors"]), (shard_of, [INDEX, "up.safetensors", "down.safetensors"])],
)
def test_a_hub_id_fetches_only_what_the_layer_needs_from_one_commit(mixtral, hub, sharding, files):
    snapshot, downloads = hub
    mixtral.save(snapshot, sharding)
    assert_same_layer(MoE.from_pretrained("someone/tiny", layer=1), "mixtral")
    assert downloads[0] == ("config.json", None)
    assert set(downloads[1:]) == {(file, COMMIT) for file in ["config.json", *files]}


def test_a_revision_is_pinned_to_its_commit(mixtral, hub):
    snapshot, downloads = hub
    mixtral.save(snapshot)
    assert_same_layer(MoE.from_pretrained("someone/tiny", layer=1, revision="v2"), "mixtral")
    assert downloads[0] == ("config.json", "v2")
    assert {revision for _, revision in downloads[1:]} == {COMMIT}


def test_a_revision_must_be_one_of_a_hub_model(hub):
    with pytest.raises(FileNotFoundError, match="someone/tiny has no revision 'v3'"):
        MoE.from_pretrained("someone/tiny", layer=1, revision="v3")
    with pytest.raises(ValueError, match=r"revision='main' is for a Hub id, but .* is a folder"):
        MoE.from_pretrained(FIXTURES / "mixtral", layer=1, revision="main")


def test_an_unknown_keyword_is_named_beside_the_known_ones():
    with pytest.raises(TypeError, match=r"takes no torch_dtype=.* dtype, .* mesh, axis, .* chunks"):
        MoE.from_pretrained(FIXTURES / "mixtral", layer=1, torch_dtype="bfloat16")
    with pytest.raises(TypeError, match=r"quantized takes no groupsize=.* shared, group_size"):
        MoE.from_pretrained(FIXTURES / "mixtral", layer=1).quantized("mxfp4", groupsize=32)


def test_a_bad_layer_number_fetches_no_weights(mixtral, hub):
    snapshot, downloads = hub
    mixtral.save(snapshot)
    with pytest.raises(ValueError, match="no layer 4"):
        MoE.from_pretrained("someone/tiny", layer=4)
    assert {file for file, _ in downloads} == {"config.json"}


def test_neither_a_folder_nor_a_model(hub):
    with pytest.raises(FileNotFoundError, match=r"no folder someone/else.*Hub.*Not Found"):
        MoE.from_pretrained("someone/else", layer=1)


@pytest.mark.parametrize("kind", [str, lambda path: path])
def test_a_missing_folder(kind, tmp_path):
    with pytest.raises(FileNotFoundError, match=r"no folder .*absent"):
        MoE.from_pretrained(kind(tmp_path / "absent"), layer=1)


def test_a_file_in_place_of_the_folder():
    with pytest.raises(NotADirectoryError, match="give the folder"):
        MoE.from_pretrained(FIXTURES / "mixtral" / "model.safetensors", layer=1)


def test_links_out_of_the_folder_work_as_in_the_hubs_cache(mixtral, tmp_path):
    (tmp_path / "snapshot").mkdir()
    for blob in mixtral.save(tmp_path / "blobs", shard_of).iterdir():
        (tmp_path / "snapshot" / blob.name).symlink_to(f"../blobs/{blob.name}")
    assert_same_layer(MoE.from_pretrained(tmp_path / "snapshot", layer=1), "mixtral")


@pytest.mark.parametrize(
    "shard", ["../model.safetensors", "{}/model.safetensors", "a/../../b", "..\\b", "C:b", ""]
)
def test_a_shard_may_not_lie_outside_the_folder(mixtral, tmp_path, shard):
    mixtral.save(tmp_path)
    folder = mixtral.save(tmp_path / "inner", shard_of)
    weight_map = dict.fromkeys(mixtral.tensors, shard.format(tmp_path))
    (folder / INDEX).write_text(json.dumps({"weight_map": weight_map}))
    with pytest.raises(ValueError, match="must lie in the same folder"):
        MoE.from_pretrained(folder, layer=1)


@pytest.mark.parametrize(
    "encode",
    [
        lambda config: json.dumps(config, indent=2).replace("\n", "\r\n").encode(),
        lambda config: codecs.BOM_UTF8 + json.dumps(config).encode(),
        lambda config: json.dumps(config).encode("utf-16"),
        lambda config: json.dumps(dict(reversed(config.items()))).encode(),
        lambda config: json.dumps({"hidden_size": 99, "text_config": config}).encode(),
    ],
    ids=["crlf", "bom", "utf-16", "key order", "text_config"],
)
def test_configs_as_people_save_them(mixtral, tmp_path, encode):
    (mixtral.save(tmp_path) / "config.json").write_bytes(encode(mixtral.config))
    assert_same_layer(MoE.from_pretrained(tmp_path, layer=1), "mixtral")


def test_a_path_with_a_tilde_and_spaces(mixtral, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    mixtral.save(tmp_path / "my models" / "tiny {é}")
    assert_same_layer(MoE.from_pretrained("~/my models/tiny {é}/", layer=1), "mixtral")


@pytest.mark.parametrize(
    ("file", "damage", "error", "message"),
    [
        ("up.safetensors", lambda data: data[:-1], ValueError, "up.safetensors .* cut off"),
        ("up.safetensors", lambda data: data[:100], ValueError, r"\(100 bytes\) is cut off"),
        ("up.safetensors", lambda data: b"", ValueError, "cut off"),
        ("up.safetensors", None, FileNotFoundError, "no file up.safetensors"),
        ("config.json", lambda data: data[:-9], ValueError, "config.json is not valid JSON"),
        ("config.json", lambda data: b"[]", ValueError, "must be a JSON object"),
        ("config.json", None, FileNotFoundError, "no file config.json"),
        (INDEX, lambda data: b"{}", ValueError, "needs a 'weight_map'"),
        (INDEX, lambda data: data.replace(b'"down', b'"up'), ValueError, "w2.* does not hold it"),
        (INDEX, None, FileNotFoundError, "needs model.safetensors or"),
    ],
)
def test_a_damaged_or_missing_file_is_named(mixtral, tmp_path, file, damage, error, message):
    path = mixtral.save(tmp_path, shard_of) / file
    if damage is None:
        path.unlink()
    else:
        path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(error, match=message):
        MoE.from_pretrained(tmp_path, layer=1)


def test_reading_needs_neither_torch_nor_flax():
    script = (
        "import sys; sys.modules.update(torch=None, transformers=None, flax=None);"
        "from moe_jax.checkpoints.layer import read_layer;"
        "print(read_layer(sys.argv[1], 1, None)[1]['w13'].dtype)"
    )
    command = [sys.executable, "-c", script, FIXTURES / "mixtral"]
    assert subprocess.check_output(command, cwd=FIXTURES.parents[2], text=True) == "bfloat16\n"
