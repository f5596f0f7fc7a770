import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from moe_jax import files
from moe_jax.files import (
    MAX_DEPTH,
    check_writable,
    is_stream,
    read_json_object,
    user_path,
    write_whole,
)
from tests.limits import disk_with_room_for


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def contents(folder="."):
    return {path.name: path.read_text() for path in Path(folder).iterdir()}


def test_a_tilde_is_a_home_or_part_of_a_name_or_an_error(monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    Path("~drafts").mkdir()

    found = [str(user_path(name)) for name in ("~/a", "~a.json", "~drafts/a", "")]

    assert found == ["/home/me/a", "~a.json", "~drafts/a", "."]
    with pytest.raises(FileNotFoundError, match="~no-one/a: there is no user or folder ~no-one"):
        user_path("~no-one/a")


def test_json_is_read_up_to_its_limits_and_no_further():
    def read(depth, spare_bytes):
        text = '{"a": ' + "[" * (depth - 1) + "]" * (depth - 1) + "}"
        Path("a.json").write_text(text)
        return json.dumps(read_json_object("a.json", len(text) + spare_bytes)) == text

    assert read(MAX_DEPTH, 0)
    with pytest.raises(ValueError, match=r"a\.json is larger than the limit"):
        read(MAX_DEPTH, -1)
    for depth in (MAX_DEPTH + 1, 200_000):
        with pytest.raises(ValueError, match=r"a\.json is nested deeper than the limit of 32"):
            read(depth, 0)


def test_writing_keeps_links_owners_and_permissions():
    Path("link").symlink_to("file")
    mask = os.umask(0o027)
    write_whole("link", b"first")
    os.umask(mask)
    assert Path("file").stat().st_mode & 0o777 == 0o640
    Path("file").chmod(0o604)
    owner = (123, 456) if os.geteuid() == 0 else (os.geteuid(), os.getegid())
    os.chown("file", *owner)

    write_whole("link", b"second")

    found = Path("file").stat()
    assert (found.st_mode & 0o777, found.st_uid, found.st_gid) == (0o604, *owner)
    assert Path("link").is_symlink() and contents() == {"file": "second", "link": "second"}


def test_a_full_disk_leaves_the_file_as_it_was():
    Path("file").write_text("old")

    with pytest.raises(OSError, match="Cannot write file: File too large"), disk_with_room_for(9):
        write_whole("file", b"new" * 9)
    with pytest.raises(OSError, match="Cannot write other: "), disk_with_room_for(0):
        check_writable("other")

    assert contents() == {"file": "old"}


def test_ctrl_c_waits_for_the_write_and_then_acts(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: signal.raise_signal(signal.SIGINT))
    before = signal.signal(signal.SIGINT, signal.default_int_handler)

    with pytest.raises(KeyboardInterrupt):
        write_whole("file", b"new")

    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler
    assert contents() == {"file": "new"}


@pytest.mark.parametrize(("name", "left"), [("SIGTERM", ["new"]), ("SIGKILL", ["new", "old"])])
def test_a_kill_in_the_middle_of_a_write_leaves_a_whole_file(name, left):
    program = f"""
import os, runpy, signal
os.fsync = lambda _: signal.raise_signal(signal.{name})
runpy.run_path({files.__file__!r})["write_whole"]("file", b"new")  # Without importing JAX.
"""
    Path("file").write_text("old")

    assert subprocess.run([sys.executable, "-c", program]).returncode == -signal.Signals[name]

    assert contents()["file"] == left[-1] and sorted(contents().values()) == left


def test_a_handler_that_a_library_set_from_c_outlives_a_write():
    """As `jax.distributed` sets one, to notice a preemption."""
    program = f"""
import faulthandler, runpy, signal
faulthandler.register(signal.SIGTERM)
files = runpy.run_path({files.__file__!r})
with files["new_folder"]("folder") as draft:
    files["write_whole"](draft / "file", b"new")
signal.raise_signal(signal.SIGTERM)
"""

    assert subprocess.run([sys.executable, "-c", program]).returncode == 0

    assert contents("folder") == {"file": "new"}


@pytest.mark.parametrize(("file_mode", "folder_mode"), [(0o444, 0o777), (0o666, 0o555)])
def test_what_is_read_only_is_refused(file_mode, folder_mode):
    user = os.geteuid()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "file")
        path.write_text("old")
        path.chmod(file_mode)
        path.parent.chmod(folder_mode)
        os.seteuid(user or 65534)  # Root may write anything.
        try:
            for use in (check_writable, lambda path: write_whole(path, b"new")):
                with pytest.raises(PermissionError, match=f"Cannot write {path}: Permission"):
                    use(path)
        finally:
            os.seteuid(user)
        assert contents(folder) == {"file": "old"}


@pytest.mark.parametrize("name", [".", "loop", "no/folder"])
def test_what_cannot_be_a_file_is_refused(name):
    Path("loop").symlink_to("loop")

    with pytest.raises(OSError, match=f"Cannot write {name}: "):
        check_writable(name)


def test_streams_are_written_to_and_not_replaced(capfd):
    os.mkfifo("pipe")
    reader = os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)
    os.write(1, b"earlier, ")

    write_whole("pipe", b"piped")
    write_whole("/dev/stdout", b"later")

    assert os.read(reader, 99) == b"piped" and Path("pipe").is_fifo()
    assert capfd.readouterr().out == "earlier, later"
    assert is_stream(os.devnull) and not is_stream("new")
    os.close(reader)
