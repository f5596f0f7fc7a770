import functools
import json
import re

import jax
import pytest

from benchmarks import dispatch, dispatch_balance, dispatch_cluster, dispatch_rank, profiles
from moe_jax.bench import timing
from moe_jax.bench.cases import Case, parse_shape
from tests.layers import assert_close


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


@pytest.mark.parametrize("name", dispatch_rank.DISPATCHERS)
def test_the_mirrored_rank_serves_every_slot_and_is_profiled(name):
    work = dispatch_rank.work_of(name, 2, "reference", Case(parse_shape("16x8x16x2"), 24))
    inputs = jax.jit(lambda: (work.weights(), work.batches()[0]))()
    step = functools.partial(jax.jit(work.step), *inputs)

    assert_close(step(), jax.jit(work.reference)(*inputs), work.tolerance)
    assert sum(profiles.profile(step).values()) > 0


def test_the_ranks_table_sets_each_pass_against_the_same_with_no_dispatcher():
    rows = [
        {"job": job, "backward": backward, "shape": "s", "microseconds": time}
        for (job, backward), time in zip(
            dispatch_rank.JOBS, [100, 130, 300, 360, None], strict=True
        )
    ]
    cells = [line.split(" | ")[-1] for line in dispatch_rank.table(rows).splitlines()[2:]]
    assert cells == ["100 |", "130 (1.30) |", "300 |", "360 (1.20) |", "failed |"]


def test_bytes_are_read_from_each_form_of_collective_but_not_from_a_loop():
    program = """
%body {
  %a = f32[999]{0} all-to-all(%x), replica_groups={{0,8}}
}
ENTRY %main {
  %b = ((bf16[16,5]{1,0}), bf16[16,5]{1,0}) all-to-all-start(%x), replica_groups=[1,16]<=[16]
  %c = (s32[2]{0}, u8[8]{0}) all-gather(%x, %y), replica_groups={{0,8},{1,9}}
  %d = f32[10]{0} reduce-scatter(%x), replica_groups=mesh['host'=2,'local'=8] {'local'}
  %e = bf16[999]{0} ragged-all-to-all(%x), replica_groups={{0,1}}
}"""
    assert dispatch_cluster.bytes_sent(program) == (8 * 10 + 8, 7 * 10 + 7 * 40)


TWO_LEVELS = dispatch_cluster.SETUPS[dispatch_cluster.TWO_LEVELS]


def test_as_lowered_a_rank_of_64_sends_at_most_700_mb_to_other_hosts():
    mesh = jax.sharding.AbstractMesh((8, 8), ("host", "local"), (jax.sharding.AxisType.Auto,) * 2)
    text = dispatch_cluster.lowered(TWO_LEVELS, mesh, "reference").as_text()
    between_hosts = r'all_to_all.*(?:name = "host"|dense<\[\[0, 8,).*-> tensor<(\d+)x7168xbf16>'
    rows = list(map(int, re.findall(between_hosts, text)))
    # There and back, in the first round and in the loop over later ones.
    assert len(rows) == 4 and 600e6 < 2 * max(rows) * 7168 * 2 * 7 / 8 <= 700e6


@pytest.mark.gpu
def test_as_compiled_a_rank_of_64_sends_at_most_700_mb_to_other_hosts():
    assert 600 < dispatch_cluster.measure(TWO_LEVELS, hosts=8)["across_mb"] <= 700
