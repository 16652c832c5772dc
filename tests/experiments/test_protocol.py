"""The protocol of the pretrained studies, on the drill's tiny model."""

import dataclasses
import threading

import filelock
import pytest

import rl
from experiments.configs import cues
from experiments.studies.protocol import Protocol

SCORE = "eval_sampled/correct"
PROTOCOL = Protocol({"default": None, "grpo_mr": "grpo_mr"}, SCORE, target=0.5, curves=["correct"])


def record(label, seed, *scores):
    return {"label": label, "seed": seed, "batch": 8, "curves": {SCORE: [[2 * n, s] for n, s in enumerate(scores)]}}


def test_the_episodes_are_counted_to_the_first_crossing_or_else_to_the_end():
    assert PROTOCOL.episodes_needed(record("a", 0, 0.1, 0.4, 0.8, 0.2)) == (pytest.approx(20), True)
    assert PROTOCOL.episodes_needed(record("a", 0, 0.1, 0.4, 0.4)) == (32, False)
    assert PROTOCOL.episodes_needed(record("a", 0, 0.5, 0.6)) == (8, True)


def test_the_table_pairs_the_seeds():
    runs = [record("default", 0, 0, 0.5, 0.6), record("grpo_mr", 0, 0, 0.1, 0.5)]
    runs += [record("default", 1, 0, 1.0, 0.9), record("grpo_mr", 1, 0, 0.5, 0.8)]
    cells = [cell.strip() for cell in PROTOCOL.table(runs).splitlines()[-1].split("|")]
    assert cells[3:7] == ["0.50 0.80", "+0.100 (+0.100 to +0.100)", "23", "0.50 (0.50 to 0.50)"]


@pytest.mark.slow
def test_a_study_keeps_its_plan_and_leaves_a_seed_to_the_process_that_has_it(tmp_path):
    config = cues.get_config()
    config.update({"steps": 2, "warmup": {"steps": 20}, "mesh": {"fsdp": 1}})
    other = filelock.FileLock(tmp_path / ".0.lock", thread_local=False)
    other.acquire()
    began_early = []

    def release_once_the_other_seed_is_done():
        while not (tmp_path / "seed-1/grpo_mr/report.html").exists() and not done.wait(0.1):
            pass
        began_early.append((tmp_path / "seed-0").exists())
        other.release()

    done, thread = threading.Event(), threading.Thread(target=release_once_the_other_seed_is_done)
    thread.start()
    try:
        runs = PROTOCOL.run(config, tmp_path, seeds=2)
    finally:
        done.set()
        thread.join()
    assert began_early == [False]
    assert [(run["seed"], run["label"]) for run in runs] == [(s, label) for s in (0, 1) for label in PROTOCOL.arms]
    assert rl.storage.workdir.load_config(tmp_path / "seed-0/default")["credit"] == "fitted"
    first_rows = [rl.load_metrics(tmp_path / f"seed-{run['seed']}" / run["label"])[0] for run in runs]
    assert first_rows[0] == first_rows[1] and first_rows[0]["warmup/loss"] != first_rows[2]["warmup/loss"]
    assert PROTOCOL.run(config, tmp_path, seeds=2) == runs
    with pytest.raises(ValueError, match="was begun with the plan"):
        dataclasses.replace(PROTOCOL, target=0.6).run(config, tmp_path, seeds=2)
    config.optimizer.step_limit = 0.1
    with pytest.raises(ValueError, match=r"optimizer\.step_limit was 0\.03"):
        PROTOCOL.run(config, tmp_path, seeds=2)
