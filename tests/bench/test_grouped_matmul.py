from benchmarks import grouped_matmul
from moe_jax.bench.results import Results


def test_both_products_are_checked_timed_and_saved(tmp_path, capsys):
    options = ["--shapes", "32x16x4x2", "--tokens", "130", "--out", str(tmp_path / "out.json")]

    assert grouped_matmul.main(options) == 0

    ours, theirs = Results.load(tmp_path / "out.json").measurements.values()
    row = capsys.readouterr().out.splitlines()[-1].split(" | ")
    assert row[1:3] == ["260", f"{ours.microseconds:.1f}"]
    assert row[4] == f"{theirs.microseconds:.1f}"
    assert 1e-4 < ours.error < 2e-2 and 1e-4 < theirs.error < 2e-2
