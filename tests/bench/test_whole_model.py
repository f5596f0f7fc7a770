import io
import json
import math
import sys

import pytest

from benchmarks import whole_model


def test_our_side_waits_then_trains_and_reports(tmp_path, monkeypatch, capsys):
    out = tmp_path / "r.json"
    monkeypatch.setattr(sys, "stdin", io.StringIO("go\nleft\n"))

    assert whole_model.main(["--tiny", "--alone", "--wait", "--out", str(out)]) == 0

    assert sys.stdin.read() == "left\n"
    assert capsys.readouterr().out.startswith("compiled\n| Trainer |")
    found = json.loads(out.read_bytes())["steps"]["moe-jax"]
    assert found["first_loss"] == pytest.approx(math.log(whole_model.TINY.vocab), rel=0.01)
    assert found["last_loss"] < found["first_loss"] and found["microseconds"] > 0


@pytest.mark.parametrize("loss", [1.0, math.nan])
def test_a_model_that_does_not_learn_gets_no_time(loss):
    with pytest.raises(ArithmeticError, match="the loss went"):
        whole_model.time_steps(lambda: loss, lambda: None)
