"""Evaluation of a suite whose rewards fail."""

import math

from envs import Outcome, Suite
from envs.suites.mixture import mixture
from experiments import runs
from tests.helpers import tiny


def test_a_suite_whose_rewards_fail_is_shown_as_left_out(tmp_path, capsys):
    class Failing(tiny.Chatter):
        def score(self, end):
            return Outcome({"sum": math.nan})

    parts = {name: (Suite(tiny.TASKS, tiny.TASKS, env), 1) for name, env in (("good", tiny.Chatter), ("bad", Failing))}
    runs.train(
        tiny.config(suite=lambda: mixture(parts), steps=1, batch__tasks=6, eval__tasks=4, model__layers=1), tmp_path
    )
    lines = capsys.readouterr().out.splitlines()
    (step,) = (line for line in lines if line.startswith("step 1/1"))
    assert "bad: sum 0.00  reward -  " in step and "left out" in step and "good: sum" in step
    (left_out,) = (line for line in lines if "bad: episodes left out, greedy" in line)
    assert left_out.split().count("2") == 2 and any("good: reward, greedy" in line for line in lines)
    assert "suite/bad/faults/invalid" in (tmp_path / "report.html").read_text()
