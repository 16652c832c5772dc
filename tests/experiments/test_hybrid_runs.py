"""Whole runs of tiny Qwen3.5 models. With `-rP`, these print the figures that the manual gives."""

import os
import subprocess
import sys

import numpy as np
import pytest

from experiments.config import load_config, to_settings
from models.huggingface import export
from rl import load_metrics
from rl.policy import load_policy
from tests.helpers import ROOT, hybrids, tiny

pytestmark = pytest.mark.slow


def write_hybrid(config, folder):
    """A random hybrid model of a config's width and words, with one layer of each kind."""
    settings = to_settings(load_config(config, [("mesh.fsdp", "1")]))
    files = hybrids.files(2, settings.model.width, settings.model.words)
    export(files, load_policy(settings, files).params, folder)
    return f"--config.model.name={folder}"


def train(config, workdir, devices, *flags):
    variables = {**os.environ, "PYTHONPATH": str(ROOT), "JAX_NUM_CPU_DEVICES": str(devices)}
    command = [sys.executable, "-m", "experiments.train", f"--config={config}", f"--workdir={workdir}", *flags]
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    rows = load_metrics(workdir)
    return lambda name: [row[name] for row in rows if name in row]


def test_a_hybrid_model_learns_smokes_task_as_the_transformer_does_on_one_device_and_on_eight(tmp_path):
    hybrid, eight = write_hybrid("smoke", tmp_path / "model"), ("--config.mesh.data=2", "--config.mesh.tensor=2")
    longer = "--config.steps=40"
    runs = {
        "transformer": train("smoke", tmp_path / "transformer", 1, longer, "--config.model.layers=2"),
        "hybrid": train("smoke", tmp_path / "one", 1, longer, hybrid),
        "hybrid on eight": train("smoke", tmp_path / "eight", 8, longer, hybrid, *eight),
    }
    for name, column in runs.items():
        loss, gap = column("warmup/loss"), max(column("logp_gap"))
        early, late = np.mean(column("reward")[:5]), np.mean(column("reward")[-10:])
        print(f"{name}: loss {loss[0]:.2f} to {loss[-1]:.2f}, reward {early:.2f} to {late:.2f}, logp_gap {gap:.0e}")
        assert loss[-1] < 1.2 * runs["transformer"]("warmup/loss")[-1] < loss[0] / 2
        assert early < late > 0.36 and gap < 1e-4  # The format alone pays 0.4, and it is all that these models learn.


def test_a_hybrid_model_learns_lab_during_rl(tmp_path):
    scores = train("lab", tmp_path / "run", 1, write_hybrid("lab", tmp_path / "model"))("eval/exact_match")
    print("exact match", scores)
    assert scores[-1] > scores[0] + 0.25


def test_in_bfloat16_replaying_the_routes_narrows_the_gap():
    files = hybrids.files(8, 128, interval=4, **hybrids.EXPERTS | {"num_experts": 64, "num_experts_per_tok": 4})
    found = {}
    for replay in True, False:
        settings = tiny.settings(model__dtype="bfloat16", sampling__temperature=1.0, sampling__replay_routes=replay)
        policy = load_policy(settings, files)
        episodes = policy.sample(tiny.Chatter, tiny.TASKS, 8, seed=0)
        trainer, state = tiny.started(settings, policy)
        ones = [np.ones(len(episode.policy_tokens("turn"))) for episode in episodes]
        found[replay] = metrics = trainer.update(state, episodes, ones)[1]
        print(f"replay {replay}: {sum(map(len, ones))} tokens,", {k: metrics.get(k) for k in ("logp_gap", "rerouted")})
    assert found[True]["logp_gap"] < found[False]["logp_gap"]
    assert found[True]["rerouted"] > 0 and "rerouted" not in found[False]
