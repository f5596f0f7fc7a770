import huggingface_hub
import pytest

from moe_jax.nn import MoE
from tests.checkpoints.folders import INDEX, Checkpoint, assert_same_layer
from tests.checkpoints.hub import MODEL, http, serve

SINGLE, SHARD = "model.safetensors", "shard.safetensors"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    return serve(tmp_path, monkeypatch)


def publish(hub, *, sharded):
    Checkpoint.named("mixtral").save(hub.folder, (lambda name: SHARD) if sharded else None)


def go_offline(monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)


@pytest.mark.parametrize("file", ["config.json", SINGLE, INDEX, SHARD])
@pytest.mark.parametrize(
    ("method", "trouble", "cause"),
    [
        ("HEAD", http.ReadTimeout("timed out"), "ReadTimeout: timed out"),
        ("GET", http.ReadTimeout("timed out"), "ReadTimeout: timed out"),
        ("HEAD", http.ConnectError("no route"), "ConnectError: no route"),
        ("HEAD", http.Response(503), "503"),
    ],
    ids=["timeout", "timeout on the way", "no network", "server down"],
)
def test_a_file_out_of_reach_is_not_called_missing(hub, file, method, trouble, cause):
    publish(hub, sharded=file != SINGLE)
    hub.troubles[method, file] = trouble
    with pytest.raises(ConnectionError, match=f"{file} of {MODEL} .* not be fetched.*{cause}"):
        MoE.from_pretrained(MODEL, layer=1)


def test_offline_an_uncached_revision_is_named(hub, monkeypatch):
    publish(hub, sharded=False)
    MoE.from_pretrained(MODEL, layer=1)
    go_offline(monkeypatch)
    with pytest.raises(ConnectionError, match=r"revision 'v2' is not in the cache.*offline"):
        MoE.from_pretrained(MODEL, layer=1, revision="v2")


def test_offline_the_shards_in_the_cache_are_enough(hub, monkeypatch):
    publish(hub, sharded=True)
    for file in ("config.json", INDEX, SHARD):
        huggingface_hub.hf_hub_download(MODEL, file)
    go_offline(monkeypatch)
    assert_same_layer(MoE.from_pretrained(MODEL, layer=1), "mixtral")


def test_a_gated_model_is_not_called_missing(hub):
    hub.troubles["HEAD", "config.json"] = http.Response(403, headers={"X-Error-Code": "GatedRepo"})
    with pytest.raises(PermissionError, match="gated"):
        MoE.from_pretrained(MODEL, layer=1)


def test_what_the_hub_does_not_have_is_called_missing(hub):
    publish(hub, sharded=True)
    (hub.folder / SHARD).unlink()
    with pytest.raises(FileNotFoundError, match=f"has no {SHARD} of {MODEL}"):
        MoE.from_pretrained(MODEL, layer=1)
    with pytest.raises(FileNotFoundError, match=r"no folder someone/else, .* no such model"):
        MoE.from_pretrained("someone/else", layer=1)


def test_offline_the_cache_remembers_what_the_hub_does_not_have(hub, monkeypatch):
    publish(hub, sharded=False)
    (hub.folder / SINGLE).unlink()
    for _ in ("online", "offline"):
        with pytest.raises(FileNotFoundError, match=f"needs {SINGLE} or"):
            MoE.from_pretrained(MODEL, layer=1)
        go_offline(monkeypatch)
