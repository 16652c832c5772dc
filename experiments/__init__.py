"""Configs and commands. From Python, use `experiments.runs`."""

import runpy
from pathlib import Path

_clashes = runpy.run_path(str(Path(__file__).parents[1] / "envs/runtime/clashes.py"))
_clashes["refuse_clashes"]("envs", "models", "sampling", "rl")
