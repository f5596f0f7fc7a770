import pytest

from moe_jax.bench import ranks
from moe_jax.bench.results import Results
from moe_jax.cli import main

SMALL = ["bench", "--shapes", "16x8x4x2", "--tokens", "130", "--backend", "reference"]


def test_each_dispatcher_is_checked_timed_and_saved(tmp_path, capsys, monkeypatch):
    def spoilt_by_prefill(*inputs, dispatch, **options):
        seen.add(dispatch)
        return right(*inputs, dispatch=dispatch, **options) * (1 + (dispatch.format == "prefill"))

    right, seen = ranks.expert_parallel, set()
    monkeypatch.setattr(ranks, "expert_parallel", spoilt_by_prefill)
    options = ["--ranks", "2", "--dispatchers", "low_latency,prefill", "--headroom", "3", "--json"]

    assert main([*SMALL, *options, str(tmp_path / "out.json")]) == 1

    good, bad = Results.load(tmp_path / "out.json").measurements.values()
    assert 1e-4 < good.error < 2e-2 and bad.is_wrong
    assert {(it.format, it.headroom) for it in seen} == {("low_latency", 2), ("prefill", 3)}
    assert f"{good.microseconds:.1f}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--ranks 9", "needs as many devices; there are"),
        ("--ranks 1 --dispatchers deepep", "standard, normal, prefill, low_latency, all_gather"),
        ("--ranks 1 --headroom 0", "headroom=0.0"),
        ("--headroom 1.5", "need --ranks"),
    ],
)
def test_bad_options_are_named(capsys, options, message):
    assert main([*SMALL, *options.split()]) == 2
    assert message in capsys.readouterr().err
