"""Credit, losses, the update and the training loop."""

# ruff: noqa: E402
import runpy
from pathlib import Path

_clashes = runpy.run_path(str(Path(__file__).parents[1] / "envs/runtime/clashes.py"))
_clashes["refuse_clashes"]("envs", "models", "sampling")

from rl.groups import advantages, to_groups
from rl.policy import Policy
from rl.run.workdir import load_episodes, load_metrics
from rl.settings import RewardModel
from rl.state import State
from rl.trainer import Trainer

__all__ = ["Policy", "RewardModel", "State", "Trainer", "advantages", "load_episodes", "load_metrics", "to_groups"]
