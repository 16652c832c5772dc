"""What the studies share: training their arms, and keeping what they find."""

import json
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import jax
from ml_collections import ConfigDict

from experiments import runs
from experiments.compare import Arm, compare
from experiments.comparison import summary
from experiments.config import changed
from experiments.configs import lab
from rl import State, Trainer, load_metrics
from rl.credit import Group, mt_grpo
from rl.settings import Settings
from rl.storage.workdir import locate, replace


def lab_config() -> ConfigDict:
    """Returns the config `lab`, with a greedy evaluation at each end of a run and no other."""
    config = lab.get_config()
    config.eval.update(every=0, sampled_tasks=0)
    return config


def with_unbiased_default(config: ConfigDict) -> ConfigDict:
    """Returns a config with `reward_to_go` in place of the default credit, for a study that is not about credit."""
    return changed(config, {"credit": "reward_to_go"}) if config.credit == Settings.credit else config


def train(config: ConfigDict, workdir: Path, seeds: int, arms: Mapping[str, Arm], keys: Sequence[str]) -> list[dict]:
    """Runs a comparison. Returns each run's curves of `keys`, and the tokens that its RL steps sampled."""
    compare(config, arms, workdir, seeds)
    found = [{"label": label, "seed": config.seed + number} for number in range(seeds) for label in arms]
    for run in found:
        rows = [row for row in load_metrics(folder_of(run, workdir)) if row["step"] <= config.steps]
        run["sampled"] = int(sum(row.get("tokens/decode", 0) for row in rows))
        run["curves"] = summary.curves(rows, keys)
    return found


def folder_of(run: summary.Run, workdir: Path) -> Path:
    """Returns the workdir in which `train` left one of its runs."""
    return workdir / f"seed-{run['seed']}" / run["label"]


def warmed_up(config: ConfigDict) -> tuple[Trainer, State]:
    """Returns a trainer and its state after the warm-up, without writing anything."""
    trainer, state = runs.load(config)
    for state, _ in trainer.warm_up(state):  # noqa: B007, B020
        pass
    return trainer, state


def kept(path: Path, compute: Callable[..., Any], *arguments: Any) -> Any:
    """Returns `compute(*arguments)`, cached in a JSON file. This is how a study resumes."""
    if not path.exists():
        replace(locate(path), json.dumps(compute(*arguments)).encode())
    return json.loads(path.read_bytes())


def paying(*names: str) -> Callable[[Group], jax.Array]:
    """Returns `mt_grpo` on the named rewards alone. Arms that differ so share an environment, and thus a warm-up."""
    return partial(_paying, names=names)


def _paying(group: Group, names: Sequence[str]) -> jax.Array:
    def named(rewards: Mapping[str, jax.Array]) -> dict[str, jax.Array]:
        return {name: paid for name, paid in rewards.items() if name in names}

    return mt_grpo()(
        group.replace(turn_rewards=named(group.turn_rewards), outcome_rewards=named(group.outcome_rewards))
    )
