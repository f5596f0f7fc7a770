import re
import subprocess
import sys
from pathlib import Path

import pytest

from moe_jax.cli import main, run
from tests.checkpoints.folders import FIXTURES, QUANTIZED, Checkpoint


def rows_of(printed):
    return dict(re.findall(r"^(\w+) +(.*?) *$", printed, re.MULTILINE))


def test_run_reports_backend_error_load_and_time():
    command = [sys.executable, "-m", "moe_jax", "run", "--tokens", "24", "--backend", "xla"]

    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])

    assert done.returncode == 0, done.stderr
    rows = rows_of(done.stdout)
    assert rows["backend"].startswith("xla: ")
    assert 1e-4 < float(rows["error"].split()[0]) < 2e-2
    assert sum(map(int, rows["load"].split())) == 24 * 2
    assert float(rows["time"].split()[0]) > 0


def test_run_takes_a_checkpoints_layer_even_one_that_routes_by_token_id(capsys):
    checkpoint = Checkpoint.named("deepseek_v4_hash")
    options = ["--layer", str(checkpoint.layer), "--dtype", "fp32", "--tokens", "5"]

    assert main(["run", str(FIXTURES / "deepseek_v4_hash"), *options]) == 0

    rows = rows_of(capsys.readouterr().out)
    assert float(rows["error"].split()[0]) < 1e-5
    assert sum(map(int, rows["load"].split())) == 5 * checkpoint.config["num_experts_per_tok"]


def test_run_takes_a_quantised_checkpoint(capsys):
    assert main(["run", str(QUANTIZED / "deepseek_v4"), "--layer", "0", "--tokens", "20"]) == 0

    rows = rows_of(capsys.readouterr().out)
    assert rows["experts"] == "fp8_block and mxfp4"
    assert 1e-4 < float(rows["error"].split()[0]) < 3e-2


def test_a_wrong_answer_fails_the_command(monkeypatch, capsys):
    monkeypatch.setattr(run, "_reference", lambda layer, x, routing: x.astype("float32"))
    layer = str(Checkpoint.named("mixtral").layer)

    assert main(["run", str(FIXTURES / "mixtral"), "--layer", layer, "--tokens", "5"]) == 1
    assert "WRONG" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--layer", "3"], "--layer 3 needs a model"),
        (["--backend", "cutlass"], "Unknown backend 'cutlass'"),
        ([FIXTURES / "mixtral"], "Say which layer"),
        ([FIXTURES / "mixtral", "--layer", "99"], "99"),
        ([QUANTIZED / "awq", "--layer", "0", "--scheme", "int4"], "quantised already"),
        ([FIXTURES, "--layer", "0"], "config.json"),
    ],
)
def test_bad_input_is_one_line_and_no_traceback(capsys, arguments, message):
    assert main(["run", *map(str, arguments)]) == 2

    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("moe-jax run: error: ") and message in line
