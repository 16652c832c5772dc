"""`make gpu-check`, with a CPU that runs a GPU's programs at a small size."""

import json
import os
import subprocess
import sys

import pytest

from tests.helpers import ROOT


def check(out, *flags):
    command = [sys.executable, "-m", "experiments.device_check", "--small", f"--out={out}", *flags]
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "1"}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    return done, {path.stem: json.loads(path.read_text()) for path in out.glob("*.json")}


@pytest.mark.slow
def test_every_stage_passes_and_saves_its_figures(tmp_path):
    done, figures = check(tmp_path, "--patience=10")
    assert done.returncode == 0, done.stdout + done.stderr
    learning, short = figures["learning"], figures["short"]
    assert learning["resumed"] and 10 < learning["killed_after_step"] < len(learning["reward"])
    assert learning["dtype"] == "bfloat16" and (tmp_path / "learning.html").exists()
    assert 0 < figures["gradient"]["gradient_error"] < 1e-4
    assert figures["kernels"]["update/dense"]["error"] < 0.05
    parts = sum(seconds for name, seconds in short.items() if name.startswith("start/"))
    assert parts == pytest.approx(short["first_step_s"], abs=0.5)
    assert figures["warm"]["start/compile_s"] < short["start/compile_s"]
    assert all(0 < figures[name]["update_share_of_peak"] < 1 for name in ("short", "large"))
    assert figures["peer"]["large/trl/step_ratio"] > 0


@pytest.mark.slow
def test_a_stage_that_runs_out_of_time_does_not_stop_the_next(tmp_path):
    stages = "learning", "weights", "kernels"
    done, figures = check(tmp_path, "--patience=0.001", "--stages", "learning", "kernels")
    assert done.returncode == 1 and "Not every stage passed" in done.stderr
    assert {name: own["ending"][:7] for name, own in figures.items()} == dict.fromkeys(stages, "stopped")
