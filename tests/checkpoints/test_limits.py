"""Checkpoints that claim too much are refused at once, in a process that is short of memory."""

import json
import re
import subprocess
import sys

import pytest

from tests.checkpoints.folders import FIXTURES, INDEX, Checkpoint

SHARD = "shard.safetensors"
DEEP = b'{"deep": ' + b"[" * 200_000 + b"]" * 200_000 + b"}"
SCRIPT = """
import json, pathlib, resource, sys, time
from moe_jax.checkpoints.layer import read_layer

pages = int(pathlib.Path("/proc/self/statm").read_text().split()[0])
cap = pages * resource.getpagesize() + 2**29
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
for folder in pathlib.Path(sys.argv[1]).iterdir():
    start = time.process_time()
    try:
        read_layer(folder, 3, None)
    except Exception as error:
        print(json.dumps([folder.name, repr(error), time.process_time() - start]), flush=True)
"""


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


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    root = tmp_path_factory.mktemp("limits")
    for name, (edit, _) in CASES.items():
        edit(Checkpoint.named("deepseek_v3").save(root / name, lambda name: SHARD))
    command = [sys.executable, "-c", SCRIPT, root]
    printed = subprocess.check_output(command, cwd=FIXTURES.parents[2], timeout=120)
    return {name: outcome for name, *outcome in map(json.loads, printed.splitlines())}


@pytest.mark.skipif(sys.platform != "linux", reason="caps memory as Linux does")
@pytest.mark.parametrize("name", CASES)
def test_the_refusal_is_clear_and_quick(name, outcomes):
    error, seconds = outcomes[name]
    assert re.match(f"ValueError.*{CASES[name][1]}", error), error
    assert len(error) < 1000
    assert seconds < 1
