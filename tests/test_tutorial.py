"""The tutorial, followed as written with SmolLM2, from a wheel and outside the checkout."""

import json
import os
import re
import shlex
import socket
import subprocess
import sys
import time

import pytest

from tests.helpers import ROOT
from tests.helpers.wheels import installed_from_a_wheel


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
    (folder / "models").mkdir()
    (folder / "models/notes.py").touch()
    (folder / "envs.py").touch()
    refused = subprocess.run([sys.executable, *inspect], stderr=subprocess.PIPE, **options)
    assert refused.returncode and f"{folder / 'envs.py'} hides" in refused.stderr and "`my_envs`" in refused.stderr
    (folder / "envs.py").rename(folder / "my_envs.py")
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
