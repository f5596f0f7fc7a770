import re
from pathlib import Path

import pytest

from moe_jax import Tiling, Tuning
from moe_jax.tuning.entry import Entry, Workload
from moe_jax.tuning.file import add_entries
from moe_jax.tuning.record import tiling_for
from tests.limits import disk_with_room_for
from tests.tuning.tunable import entry, tuning

TEXT = (Path(__file__).parent / "version_1.json").read_text()
QWEN = Workload("NVIDIA H100 80GB HBM3", "mosaic", 2048, 768, 128, True, "bfloat16", "fp8_block")
HELD = Entry(QWEN, 1024, 8, Tiling(rows=64, up_features=256)), entry(16, 3)


@pytest.fixture
def path(tmp_path):
    (tmp_path / "my tuning.json").write_text(TEXT)
    return tmp_path / "my tuning.json"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_version_1_loads_however_an_editor_saved_it(path, monkeypatch, encoding, newline):
    monkeypatch.setenv("HOME", str(path.parent))
    path.write_text(TEXT, encoding, newline=newline)

    assert {Tuning.load("~/my tuning.json"), Tuning.load(path)} == {tuning(*HELD)}


def test_saving_writes_version_1_and_keeps_the_times(path):
    add_entries(path, [])

    assert path.read_text() == TEXT


def test_a_new_entry_replaces_only_that_of_the_same_call(path):
    new = [entry(16, 5), entry(16, 6, top_k=2), entry(32, 7), entry(16, 8, device="another")]
    link = path.with_name("link.json")
    link.symlink_to(path)
    path.chmod(0o640)

    add_entries(link, new)

    assert Tuning.load(path) == tuning(HELD[0], *new)
    assert path.stat().st_mode & 0o777 == 0o640
    assert set(path.parent.iterdir()) == {path, link}


@pytest.mark.parametrize("device", ["NVIDIA\xa0H100", " NVIDIA H100"])
def test_a_name_that_only_looks_right_is_spelt_out_in_the_warning(device):
    with pytest.warns(UserWarning, match=re.escape(f"on {device!r}")):
        tiling_for(tuning(entry(16, 3, device=device)), QWEN, 16, 3)


def test_an_unknown_users_home_is_named():
    with pytest.raises(FileNotFoundError, match="there is no user or folder ~no-one"):
        Tuning.load("~no-one/tuning.json")


def test_a_write_that_fails_leaves_the_file_whole(path):
    with pytest.raises(OSError, match=r"my tuning\.json: File too large"), disk_with_room_for(99):
        add_entries(path, [entry(32, 7)])

    assert [file.read_text() for file in path.parent.iterdir()] == [TEXT]


def changed(old, new):
    return TEXT.replace(old, new, 1).encode()


DAMAGED = {
    "not valid JSON": TEXT[:200].encode(),
    r"not valid JSON: Expecting value": b"",
    "not valid JSON.*decode": b"\x93NUMPY\x01",
    "no 'version'": b'{"device": "cpu", "measurements": []}',
    "version 2, and this moe-jax reads version 1": changed('"version": 1', '"version": 2'),
    "entries=null; it must be a list": b'{"version": 1, "entries": null}',
    "entry 1 must be an object, not 3": b'{"version": 1, "entries": [3]}',
    "entry 2 lacks 'device'": changed('"device": "cpu",', ""),
    "entry 2 has tokens=0; it must be a positive": changed('"tokens": 16', '"tokens": 0'),
    'hidden="24"': changed('"hidden": 24', '"hidden": "24"'),
    "top_k=true": changed('"top_k": 8', '"top_k": true'),
    "scheme=8; it must be a string or null": changed('"fp8_block"', "8"),
    "unknown field 'row'. Known: rows,": changed('"rows"', '"row"'),
    "entry 1's 'tiles' has rows=64.5; it must be": changed('"rows": 64', '"rows": 64.5'),
    "rows=-64; it must be a positive": changed('"rows": 64', '"rows": -64'),
    "two values for 'rows'": changed('"rows": 64', '"rows": 32, "rows": 64'),
    "entry 3 gives other tiles": changed(
        "\n ]", "," + TEXT[TEXT.rindex("  {") : -3].replace('"rows": null', '"rows": 8')
    ),
}


@pytest.mark.parametrize("message", DAMAGED)
def test_a_damaged_file_is_named_with_its_fault_and_never_overwritten(path, message):
    path.write_bytes(DAMAGED[message])

    for use in (Tuning.load, lambda path: add_entries(path, [entry(32, 7)])):
        with pytest.raises(ValueError, match=rf"my tuning\.json.*{message}"):
            use(path)

    assert path.read_bytes() == DAMAGED[message]
