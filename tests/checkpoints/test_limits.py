"""Checkpoints that claim too much are refused at once, on a machine that is short of memory."""

import json

import pytest

from moe_jax.nn import MoE
from tests.checkpoints.folders import INDEX, Checkpoint
from tests.limits import a_second_and_little_memory

SHARD = "shard.safetensors"
DEEP = b'{"deep": ' + b"[" * 200_000 + b"]" * 200_000 + b"}"


def setting(**changes):
    def edit(folder):
        path = folder / "config.json"
        path.write_text(json.dumps(json.loads(path.read_bytes()) | changes))

    return edit


def content(name, start, size=None):
    """Up to `size` the file is a hole, which takes no room on disk."""

    def edit(folder):
        with (folder / name).open("wb") as file:
            file.write(start)
            file.truncate(size)

    return edit


def header(text):
    return content(SHARD, len(text).to_bytes(8, "little") + text)


def one_tensor(**fields):
    info = {"dtype": "F32", "shape": [0], "data_offsets": [0, 0], **fields}
    return json.dumps({"a": info}).encode()


MANY_SHARDS = json.dumps({"weight_map": {n: str(n) for n in range(20_000)}}).encode()
CASES = {
    "experts": (setting(n_routed_experts=1_200_000_000), "n_routed_experts=.* limit is 16384"),
    "layers": (setting(num_hidden_layers=10**10), "num_hidden_layers=.* limit is 4096"),
    "listed layers": (setting(mlp_layer_types=["sparse"] * 10**6), "limit is 4096"),
    "width": (setting(hidden_size=10**30), "hidden_size=.* limit is 16777216"),
    "shared experts": (setting(n_shared_experts=10**12), "n_shared_experts=.* limit"),
    "experts at the limit": (setting(n_routed_experts=2**14), "lacks .*experts.12"),
    "width at the limit": (setting(hidden_size=2**24), "has shape"),
    "long value": (setting(hidden_size="9" * 10**7), "hidden_size=.* whole number"),
    "config bytes": (content("config.json", b"{", 2**33), "config.json .* limit of 16 MiB"),
    "config depth": (content("config.json", DEEP), "config.json is nested deeper"),
    "index bytes": (content(INDEX, b"{", 2**33), "index.json .* limit of 256 MiB"),
    "index depth": (content(INDEX, DEEP), "index.json is nested deeper"),
    "shards": (content(INDEX, MANY_SHARDS), "20000 shards; the limit is 16384"),
    "header bytes": (content(SHARD, (2**32).to_bytes(8, "little"), 2**33), "limit is 100000000"),
    "header depth": (header(DEEP), "not a safetensors file"),
    "field depth": (header(one_tensor(x="?").replace(b'"?"', DEEP)), "not a safetensors file"),
    "header shape": (header(one_tensor(shape=[2**40] * 2)), "not a safetensors file"),
}


@pytest.mark.parametrize("name", CASES)
def test_the_refusal_is_clear_and_quick(name, tmp_path):
    edit, complaint = CASES[name]
    edit(Checkpoint.named("deepseek_v3").save(tmp_path, lambda name: SHARD))
    with a_second_and_little_memory(), pytest.raises(ValueError, match=complaint) as refusal:
        MoE.from_pretrained(tmp_path, layer=3)
    assert len(str(refusal.value)) < 1000
