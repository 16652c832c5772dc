"""Episodes, and the engine and scheduler that sample them. `rl.Policy.sample` is the way in."""

# ruff: noqa: E402
import runpy
from pathlib import Path

_clashes = runpy.run_path(str(Path(__file__).parents[1] / "envs/runtime/clashes.py"))
_clashes["refuse_clashes"]("envs", "models")

from sampling.episode import Episode, Segment, Source
from sampling.settings import Forks

__all__ = ["Episode", "Forks", "Segment", "Source"]
