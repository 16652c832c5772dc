"""No command erases a stored episode, metric or checkpoint, whatever part of a workdir is missing."""

import contextlib
import itertools
import json
import shutil
import sys

import pytest

import rl
from experiments import evaluate, runs
from experiments.compare import compare
from tests.helpers import tiny

PARTS = "checkpoints", "checkpoints/2", "metrics.jsonl", "episodes", "config.json", "tasks.json"


def config(steps=2, **changes):
    return tiny.config(steps=steps, model__layers=1, checkpoint__keep=9, **changes)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    runs.train(config(), workdir := tmp_path_factory.mktemp("trained"))
    return workdir


def stored(workdir):
    """Each row of metrics, file of episodes and file of a checkpoint, wherever in the workdir it lies."""
    rows = {line for path in workdir.rglob("metrics.jsonl") for line in path.read_bytes().splitlines()}
    files = (path for path in workdir.rglob("*") if path.is_file() and {"episodes", "checkpoints"} & set(path.parts))
    return rows | {path.read_bytes() for path in files}


def remove(path):
    shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)


def some_pairs():
    slow = [pytest.param(pair, marks=pytest.mark.slow) for pair in itertools.combinations(PARTS, 2)]
    return [*((part,) for part in PARTS), *slow]


@pytest.mark.parametrize("missing", some_pairs(), ids="+".join)
def test_training_again_keeps_all_that_was_left(trained, tmp_path, missing):
    workdir = shutil.copytree(trained, tmp_path / "run")
    for part in missing:
        remove(workdir / part)
    before = stored(workdir)
    if {"checkpoints", "config.json"} & set(missing):
        with pytest.raises(ValueError, match=r"Put .* back, or choose a new --workdir"):
            runs.train(config(3), workdir)
    else:
        runs.train(config(3), workdir)
        assert rl.load_metrics(workdir)[-1]["step"] == 3
    assert before <= stored(workdir)


def test_a_second_evaluation_is_kept_beside_the_first_with_its_episodes(trained, tmp_path, monkeypatch):
    workdir = shutil.copytree(trained, tmp_path / "run")
    (tmp_path / "mine.py").write_text(
        "from tests.helpers import tiny\nget_config = lambda: tiny.config(model__layers=1)"
    )
    for tasks in (3, 2):
        flags = f"--config={tmp_path / 'mine.py'}", f"--workdir={workdir}", f"--config.eval.tasks={tasks}"
        monkeypatch.setattr(sys, "argv", ["evaluate", *flags])
        evaluate.main()
    for name, tasks in (("2", 3), ("2-2", 2)):
        assert len((workdir / f"answers-{name}.csv").read_bytes().split(b"\r\n")) == tasks + 2
        assert rl.load_metrics(workdir / "evaluations" / name)[0]["eval/tasks"] == tasks
        assert len(rl.load_episodes(workdir / "evaluations" / name, split="eval")) == tasks


@pytest.mark.slow
@pytest.mark.parametrize(
    "missing", ["seed-0/a/checkpoints", "seed-0/a/metrics.jsonl", "seed-0/warmup/checkpoints", "seed-1"]
)
def test_comparing_again_keeps_all_that_was_left(tmp_path, missing):
    compare(config(1, warmup__steps=1), {"a": "rloo"}, tmp_path, seeds=2)
    results = json.loads((tmp_path / "results.json").read_text())["runs"]
    remove(tmp_path / missing)
    before = stored(tmp_path)
    with contextlib.suppress(ValueError):
        compare(config(2, warmup__steps=1), {"a": "rloo", "b": "dr_grpo"}, tmp_path, seeds=1)
    kept = [run for path in tmp_path.rglob("results.json") for run in json.loads(path.read_text())["runs"]]
    assert before <= stored(tmp_path) and all(run in kept for run in results)
