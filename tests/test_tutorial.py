"""The tutorial, followed as written with SmolLM2, from a wheel and outside the checkout."""

import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
import time

import pytest

from tests.helpers import ROOT


def installed_from_a_wheel(folder):
    ignored = shutil.ignore_patterns(".*", "runs", "build", "*.egg-info")
    shutil.copytree(ROOT, folder / "checkout", ignore=ignored)
    pip = sys.executable, "-m", "pip", "--quiet"
    subprocess.run([*pip, "wheel", "--no-deps", "./checkout"], cwd=folder, check=True)
    (wheel,) = folder.glob("*.whl")
    subprocess.run([*pip, "install", "--no-deps", "--target=site", wheel], cwd=folder, check=True)
    return wheel.name, folder / "site"


@pytest.mark.slow
def test_it_leads_to_a_served_policy_that_uses_the_tool_and_to_a_figure(tmp_path):
    wheel, site = installed_from_a_wheel(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as free:
        page = (ROOT / "docs/tutorial.md").read_text().replace("8000", str(free.getsockname()[1]))
    assert wheel in page
    (folder := tmp_path / "mine").mkdir()
    for source, name in re.findall(r"```python\n(# (\w+\.py)\n.*?)```", page, re.S):
        (folder / name).write_text(source)
    env = {**os.environ, "JAX_NUM_CPU_DEVICES": "1", "PYTHONPATH": str(site)}
    options = {"cwd": folder, "env": env, "stdout": subprocess.PIPE, "text": True}

    def run(words):
        began, shown = time.monotonic(), subprocess.run([sys.executable, *words], check=True, **options).stdout
        print(shown, f"{shlex.join(words)} took {time.monotonic() - began:.0f} s", flush=True)
        return shown

    commands = map(shlex.split, re.findall(r"^\$ python (.*)", page, re.M))
    inspect, train, evaluate, export, serve, ask, compare, drill = commands
    assert run(["-c", "import rl; print(rl.__file__)"]).startswith(str(site))
    assert "Nothing was found" in run(inspect)
    run(train)
    scores = {row["step"]: row["eval/close"] for row in map(json.loads, run(evaluate).splitlines())}
    best = max(scores, key=lambda step: (scores[step], step))
    assert list(scores) == [0, 2, 4, 6] and scores[best] >= 0.9
    assert f"Wrote step {best} " in run(export) and (folder / "orders-model/config.json").exists()
    with subprocess.Popen([sys.executable, *serve], **options) as server:
        try:
            assert any(line.startswith("Serving at") for line in server.stdout)
            assert "10.2" in run(ask)
        finally:
            server.terminate()
    assert "Outcome only" in run(compare) and "Whole episode" in run(drill)
    assert all((folder / path).exists() for path in re.findall(r"`(runs/[^`]+)`", page))
