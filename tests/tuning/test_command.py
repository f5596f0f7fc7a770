import json

import jax
import pytest

from moe_jax import Tiling, Tuning, fused_moe
from moe_jax.bench.cases import Case, parse_shape
from moe_jax.bench.results import Measurement
from moe_jax.bench.search import RULE, Search, winner
from moe_jax.cli import main
from moe_jax.tuning.file import add_entries
from tests.layers import assert_close, in_float32, random_layer
from tests.tuning.tunable import GOOD, REFUSED, TUNABLE, WORKLOAD, WRONG, Tuner, entry

pytestmark = pytest.mark.filterwarnings("error:The tuning has nothing", "error:tiles has no effect")
SMALL = ["tune", "--shapes", "24x16x5x3", "--tokens", "129", "--dtype", "fp32"]


@pytest.fixture
def quick(monkeypatch, tmp_path):
    """Timings take no time, and are 10 µs a launch."""
    monkeypatch.setattr("moe_jax.bench.trial.microseconds", lambda launch, seconds: 10.0)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)


def test_tune_adds_the_fastest_right_candidate_to_a_file_that_a_call_can_use(
    quick, monkeypatch, capsys
):
    times = iter([400.0, 200.0, 404.0, 204.0])
    monkeypatch.setattr("moe_jax.bench.trial.microseconds", lambda launch, seconds: next(times))
    add_entries("my tuning.json", [entry(4, 3)])

    assert main([*SMALL, "--backend", TUNABLE, "--out", "~/my tuning.json"]) == 1

    old, new = (held := Tuning.load("my tuning.json")).entries
    assert old == entry(4, 3)
    assert tuple(vars(new).values()) == (WORKLOAD, 129, 3, GOOD, 51.0, 101.0)
    printed = " ".join(capsys.readouterr().out.split())
    assert "[1/1] 24x16x5x3, T=129: 4 candidates" in printed
    assert "up_features=2 WRONG: ArithmeticError: relative L2 error 1 " in printed
    assert "rows=7 left out: ValueError: rows=7 is no height" in printed
    jax.eval_shape(lambda layer: fused_moe(*layer, backend=TUNABLE, tiles=held), random_layer(129))


def test_a_candidate_that_the_backend_refuses_is_no_failure(quick, monkeypatch):
    monkeypatch.setattr(Tuner, "offered", [REFUSED, RULE])

    assert main([*SMALL, "--backend", TUNABLE]) == 0

    assert [held.tiles for held in Tuning.load("tuning.json").entries] == [RULE]


def test_an_interrupted_search_has_touched_nothing(quick, tmp_path, monkeypatch):
    def interrupt(works, label):
        raise KeyboardInterrupt

    monkeypatch.setattr("moe_jax.cli.tune.measure_all", interrupt)
    (tmp_path / "mine.json").write_text('{"version": 1, "entries": []}')

    for name in ("mine.json", "new.json"):
        with pytest.raises(KeyboardInterrupt):
            main([*SMALL, "--backend", TUNABLE, "--out", name])

    assert [file.read_text() for file in tmp_path.iterdir()] == ['{"version": 1, "entries": []}']


def test_the_standard_output_gets_the_whole_tuning_once(quick, monkeypatch, capfd):
    found = [(RULE, Measurement(1.0, 0.0), None)]
    monkeypatch.setattr("moe_jax.cli.tune.measure_all", lambda works, label: found)

    assert main([*SMALL, "--tokens", "4,9", "--backend", TUNABLE, "--out", "/dev/stdout"]) == 0

    assert [row["tokens"] for row in json.loads(capfd.readouterr().out)["entries"]] == [4, 9]


@pytest.mark.parametrize(
    ("first", "second", "kept"),
    [
        ({RULE: 100, GOOD: 90, WRONG: 95}, {RULE: 100, GOOD: 98}, GOOD),
        ({RULE: 100, GOOD: 90}, {RULE: 100, GOOD: 99.5}, RULE),
        ({RULE: 100, GOOD: 90}, {RULE: 100, GOOD: None}, RULE),
        ({RULE: 100, GOOD: 101}, {}, RULE),
        ({RULE: None, GOOD: 90}, {GOOD: 91}, GOOD),
        ({RULE: None, GOOD: None}, {}, None),
    ],
)
def test_a_candidate_must_beat_the_rule_twice(first, second, kept):
    search = Search(Case(parse_shape("24x16x5x3"), 4), WORKLOAD, {})
    found = {tiling: Measurement(time) for tiling, time in first.items()}

    best = winner(search, found, lambda tiling: Measurement(second[tiling]))

    assert (best and best.tiles) == kept


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (SMALL, "xla backend has no tiles to tune. It is in use as mosaic needs a Hopper GPU"),
        ([*SMALL, "--backend", TUNABLE, "--out", "notes.txt"], "notes.txt is not valid JSON"),
        ([*SMALL, "--backend", TUNABLE, "--out", "no/file"], "Cannot write no/file"),
    ],
)
def test_bad_input_is_one_line_and_changes_no_file(quick, tmp_path, capsys, options, message):
    (tmp_path / "notes.txt").write_text("mine")

    assert main(options) == 2

    printed, errors = capsys.readouterr()
    assert not printed and len(errors.splitlines()) == 1 and message in errors
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]


def test_the_usage_shows_that_shapes_are_required(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["tune"])

    errors = capsys.readouterr().err
    assert "required: --shapes" in errors and "[--shapes" not in errors


@pytest.mark.gpu
def test_every_mosaic_candidate_is_right_and_the_layer_takes_the_winner(quick, capsys):
    assert main(["tune", "--shapes", "256x256x16x2", "--tokens", "130"]) == 0

    held, layer = Tuning.load("tuning.json"), random_layer(130, 256, 256, 16, 2, dtype="bfloat16")
    assert held.entries[0].workload[:2] == (jax.devices()[0].device_kind, "mosaic")
    assert capsys.readouterr().out.count(" µs  error ") > 1
    expected = fused_moe(*in_float32(layer), backend="reference")
    for tiles in (held, Tiling(rows=16)):
        assert_close(fused_moe(*layer, tiles=tiles), expected, 2e-2)
