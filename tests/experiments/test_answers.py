"""A run's stored episodes and its table of answers."""

import csv
import sys

import pytest

import rl
from envs import Reply, Task
from experiments import evaluate
from rl.credit import center, check_credit, grpo_or
from sampling.episode import ScoredTurn
from tests.helpers import tiny
from tests.helpers.episodes import episode


def test_stored_episodes_give_a_group_for_check_credit(compared):
    def by_name(group):
        return center(group.outcome_rewards["sum"], group.valid)

    groups = rl.to_groups(rl.load_episodes(compared / "seed-0/mine"))
    assert [group.valid.tolist() for group in groups] == [[True] * 4] * 2
    check_credit(grpo_or().replace(trajectory=by_name), groups[0])


def test_evaluate_writes_a_table_of_its_answers(compared, monkeypatch):
    workdir = compared / "seed-0/mine"
    monkeypatch.setattr(sys, "argv", ["evaluate", f"--config={compared / 'mine.py'}", f"--workdir={workdir}"])
    evaluate.main()
    (row,) = csv.DictReader((workdir / "answers-1.csv").read_text("utf-8-sig").splitlines())
    (stored,) = rl.load_episodes(workdir, 1, "eval")
    assert (row["id"], row["question"], row["answers"]) == ("qa:0", tiny.TASKS[0].question, '["Lima"]')
    assert float(row["reward"]) == stored.reward()


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        *((text, f"'{text}") for text in ("=1+1", " @SUM(A1)", "-2", "+x", "007", "3/4", "1-2", "1e5", "1" * 17)),
        *((text, text) for text in ("1914", "3.5", 'a "b",\nc', "東京")),
    ],
)
def test_a_spreadsheet_shows_each_answer_as_text(text, shown):
    from experiments.outputs.answers import answers_table

    answered = episode(0, 0, -1, task=Task(text, text), turns=(ScoredTurn(Reply(""), answer=text),))
    (row,) = csv.DictReader(answers_table([answered]).decode("utf-8-sig").splitlines(keepends=True))
    assert (row["id"], row["question"], row["prediction"], row["reward"]) == (shown, shown, shown, "-1.0")
