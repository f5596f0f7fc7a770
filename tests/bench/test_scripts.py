"""The scripts in benchmarks/ treat their files as the command does."""

import importlib
import shutil
import sys
import zipfile
from pathlib import Path

import pytest

from benchmarks import compare
from benchmarks.peers.sglang import wheel
from tests.limits import disk_with_room_for

RESULTS = Path(__file__).parents[2] / "benchmarks/results"
WRITERS = ["compile_time", "dispatch", "grouped_matmul", "perplexity", "routing", "train_lm"]
WRITERS += ["train_schemes", "whole_model"]


@pytest.fixture
def refusal(tmp_path, monkeypatch, capsys):
    def run(script, *arguments):
        monkeypatch.setattr(sys, "argv", [script, *map(str, arguments)])
        with pytest.raises(SystemExit, match="2"):
            importlib.import_module(f"benchmarks.{script}").main()
        return capsys.readouterr().err

    monkeypatch.chdir(tmp_path)
    return run


@pytest.mark.parametrize("script", WRITERS)
def test_a_script_takes_its_own_results_and_refuses_the_others(refusal, script):
    for writer in WRITERS:
        shutil.copy(RESULTS / f"{writer}.json", "r.json")

        errors = refusal(script, "--out", "r.json", "--stop-here")

        assert ("unrecognized arguments" if writer == script else "left as it is") in errors
    assert "Cannot write no/r.json" in refusal(script, "--out", "no/r.json", "--stop-here")


@pytest.mark.parametrize(
    "command",
    [
        *(f"{script} --out" for script in (*WRITERS, "compare", "chart r.json")),
        *("report", "chart", "dispatch_balance --routing", "peers.sglang.wheel in.whl"),
        "compare --out r.json --sglang-wheel",
    ],
)
def test_an_unknown_users_home_is_named(refusal, command):
    zipfile.ZipFile("in.whl", "w").close()

    assert "there is no user or folder ~no-one" in refusal(*command.split(), "~no-one/a.svg")


def test_an_interrupted_comparison_keeps_the_earlier_one(tmp_path, monkeypatch):
    def interrupt(jobs, patience):
        raise KeyboardInterrupt

    monkeypatch.setattr(compare, "take_turns", interrupt)
    monkeypatch.setattr(compare, "_share", lambda device: None)
    out = shutil.copy(RESULTS / "forward.json", tmp_path)

    with pytest.raises(KeyboardInterrupt):
        compare.main(["--peers", "--shapes", "8x8x2x1", "--out", str(out)])

    assert Path(out).read_bytes() == (RESULTS / "forward.json").read_bytes()


def test_a_full_disk_keeps_the_earlier_chart(refusal):
    importlib.import_module("benchmarks.chart")  # Matplotlib may write its cache of fonts.
    Path("chart.svg").write_text("<svg/>")

    with disk_with_room_for(999):
        errors = refusal("chart", RESULTS / "skewed.json", "--out", "chart.svg")

    assert "File too large" in errors and Path("chart.svg").read_text() == "<svg/>"


def test_the_loss_chart_draws_every_scheme_and_refuses_other_results(refusal):
    from benchmarks import loss_chart

    loss_chart.main([str(RESULTS / "train_schemes.json"), "--out", "losses.svg"])

    assert all(name in Path("losses.svg").read_text() for name in ("fp8_block", "int4_w4a16"))
    assert "holds no curves" in refusal("loss_chart", RESULTS / "routing.json", "--out", "a.svg")


def test_a_wheel_is_trimmed_into_another_file_and_never_over_itself(refusal):
    kept = f"sglang-{wheel.VERSION}.dist-info/METADATA"
    with zipfile.ZipFile("in.whl", "w") as archive:
        archive.writestr(kept, "sglang")
        archive.writestr("unused.py", "")

    assert "is no trimmed wheel" in refusal("peers.sglang.wheel", "in.whl", "in.whl")

    with zipfile.ZipFile("in.whl") as whole:
        for _ in range(2):
            wheel.trim(whole, Path("out.whl"))
        assert whole.namelist() == [kept, "unused.py"]
    assert zipfile.ZipFile("out.whl").namelist() == [kept]
