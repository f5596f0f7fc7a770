import json

import numpy as np
import pytest

from benchmarks.contenders import SGLANG
from benchmarks.standings import headline, standings_of, table
from moe_jax.bench.cases import SHAPES, Case
from moe_jax.bench.results import OURS, Measurement, Results

H100 = "NVIDIA H100 80GB HBM3"


def results_on(device):
    """Only cuBLAS beats us on mixtral, SGLang does on olmoe, and we fail on qwen3-30b."""
    times = {"mixtral": (9000, 18000), "olmoe": (1600, 1200), "qwen3-30b": (None, 1300)}
    found = {
        (name, Case(SHAPES[shape], 8192)): Measurement(time)
        for shape, pair in times.items()
        for name, time in zip((OURS, SGLANG), pair, strict=True)
    }
    return Results(device, {}, found)


def test_the_table_has_every_peer_and_marks_the_whole_layers_that_beat_us():
    (standings,) = standings_of(results_on(H100))

    header, _, *lines = (line.strip("| ").split(" | ") for line in table(standings).splitlines())

    mixtral, olmoe, qwen, mean = (dict(zip(header, line, strict=True)) for line in lines)
    assert (mixtral["Floor"], mixtral["SGLang"]) == ("8051", "18000 (2.00)")
    assert mixtral["SonicMoE (stored)"] == "9011 (1.00)" and "SGLang (stored)" not in header
    assert mixtral["cuBLAS (GEMMs only, stored)"] == "8491 (0.94)"
    assert olmoe["SGLang"] == "**1200 (0.75)**"
    assert (qwen[OURS], qwen["SGLang"]) == ("failed", "1300")
    assert mean["SGLang"] == "(1.22 of 2 shapes)"


def test_the_headline_takes_each_cases_fastest_whole_layer():
    line = headline(list(standings_of(results_on(H100)))).splitlines()[-1]

    mean = (9011 / 9000 * 1200 / 1600) ** 0.5  # Not cuBLAS's 8491, which is for its GEMMs alone.
    assert line.endswith(f"| SonicMoE (stored), SGLang | {mean:.2f} of 2 shapes |")


def test_the_chart_shows_shares_of_the_floor_and_rings_our_losses():
    chart = pytest.importorskip("benchmarks.chart", exc_type=ImportError)

    figure = chart.draw(list(standings_of(results_on(H100))))

    mixtral, olmoe, _ = (
        {line.get_label(): line.get_ydata()[0] for line in axes.lines} for axes in figure.axes
    )
    shares = [mixtral[name] for name in ("floor", OURS, "SGLang", "SonicMoE (stored)")]
    assert shares == pytest.approx([1, 8051 / 9000, 8051 / 18000, 8051 / 9011], rel=1e-3)
    ring = "a peer's whole layer is faster"
    assert np.isnan(mixtral[ring]) and olmoe[ring] == olmoe[OURS]


def test_the_script_draws_repeated_cases_once_and_needs_a_floor(tmp_path, capsys):
    chart = pytest.importorskip("benchmarks.chart", exc_type=ImportError)
    h100, other, out = (tmp_path / name for name in ("h100.json", "other.json", "chart.svg"))
    h100.write_text(json.dumps(results_on(H100).document()))
    other.write_text(json.dumps(results_on("another card").document()))

    chart.main([str(h100), str(h100), "--out", str(out)])
    with pytest.raises(SystemExit, match="2"):
        chart.main([str(other), "--out", str(out)])

    printed, errors = capsys.readouterr()
    assert printed.count("### bf16, forward") == 1 and "SonicMoE" in out.read_text()
    assert "no floor" in errors and "another card" in errors
