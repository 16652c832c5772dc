import sys
import types
from unittest import mock

import pytest

import rl
from experiments import runs
from experiments.compare import read_arms
from experiments.config import load_config
from experiments.trackers import wandb
from tests.helpers import tiny


def test_trackers_get_every_row_and_a_resumed_run_goes_on_in_the_same_wandb_run(tmp_path, monkeypatch, caplog):
    run, rows = mock.Mock(spec=["define_metric", "log", "finish"]), []
    library = types.SimpleNamespace(init=mock.Mock(return_value=run))
    monkeypatch.setitem(sys.modules, "wandb", library)
    trackers = [lambda row: row.clear() or 1 / 0, rows.append, wandb("credit", {"tags": ["tiny"]})]
    for steps in (1, 2):
        runs.train(tiny.config(steps=steps, model__layers=1, log__trackers=trackers), tmp_path)
    assert rows == [call.args[0] for call in run.log.call_args_list] == rl.load_metrics(tmp_path)
    first, second = (call.kwargs for call in library.init.call_args_list)
    assert first["id"] == second["id"] and (second["project"], second["tags"]) == ("credit", ["tiny"])
    assert second["config"]["steps"] == 2 and run.finish.call_count == 2
    axes = {call.args[0]: call.kwargs["step_metric"] for call in run.define_metric.call_args_list}
    assert axes["reward"] == "step" and not any("*" in name for name in axes)
    assert caplog.text.count("log.trackers[0] failed; training goes on. ZeroDivisionError") == 2


def test_a_sweep_is_every_combination_of_its_values():
    arms = read_arms(load_config("lab"), "config,rloo", ["loss.kl=0, 1e-2", "model.words=('a','b'),()"])
    assert len(arms) == 8
    assert arms["loss.kl=1e-2:model.words=()"] == {"credit": "fitted", "loss.kl": 0.01, "model.words": ()}
    assert arms["rloo:loss.kl=0:model.words=('a','b')"] == {"credit": "rloo", "loss.kl": 0, "model.words": ("a", "b")}
    with pytest.raises(ValueError, match="expected KEY=VALUE,VALUE"):
        read_arms(load_config("lab"), "config", ["loss.kl"])
