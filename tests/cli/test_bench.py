import pytest

from moe_jax.bench import layer
from moe_jax.bench.cases import Case, parse_shape
from moe_jax.bench.results import Results
from moe_jax.cli import main

SMALL = ["bench", "--shapes", "32x16x4x2", "--tokens", "130"]


def test_bench_prints_and_saves_the_gradients_of_both_contenders(tmp_path, capsys):
    options = ["--backward", "--routing", "skewed", "--json", str(tmp_path / "out.json")]

    assert main([*SMALL, *options]) == 0

    case = Case(parse_shape("32x16x4x2"), 130, "bf16", backward=True, routing="skewed")
    measurements = Results.load(tmp_path / "out.json").measurements
    assert list(measurements) == [("moe-jax", case), ("lax.ragged_dot", case)]
    row = capsys.readouterr().out.splitlines()[-1].split()
    for found in measurements.values():
        assert 1e-4 < found.error < 2e-2
        assert found.scratch_bytes > 0
        assert f"{found.microseconds:.1f}" in row


def test_bench_checks_a_quantised_layer_against_the_same_quantisation(tmp_path, capsys):
    options = ["--schemes", "fp8_block", "--backward", "--json", str(tmp_path / "out.json")]

    assert main([*SMALL, *options]) == 0

    (found,) = Results.load(tmp_path / "out.json").measurements.values()
    assert 1e-4 < found.error < 3e-2
    assert "32x16x4x2 in fp8_block" in capsys.readouterr().out


def test_a_wrong_answer_gets_no_time_and_fails_the_command(monkeypatch, capsys):
    def wrong(*args, backend, tiles=None):
        return right(*args, backend=backend) * (1 if backend == "reference" else 1.5)

    right = layer.fused_moe
    monkeypatch.setattr(layer, "fused_moe", wrong)

    assert main([*SMALL, "--dtype", "fp32", "--no-ragged-dot"]) == 1

    printed = capsys.readouterr().out
    assert "relative L2 error 0.5 exceeds" in printed
    assert "ragged_dot" not in printed


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--shapes llama", "Unknown shape 'llama'"),
        ("--shapes 8x8x0x1", "four positive sizes"),
        ("--shapes 8x8x2x3", "k=3 of only E=2"),
        ("--tokens 4,-1", "'-1' is not a positive"),
        ("--dtype int8", "invalid choice"),
    ],
)
def test_a_malformed_option_is_named(capsys, options, message):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", *options.split()])

    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--backend cutlass", "'cutlass'"),
        ("--schemes int4 --dtype fp16", "quantised cases run in bf16"),
        ("--routing skewd", "'uniform', 'skewed'"),
        ("--json no/such/folder.json", "no/such/folder.json"),
    ],
)
def test_bad_input_is_one_line_and_no_traceback(capsys, options, message):
    assert main([*SMALL, *options.split()]) == 2

    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("moe-jax bench: error: ") and message in line
