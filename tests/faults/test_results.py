"""Results that could mislead."""

import csv
import functools
import json
import math
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import rl
from envs import Outcome, Reply, Suite, Task
from envs.suites.mixture import mixture
from experiments import evaluate, runs
from experiments.compare import compare
from experiments.config import load_config
from experiments.viewer import view
from rl.credit import center, check_credit, grpo_or, mt_grpo
from sampling.episode import ScoredTurn
from tests import tiny
from tests.experiments.test_compare import ARMS, NO_MODEL, finished  # noqa: F401
from tests.faults.test_training import PERU, played
from tests.rl.test_groups import episode

CONFIG = """
import functools

import jax

from envs import Outcome, Suite
from rl.credit import Credit, center
from tests import tiny

BONUS = 1
calls = []


def worth(paid):
    calls.append(paid)
    return paid + BONUS


class Paying(tiny.Chatter):
    def score(self, end):
        return Outcome({"sum": worth(self.paid)})


@jax.jit
def centred(group):
    return center(group.total_reward(), group.valid)


def mine(group):
    return centred(group)


def suite():
    return Suite(tiny.TASKS, tiny.TASKS[:1], functools.partial(Paying, turns=2))


def get_config():
    return tiny.config(suite=suite, credit=Credit(mine), steps=1, model__layers=1)
"""


def edited(folder, old="", new=""):
    assert old in CONFIG
    (folder / "mine.py").write_text(CONFIG.replace(old, new))
    return load_config(str(folder / "mine.py"))


@pytest.fixture(scope="module")
def compared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compared")
    config = edited(folder)
    compare(config, {"mine": config.credit}, folder, seeds=1)
    return folder


@pytest.mark.parametrize(
    ("old", "new", "key"),
    [
        ("return centred", "return -centred", "credit"),
        ("return center(", "return 2 * center(", "credit"),
        ("paid + BONUS", "paid - BONUS", "suite"),
        ("BONUS = 1", "BONUS = 2", "suite"),
    ],
)
def test_compare_never_reports_old_runs_under_changed_code(compared, tmp_path, old, new, key):
    config = edited(tmp_path, old, new)
    with pytest.raises(ValueError, match=f"code of your {key} has changed"):
        compare(config, {"mine": config.credit}, compared, seeds=1)


def test_compare_puts_no_new_arm_beside_old_ones_that_had_other_rewards(compared, tmp_path):
    with pytest.raises(ValueError, match="code of your suite has changed"):
        compare(edited(tmp_path, "BONUS = 1", "BONUS = 2"), {"other": "rloo"}, compared, seeds=1)


def test_compare_puts_no_arms_of_different_configs_in_one_table(compared, tmp_path):
    with pytest.raises(ValueError, match=r"learning_rate was 0\.01 and is now 0\.02"):
        compare(edited(tmp_path, "steps=1,", "steps=1, optimizer__learning_rate=0.02,"), {"b": "rloo"}, compared, 1)


@pytest.mark.slow
def test_comments_and_another_process_are_no_change(compared, tmp_path):
    edited(tmp_path, "def mine(group):\n", 'def mine(group):\n    """Centres."""\n\n    # A note.\n')
    (tmp_path / "again.py").write_text(
        "import sys\nfrom experiments.compare import compare\nfrom experiments.config import load_config\n"
        "config = load_config(sys.argv[1])\ncompare(config, {'mine': config.credit}, sys.argv[2], seeds=1)"
    )
    command = [sys.executable, "-c", (tmp_path / "again.py").read_text(), tmp_path / "mine.py", compared]
    subprocess.run(command, check=True, cwd=Path(__file__).parents[2])


def test_a_resume_under_changed_code_says_so_and_records_it(compared, tmp_path, caplog):
    workdir, config = (
        shutil.copytree(compared / "seed-0/mine", tmp_path / "run"),
        edited(tmp_path, "n centred", "n -centred"),
    )
    for config.steps in (2, 3):
        runs.train(config, workdir)
    assert caplog.text.count("code of your credit has changed") == 1
    versions = json.loads((workdir / "code.json").read_text())["versions"]
    assert [(version["step"], version["changed"]) for version in versions] == [(0, []), (1, ["credit"])]
    assert "The code of credit changed after step 1" in (workdir / "report.html").read_text()


def test_compare_keeps_the_arms_and_seeds_that_it_is_not_asked_for(finished):  # noqa: F811
    whole = compare(load_config("smoke", NO_MODEL), ARMS, finished)
    assert compare(load_config("smoke", NO_MODEL), {"grpo_or": "grpo_or"}, finished, seeds=1) == whole
    assert len(json.loads((finished / "results.json").read_text())["runs"]) == 6


def scaled(group, advantage, beta):
    return beta * advantage[:, None] * group.turn_reward()


@pytest.mark.parametrize(
    ("credit", "name"),
    [(mt_grpo, "alpha"), (lambda beta: grpo_or().replace(turn=functools.partial(scaled, beta=beta)), "beta")],
)
def test_a_refused_resume_names_the_argument_that_changed(tmp_path, credit, name):
    runs.train(tiny.config(credit=credit(0.5), steps=1, model__layers=1), tmp_path)
    with pytest.raises(ValueError, match=rf"config: credit[\w.]*\.{name} was 0\.5 and is now 0\.9\. Choose"):
        runs.train(tiny.config(credit=credit(0.9), model__layers=1), tmp_path)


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


@pytest.mark.parametrize("where", ["turn_rewards", "outcome_rewards"])
@pytest.mark.parametrize(
    ("reward", "cause"),
    [(lambda t: math.nan, "returned nan"), (lambda t: None, "returned None"), (lambda t: 1 / 0, "by zero")],
)
def test_why_a_reward_was_not_scored_is_stored_and_shown(where, reward, cause):
    found = played(tiny.tool_env(**{where: {"mine": reward}}), PERU, ["<answer>a</answer>"])
    stored = type(found).from_json(json.loads(json.dumps(found.to_json())))
    assert not stored.valid and "'mine'" in stored.error and cause in stored.error
    assert cause in view([stored]).html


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
    from experiments.answers import answers_table

    answered = episode(0, 0, -1, task=Task(text, text), turns=(ScoredTurn(Reply(""), answer=text),))
    (row,) = csv.DictReader(answers_table([answered]).decode("utf-8-sig").splitlines(keepends=True))
    assert (row["id"], row["question"], row["prediction"], row["reward"]) == (shown, shown, shown, "-1.0")
