"""An exception in a user's code shows the line in their file, through the command line."""

import sys

import pytest

from experiments import cli, train

CONFIG = """
from functools import partial
from envs import Suite, ToolEnv
from tests.helpers import tiny

def credit(group):
    return group.outcome_rewards["typo"]

def loss(tokens):
    return float("no number")

def reward(transcript):
    return 1 / 0

class Broken(tiny.Chatter):
    def step(self, reply, clip):
        return [][3]

def get_config():
    return tiny.config(steps=3, model__layers=1, eval__tasks=0, eval__sampled_tasks=0, **%s)
"""


@pytest.mark.parametrize(
    ("keys", "line"),
    [
        ("dict(credit=credit)", 'line 7, in credit: return group.outcome_rewards["typo"]'),
        ("dict(loss__kind=loss)", 'line 10, in loss: return float("no number")'),
        (
            "dict(suite=lambda: Suite(tiny.TASKS, (), partial(ToolEnv, outcome_rewards={'r': reward})))",
            "line 13, in reward: return 1 / 0",
        ),
        ("dict(suite=lambda: Suite(tiny.TASKS, (), Broken))", "line 17, in step: return [][3]"),
    ],
    ids=["credit", "loss", "reward", "environment"],
)
def test_an_error_names_the_users_line(tmp_path, monkeypatch, capsys, keys, line):
    (path := tmp_path / "mine.py").write_text(CONFIG % keys)
    monkeypatch.setattr(sys, "argv", ["train", f"--config={path}", f"--workdir={tmp_path / 'run'}"])
    monkeypatch.setattr("logging.basicConfig", lambda **_: None)
    with pytest.raises(SystemExit) as stop:
        cli.run(train.main)
    assert stop.value.code and capsys.readouterr().err.rstrip().endswith(f'File "{path}", {line}')
