"""docs/environments.md, followed as written: environments of other packages train unchanged."""

import os
import re
import shutil
import subprocess
import sys

import psutil
import pytest

from rl import load_metrics
from tests.helpers import ROOT
from tests.helpers.interpreters import FOREIGN, PAGE, VARIABLES, interpreter

pytestmark = pytest.mark.slow


def trained(folder, name, measure):
    """The held-out score before and after."""
    assert f"$ python -m experiments.train --config={name}\n" in PAGE
    variables = {**os.environ, "JAX_NUM_CPU_DEVICES": "1", "PYTHONPATH": str(ROOT)}
    subprocess.run(
        [sys.executable, "-m", "experiments.train", f"--config={name}"], cwd=folder, env=variables, check=True
    )
    assert not [one for one in psutil.process_iter(["cwd"]) if (one.info["cwd"] or "").startswith(str(folder))]
    rows = load_metrics(folder / "runs" / name)
    gaps = [row["logp_gap"] for row in rows if "logp_gap" in row]
    before, after = (row[measure] for row in rows if measure in row)
    print(f"{name}: {measure} went from {before:.2f} to {after:.2f}, and logp_gap was at most {max(gaps):.0e}.")
    assert max(gaps) < 1e-4
    return before, after


def test_openenvs_own_example_trains(tmp_path):
    (tmp_path / ".venv-openenv").symlink_to(interpreter("openenv"))
    variables = VARIABLES | {"UV_OFFLINE": "1"}  # It would resolve a lock file that nothing reads.
    subprocess.run([".venv-openenv/bin/openenv", "init", "echo"], cwd=tmp_path, env=variables, check=True)
    before, after = trained(tmp_path, "openenv", "eval_sampled/return")
    assert before < 1.3 and after > before + 0.7


@pytest.mark.parametrize("version", [None, "0.3.1"])
def test_a_multi_turn_environment_of_verifiers_trains(tmp_path, version):
    (tmp_path / ".venv-verifiers").symlink_to(interpreter("verifiers", version))
    if version:
        shutil.copy(FOREIGN / "opposites.py", tmp_path)
    else:
        (tmp_path / "opposites.py").write_text(re.search(r"```python\n(# opposites.py\n.*?)```", PAGE, re.S)[1])
    before, after = trained(tmp_path, "verifiers", "eval_sampled/reward")
    assert before < 0.4 and after > before + 0.25
