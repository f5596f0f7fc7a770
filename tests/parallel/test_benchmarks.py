import json

from benchmarks import dispatch, dispatch_balance
from moe_jax.bench import timing


def test_the_timed_programs_bring_the_tokens_back(tmp_path, monkeypatch):
    """The benchmark itself raises if they do not."""
    monkeypatch.setattr(timing, "SECONDS", 0.002)
    monkeypatch.setattr(dispatch, "_TOKENS_IN_ROTATION", 1)
    monkeypatch.setattr(dispatch, "_LAPS", 2)
    sizes = ["--hidden", "64", "--normal-tokens", "16", "--low-latency-tokens", "4"]

    assert dispatch.main([*sizes, "--out", str(tmp_path / "out.json")]) == 0

    normal, low_latency = json.loads((tmp_path / "out.json").read_text())["cases"]
    assert 16 < normal["rows"] <= 16 * dispatch.TOP_RANKS and low_latency["rows"] == 4 * 8


def test_the_balance_report_has_a_row_for_each_comparison(capsys):
    dispatch_balance.main([])
    rows = capsys.readouterr().out.splitlines()[2:]
    assert len(rows) == 5 and all(float(row.split("|")[-2]) >= 1 for row in rows)
