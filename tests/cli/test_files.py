"""What the command does to the files that it is given, and how it ends when interrupted."""

import json
import os
import shutil
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from moe_jax.bench.results import Measurement, Results
from moe_jax.cli import main, progress
from tests.checkpoints.folders import FIXTURES, Checkpoint
from tests.limits import a_second_and_little_memory, disk_with_room_for

ROOT = Path(__file__).parents[2]
BENCH = ["bench", "--shapes", "8x8x2x1", "--tokens", "1,2", "--no-ragged-dot"]
EARLIER = (ROOT / "benchmarks/results/recorded.json").read_text()
TUNING = (ROOT / "tests/tuning/version_1.json").read_text()


@pytest.fixture(autouse=True)
def times(tmp_path, monkeypatch):
    """What the cases measure, with nothing compiled. Ctrl-C comes when they run out."""
    left = [1.0, 2.0]

    def measure(trial):
        if not left:
            raise KeyboardInterrupt
        return Measurement(left.pop(0), 0.0)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(progress, "compile_all", lambda works, on_done: works)
    monkeypatch.setattr(progress, "measure", measure)
    return left


def files():
    return {path.name: path.read_text() for path in Path().iterdir()}


def saved(name):
    return [found.microseconds for found in Results.load(Path(name)).measurements.values()]


@pytest.mark.parametrize("cases_done", [0, 1])
def test_earlier_results_stay_until_a_run_has_finished(times, cases_done):
    Path("r.json").write_text(EARLIER)
    del times[cases_done:]

    with pytest.raises(KeyboardInterrupt):
        main([*BENCH, "--json", "r.json"])

    assert Path("r.json").read_text() == EARLIER
    assert saved("r.json.partial") == [1] if cases_done else list(files()) == ["r.json"]
    times += [3.0, 4.0]
    assert main([*BENCH, "--json", "r.json"]) == 0
    assert saved("r.json") == [3, 4] and list(files()) == ["r.json"]


@pytest.mark.parametrize("is_there", [False, True])
def test_a_new_or_empty_file_gets_each_case_as_it_finishes(times, is_there):
    if is_there:
        Path("r.json").touch()
    times.pop()

    with pytest.raises(KeyboardInterrupt):
        main([*BENCH, "--json", "r.json"])

    assert saved("r.json") == [1] and list(files()) == ["r.json"]


def test_a_full_disk_loses_nothing(capsys):
    Path("r.json").write_text(EARLIER)

    with disk_with_room_for(200):
        assert main([*BENCH, "--json", "r.json"]) == 2

    assert files() == {"r.json": EARLIER} and "Cannot write r.json" in capsys.readouterr().err


@pytest.mark.parametrize(
    "held",
    [
        {"r.json": TUNING},
        {"r.json": "my notes"},
        {"r.json": EARLIER.replace("{", '{"note": "mine",', 1)},
        {"r.json": (ROOT / "benchmarks/results/routing.json").read_text()},
        {"r.json": EARLIER, "r.json.partial": "my notes"},
    ],
)
def test_no_other_file_is_overwritten(times, capsys, held):
    for name, text in held.items():
        Path(name).write_text(text)

    assert main([*BENCH, "--json", "r.json"]) == 2

    assert files() == held and len(times) == 2
    assert "It is left as it is" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["no/r.json", ".", "~nobody/no/r.json"])
def test_a_place_that_cannot_be_written_is_refused_before_measuring(times, capsys, name):
    assert main([*BENCH, "--json", name]) == 2

    assert len(times) == 2 and name in capsys.readouterr().err


def test_the_standard_output_gets_one_document_and_nothing_else(capfd):
    assert main([*BENCH, "--json", "/dev/stdout"]) == 0

    printed, errors = capfd.readouterr()
    assert [row["microseconds"] for row in json.loads(printed)["measurements"]] == [1, 2]
    assert "8x8x2x1 in bf16" in errors


def test_ctrl_c_acts_at_once_while_cases_compile():
    program = f"""
import os, sys, time
from moe_jax import cli
from moe_jax.bench import trial
trial._untuned = lambda *_: (os.write(1, b"compiling\\n"), time.sleep(60))
sys.argv[1:] = {[*BENCH, "--json", "r.json"]}
cli.main()
"""
    Path("r.json").write_text(EARLIER)
    environment = os.environ | {"PYTHONPATH": str(ROOT), "FORCE_COLOR": "1", "TERM": "xterm"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # A child inherits "ignore".
    with subprocess.Popen([sys.executable, "-c", program], env=environment, **pipes) as process:
        try:
            assert process.stdout.readline() == "compiling\n"
            process.send_signal(signal.SIGINT)
            _, errors = process.communicate(timeout=5)
        finally:
            process.kill()
            signal.signal(signal.SIGINT, before)

    assert process.returncode == -signal.SIGINT and "Traceback" not in errors
    assert errors.rfind("\x1b[?25h") > errors.rfind("\x1b[?25l")  # The cursor is shown.
    assert files() == {"r.json": EARLIER}


@pytest.mark.parametrize(
    "arguments",
    ["bench --json", "bench --routing", "tune --shapes 8x8x2x1 --out", "run --layer 0"],
)
def test_an_unknown_users_home_is_one_clear_line(capsys, arguments):
    assert main([*arguments.split(), "~no-one/file"]) == 2

    (line,) = capsys.readouterr().err.splitlines()
    assert "~no-one/file: there is no user or folder ~no-one" in line


@pytest.mark.parametrize("name", ["m:100:x", "[bold]m", "a[/b]" + "long " * 20 + "name"])
def test_a_recordings_name_is_printed_as_it_is(monkeypatch, capsys, name):
    Path(name).parent.mkdir(exist_ok=True)
    shutil.copy(ROOT / "benchmarks/data/granite_routing.npz", name)
    monkeypatch.setenv("FORCE_COLOR", "1")  # Only a terminal gets the progress bar.
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "80")

    assert main(["bench", "--shapes", "8x8x32x8", "--tokens", "1", "--routing", name]) == 0

    printed, errors = capsys.readouterr()
    assert name in printed and name[:10] in errors


def test_a_models_folder_is_printed_as_it_is(capsys):
    name = "m:100:[bold]" + "x" * 99
    Path(name).symlink_to(FIXTURES / "mixtral")
    layer = str(Checkpoint.named("mixtral").layer)

    assert main(["run", name, "--layer", layer, "--tokens", "5"]) == 0

    assert name in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run --tokens 1200000000", "limit of 16,777,216 tokens"),
        ("bench --tokens 1,1200000000", "limit of 16,777,216 tokens"),
        ("tune --shapes 8x8x1200000000x1", "size above the limit of 1,048,576"),
        ("bench --shapes 99999x99999x8x1", "3·E·H·I = 239,995,200,024, above the limit"),
        ("bench --shapes mixtral --tokens 9000000", "T·k·(H + I) = 331,776,000,000, above"),
        ("tune --shapes 8x8x99999x1 --tokens 9999", "T·E = 999,890,001, above the limit"),
        ("bench --tokens MANY", "4,097 cases, above the limit of 4,096"),
        ("bench --routing large.npz", "larger than the limit of 1 GiB"),
    ],
)
def test_what_is_past_a_limit_is_refused_at_once(capsys, arguments, message):
    main(["run", "--layer", "0"])  # Starts the device, whose threads take address space.
    with zipfile.ZipFile("large.npz", "w") as archive:
        archive.writestr("ids.npy", b"")
        archive.getinfo("ids.npy").file_size = 2**30 + 1
    arguments = arguments.replace("MANY", ",".join(map(str, range(1, 4098)))).split()

    with a_second_and_little_memory(), pytest.raises(SystemExit, match="2"):
        sys.exit(main(arguments))

    assert message in capsys.readouterr().err


def test_running_out_of_memory_is_one_line(capsys):
    main(["run", "--layer", "0"])

    with a_second_and_little_memory():
        assert main(["bench", "--shapes", "8x8x256x1", "--tokens", "1000000"]) == 1

    assert capsys.readouterr().err.splitlines()[-1].startswith("moe-jax bench: error: out of mem")
