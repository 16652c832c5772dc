"""The studies' tasks and arms, and that the manual holds what their stored figures say."""

import json
import re
import statistics

import numpy as np
import pytest

from envs import Reply
from experiments.studies import dummy_call, prediction, races, stored
from experiments.studies.__main__ import PAGES, STUDIES, redraw
from experiments.studies.arms import paying
from rl.credit import Group, check_credit, mt_grpo


def texts(pages):
    return [page.read_text(encoding="utf-8") for page in pages]


def test_the_pages_are_what_the_stored_figures_give(tmp_path):
    (tmp_path / "images").mkdir()
    copies = [tmp_path / page.name for page in PAGES]
    for copy, text in zip(copies, texts(PAGES), strict=True):
        copy.write_text(re.sub(r"(<!-- \w+ -->\n)", r"\1stale\n", text), encoding="utf-8")
    assert texts(copies) != texts(PAGES)
    redraw(copies)
    assert texts(copies) == texts(PAGES)
    assert {path.stem for path in tmp_path.glob("images/*.png")} == set(STUDIES)


@pytest.mark.parametrize("name", STUDIES)
def test_no_arm_or_seed_is_left_out(name):
    study = STUDIES[name]
    seeds = study.get_config().seed + np.arange(study.SEEDS)
    planned = [(label, seed) for label in study.ARMS for seed in seeds] * len(getattr(study, "TASKS", [1]))
    assert sorted((run["label"], run["seed"]) for run in stored(name)) == sorted(planned)


@pytest.mark.slow
def test_an_arm_learns_from_its_own_rewards_alone():
    turn, calls, right = [[0, 1], [0, 1], [0, -1]], {"any": [[1, 0], [1, 0], [0, 0]]}, {"right": [0, 1, 1]}
    everything = Group(turn, {**calls, "useful": [[0, 0], [1, 0], [0, 0]]}, {**right, "short": [0, 0, 3]})
    np.testing.assert_allclose(paying("any", "right")(everything), mt_grpo()(Group(turn, calls, right)))
    assert not np.allclose(paying("any", "right")(everything), mt_grpo()(everything))
    check_credit(paying("any", "right"), everything)


def test_a_dummy_call_runs_but_is_not_useful():
    suite = dummy_call.boxes()
    task = suite.train[0]
    paid = [suite.env(task).step(Reply(f"<look>{word}</look>"), str).rewards for word in ("today", task.info["box"])]
    assert paid == [{"tool_ran": 1, "evidence_found": 0}, {"tool_ran": 1, "evidence_found": 1}]
    usual = dict(zip(dummy_call.BOXES, dummy_call.COLOURS, strict=True))
    assert np.mean([task.answers == (usual[task.info["box"]],) for task in suite.train]) == pytest.approx(0.9, abs=0.02)


def test_the_control_deals_each_episodes_own_credit_to_other_turns():
    random = np.random.default_rng(0)
    turn = np.where(np.arange(8) < np.array([[8], [8], [5], [8]]), np.arange(8), -1)
    rewards = {"paid": random.normal(size=(4, 8)) * (turn >= 0)}
    group = Group(turn, rewards, {"paid": random.normal(size=4)}, logp=-random.random((4, 8)))
    shuffled, plain = races.CREDITS["shuffled"]["credit"](group), mt_grpo()(group)
    np.testing.assert_allclose(np.sort(shuffled), np.sort(plain), rtol=1e-6)
    assert np.mean(np.isclose(shuffled, plain)[turn >= 0]) < 0.4


def test_the_rate_is_tuned_on_other_seeds_and_tasks_than_those_reported(tmp_path, monkeypatch):
    def race(config, start):
        best = 8e-3 if config.data.split == "dev" and config.seed in races.TUNING_SEEDS else 1e-3
        return {"episodes": 10 + abs(np.log(config.optimizer.learning_rate / best)), "solved": True}

    monkeypatch.setattr(races, "race", race)
    monkeypatch.setattr(races.Races, "_warm_up", lambda *_: None)
    found = races.Races(races.get_config(), tmp_path).of_every_credit({"horizon": 2}, seeds=2)
    assert {(run["rate"], run["seed"]) for run in found} == {(8e-3, 20), (8e-3, 21)}


@pytest.mark.parametrize(
    ("scores", "expected"), [([3, 2, 1], 1), ([1, 2, 3], -1), ([3, 1, 2], 0.5), ([1, 1, 1], 0), ([None] * 3, 0)]
)
def test_an_audit_is_right_when_its_highest_score_needs_the_fewest_episodes(scores, expected):
    credits = [{"signal": score, "episodes": needed} for score, needed in zip(scores, (10, 20, 600), strict=True)]
    assert prediction.rank_correlation(credits, "signal") == pytest.approx(expected)


def test_the_audits_are_compared_with_the_stored_races_of_other_seeds():
    raced = stored("horizons") + [run for run in stored("dials") if run["dials"] != {"horizon": 8}]
    for record in stored("prediction"):
        arm = [run for run in raced if (run["label"], run["dials"]) == (record["label"], record["dials"])]
        others = [run["episodes"] for run in arm if run["seed"] != record["seed"]]
        assert record["episodes"] == pytest.approx(statistics.geometric_mean(others), abs=0.051)


@pytest.mark.slow
def test_a_turns_own_reward_wins_a_race_unless_it_comes_late(tmp_path, monkeypatch):
    monkeypatch.setattr(races, "TUNING_SEEDS", ())
    config = races.get_config()
    config.mesh.fsdp = 1
    track = races.Races(config, tmp_path, {name: races.CREDITS[name] for name in ("grpo_mr", "own_reward")})
    whole, own = track.of_every_credit({"horizon": 8}, seeds=1)
    assert own["solved"] and own["episodes"] < whole["episodes"]
    whole, own = track.of_every_credit({"horizon": 8, "delay": 8, "bait": 0.25}, seeds=1)
    assert whole["solved"] and not own["solved"]


@pytest.mark.slow
def test_an_audit_finds_that_a_bait_turns_mt_grpos_gradient_around(tmp_path):
    config = races.get_config()
    config.mesh.fsdp = 1
    scores = prediction.audited(races.Races(config, tmp_path), {"horizon": 4, "delay": 4, "bait": 0.25}, seed=0)
    assert scores["mt_grpo"]["signal"] < 0 < scores["reward_to_go"]["signal"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dummy_call", "staleness"])
def test_a_study_runs_from_its_config_to_its_table(name, tmp_path):
    study = STUDIES[name]
    config = study.get_config()
    config.update({"steps": 1, "warmup": {"steps": 30}, "eval": {"tasks": 64}, "mesh": {"fsdp": 1}})
    runs = json.loads(json.dumps(study.run(config, tmp_path, seeds=1)))
    tables, figure = study.draw(runs)
    assert all(f"| {label} " in tables[0] for label in study.ARMS)
    assert len(figure.axes[0].lines) >= len(study.ARMS)
    assert all(run["sampled"] > 0 for run in runs)


@pytest.mark.slow
def test_the_defaults_solve_cues_despite_its_bait(tmp_path):
    track, bait = races.Races(races.get_config(), tmp_path), {"delay": 8, "bait": 0.25}
    results = [races.race(track.config_for(bait, {"seed": seed}), track.start(seed)) for seed in range(200, 220)]
    print([result["episodes"] for result in results])
    assert sum(result["solved"] for result in results) >= 18
