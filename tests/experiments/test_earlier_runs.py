"""Workdirs of earlier releases go on as they began. Their fixtures are never written again."""

import dataclasses
import json
import shutil
import sys

import jax
import numpy as np
import optax
import pytest

import rl
from experiments import export, runs
from experiments.config import load_config, to_settings
from experiments.report import write_report
from experiments.resuming import history
from experiments.resuming.code_hashes import code_hashes
from experiments.resuming.stored_config import TO_PLAY, differences, from_json, settled, to_json
from rl.annotate import answer_logp
from rl.metrics import lowest_in
from rl.storage import workdir as files
from rl.storage.evaluations import best_steps
from rl.storage.migration import DEFAULTS, MOVED, migrated
from tests.helpers import FIXTURES, checkpoints, tiny

BEGAN_WITH = {
    "format1": {"max_turns": 4, "max_turn_tokens": 3, "max_result_tokens": 64, "max_context": 256},
    "earlier_defaults": {"max_turns": 2, "max_turn_tokens": 64, "max_result_tokens": 64, "max_context": 256},
}


def copied(name, tmp_path, *changes):
    return load_config(str(FIXTURES / f"{name}.py"), changes), shutil.copytree(FIXTURES / name, tmp_path / "run")


@pytest.mark.parametrize("name", BEGAN_WITH)
@pytest.mark.slow
def test_a_run_resumes_under_its_own_credit_loss_limits_and_prompt_each_time(name, tmp_path, caplog):
    config, workdir = copied(name, tmp_path)
    assert (config.credit, config.loss.aggregation, config.sampling.max_context) == ("fitted", "constant", 8192)
    for config.steps in (2, 3):
        settings = runs.train(config, workdir)[0].settings
        assert (settings.credit, settings.loss.aggregation) == ("mt_grpo", "token")
        assert (settings.optimizer.step_limit, settings.warmup.step_limit, settings.loss.mismatch_cap) == (
            None,
            None,
            0,
        )
        assert {key: getattr(settings.sampling, key) for key in BEGAN_WITH[name]} == BEGAN_WITH[name]
        episodes = rl.load_episodes(workdir, config.steps)
        trained_on = np.concatenate([episode.annotations["advantage"]["values"] for episode in episodes])
        np.testing.assert_allclose(trained_on, np.concatenate(rl.advantages(episodes, "mt_grpo")), atol=1e-5)
        assert "".join(episodes[0].segments[0].text).startswith("<|start|>user:")
    assert "keeps the values that it began with: credit=mt_grpo" in caplog.text
    assert "code of your" not in caplog.text


def test_a_key_that_an_earlier_release_stored_is_masked_when_the_run_goes_on(tmp_path):
    config, workdir = copied("earlier_defaults", tmp_path)
    runs.train(config, workdir)
    assert not any("made-up-for" in (workdir / name).read_text() for name in ("config.json", "report.html"))


def test_only_a_run_of_earlier_defaults_takes_stored_values_and_only_for_keys_at_their_default():
    stored, config = files.load_config(FIXTURES / "format1"), load_config(str(FIXTURES / "format1.py"))
    assert not differences(stored, to_settings(config))
    assert differences(stored | {"defaults": DEFAULTS}, to_settings(config))["credit"] == ("mt_grpo", "fitted")
    config.credit, config.eval.tasks = "rloo", 256
    assert list(differences(stored, to_settings(config))) == ["credit", "eval.tasks"]


def test_the_first_release_gave_every_loss_one_clip_and_a_constant_of_its_limits(tmp_path):
    config, workdir = copied("format1", tmp_path, ("loss.kind", "gspo"))
    stored = json.loads((workdir / "config.json").read_text())
    stored["loss"] |= {"kind": "gspo", "aggregation": "constant"}
    (workdir / "config.json").write_text(json.dumps(stored))
    loss = runs.train(config, workdir)[0].settings.loss
    assert (loss.clips, loss.episode_tokens) == ((0.2, 0.2), 4 * 3)


def test_a_run_of_earlier_defaults_keeps_the_warm_up_that_it_had():
    config = load_config(str(FIXTURES / "format1.py"), [("warmup.steps", "32")])
    assert settled(to_settings(config), files.load_config(FIXTURES / "format1")).warmup.steps == 60


def test_an_earlier_config_with_captured_variables_an_optax_text_and_a_moved_module_is_the_same(monkeypatch):
    settings = tiny.settings(optimizer__transform=optax.sgd(0.1), stages=(tiny.gap,))
    stored = {key: value for key, value in to_json(settings).items() if key != "command"}
    stored["optimizer"]["transform"] = "identity(), scale(step_size=-0.1)"
    stored["stages"] = [{"callable": "old.place.gap", "args": [], "kwargs": {"factor": 0.5}}]
    assert list(differences(migrated(stored), settings)) == ["stages"]
    monkeypatch.setitem(MOVED, "old.place", "tests.helpers.tiny")
    assert not differences(migrated(stored), settings)


@pytest.mark.parametrize(
    ("function", "bound"), [(answer_logp, {"kwargs": {"template": "{}"}}), (tiny.gap, {"args": [0.5]})]
)
def test_an_earlier_config_differs_once_a_partial_has_lost_its_arguments(function, bound):
    settings = tiny.settings(annotate=(function,))
    stored = {key: value for key, value in to_json(settings).items() if key != "command"}
    stored["annotate"] = [{"callable": stored["annotate"][0], "args": [], "kwargs": {}} | bound]
    assert list(differences(stored, settings)) == ["annotate"]


def test_an_earlier_run_of_a_shipped_suite_that_stored_its_defaults_needs_no_config():
    config = load_config("almanac_agent")
    stored = {key: value for key, value in to_json(to_settings(config)).items() if key != "command"}
    stored["suite"] = {"callable": stored["suite"], "args": [], "kwargs": {"split": "9f86d0"}}
    assert from_json(stored, TO_PLAY).suite.__name__ == config.suite.__name__


def test_a_run_that_stored_its_flags_and_the_hash_of_its_source_is_recognised(tmp_path):
    workdir = files.locate(FIXTURES / "sources")
    stored, (version,) = files.load_config(workdir), history.CODE.read(workdir)
    settings = to_settings(load_config(str(FIXTURES / "sources.py"), [("seed", "3"), ("data.api_key", "another")]))
    assert not differences(stored, settings) and not history.edited_keys(workdir, version, code_hashes(settings))
    (tmp_path / "sources.py").write_text((FIXTURES / "sources.py").read_text().replace("% 3", "% 4"))
    edited = code_hashes(to_settings(load_config(str(tmp_path / "sources.py"))))
    assert history.edited_keys(workdir, version, edited) == ["suite"]
    with pytest.raises(ValueError, match=r"sources\.py --config\.seed=3 --config\.data\.api_key=\[secret\]$"):
        from_json(stored, TO_PLAY)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["run", "further", "frozen"])
def test_a_lora_run_is_the_policy_that_it_was_and_resumes(name, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES / "adapters", tmp_path / "adapters"))
    config, stored = load_config(f"{FIXTURES / 'adapters.py'}:{name}"), rl.load_episodes(name, 1, "eval")
    served, (_, state) = runs.load_weights(config, name), runs.load(config, name)
    np.testing.assert_array_equal(*(np.concatenate(own.logp(stored)) for own in (served, state.policy)))
    without_adapters = dataclasses.replace(served, params=jax.tree.map(np.zeros_like, served.params))
    assert tiny.gap(served, stored) < 0.05 and tiny.gap(without_adapters, stored) > 0.15

    monkeypatch.setattr(sys, "argv", ["export", f"--workdir={name}", "--out=out"])
    export.main()
    assert tiny.distance(checkpoints.load("out")[2], served.weights()) == 0
    for config.steps in (2, 3):
        assert runs.train(config, name)[1].step == config.steps
    assert [row["step"] for row in rl.load_metrics(name) if row.get("grad_norm")] == [1, 2, 3]


def test_a_run_with_missing_scores_and_a_hashed_value_opens_whole(tmp_path):
    workdir = shutil.copytree(FIXTURES / "unscored", tmp_path / "run")
    rows = [row for row in rl.load_metrics(workdir) if "eval/tasks" in row]
    assert [(row["eval/judged"], row["eval/unscored"], row["eval/rewards/cost"]) for row in rows] == [
        (0.8, 0.2, None)
    ] * 2
    assert (best_steps(rows, {0, 1}), lowest_in(rows)) == ({1}, {"rewards/cost": -0.5})
    assert [e.task.id for e in rl.load_episodes(workdir, 1, "eval") if e.metrics["again"] is None] == ["1"]
    assert "judged" in write_report(workdir).read_text()
    for secret, changed in (("flag-7f3a9c0e5b1d4286", []), ("flag-0e5b1d42867f3a9c", ["data.secret"])):
        config = load_config(str(FIXTURES / "unscored.py"), [("data.secret", secret)])
        assert list(differences(files.load_config(workdir), to_settings(config))) == changed


@pytest.mark.parametrize(("staleness", "cap"), [(0, 0), (2, 2.0)])
def test_a_run_of_the_last_release_keeps_its_rates_its_loss_and_its_unlimited_steps(tmp_path, staleness, cap):
    stored = json.loads((FIXTURES / "unscored" / "config.json").read_text())
    stored["sampling"]["staleness"] = staleness
    (tmp_path / "config.json").write_text(json.dumps(stored))
    changes = [("sampling.staleness", str(staleness))]
    today = to_settings(load_config(str(FIXTURES / "unscored.py"), changes))
    kept = settled(today, files.load_config(tmp_path))
    assert (kept.optimizer.learning_rate, kept.warmup.learning_rate, kept.loss.mismatch_cap) == (3e-5, 2e-4, cap)
    assert (kept.optimizer.step_limit, kept.warmup.step_limit) == (None, None) != (today.optimizer.step_limit, None)
    assert not differences(files.load_config(tmp_path), today)


def test_a_run_with_a_step_limit_goes_on_at_the_rate_that_the_limit_had_reached(tmp_path):
    config, workdir = copied("limited", tmp_path, ("steps", "3"))
    control = runs.load(config, workdir)[1].player.rate_control
    runs.train(config, workdir)
    first, _, last = (row for row in rl.load_metrics(workdir) if "nonfinite" in row)
    assert first["learning_rate"] == 1 > 10 * control.ceiling and control.steps == 2
    assert last["learning_rate"] == control.rate


@pytest.mark.slow
@pytest.mark.parametrize("name", ["fitted_1", "fitted_2"])
def test_a_run_of_fitted_opens_with_its_weights_and_goes_on(name, tmp_path):
    config = load_config(str(FIXTURES / "fitted_lags.py"), [("steps", "8")])
    workdir = shutil.copytree(FIXTURES / name, tmp_path / "run")
    memory, stored = runs.load(config, workdir)[1].memory, rl.load_metrics(workdir)
    logged = [stored[-1][f"credit/{term}"] for term in ("lag_0", "lag_1", "later", "outcome")]
    assert memory.weights.tolist() == logged and logged[0] > 1 and memory.products.all()
    assert memory.agreement.any() == (name == "fitted_2")
    assert "It departed from reward_to_go in" in write_report(workdir).read_text()
    assert runs.train(config, workdir)[1].step == 8
    *earlier, _, last = rl.load_metrics(workdir)
    assert earlier == stored and last["credit/lag_0"] > 1 > last["credit/later"]


def test_a_run_that_named_no_credit_keeps_the_default_that_it_began_with(tmp_path):
    config, workdir = copied("limited", tmp_path)
    assert (config.credit, settled(to_settings(config), files.load_config(workdir)).credit) == (
        "fitted",
        "reward_to_go",
    )
