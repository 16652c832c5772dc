"""The learning rate may change when a run resumes. A workdir's `changes.json` says when and how it did."""

import json
from collections.abc import Mapping
from typing import Any

from etils import epath

from experiments.resuming import optax_text
from experiments.resuming.stored_config import differences
from rl.run.workdir import FORMAT, check_format, replace
from rl.settings import Settings


def is_rate(key: str, was: Any, now: Any) -> bool:
    """Whether a change to a key is one of the rate. A transformation must keep its parts."""
    if key in ("optimizer.transform", "critic.transform"):
        return bool(was and now) and optax_text.part_names(was) == optax_text.part_names(now)
    return key in ("optimizer.learning_rate", "optimizer.schedule", "critic.learning_rate")


def find(stored: Mapping[str, Any], settings: Settings) -> dict[str, tuple[Any, Any]]:
    """The stored and the new value of each key that changes the rate. `steps` does under a schedule that it spans."""
    if not stored:
        return {}
    changes = {key: values for key, values in differences(stored, settings).items() if is_rate(key, *values)}
    if settings.optimizer.schedule in ("cosine", "linear") and stored["steps"] != settings.steps:
        changes["steps"] = stored["steps"], settings.steps
    return changes


def history(workdir: epath.Path) -> list[dict[str, Any]]:
    """Each change: its `key`, what it `was` and is `now`, and the `step` after which it applied."""
    path = workdir / "changes.json"
    if not path.exists():
        return []
    check_format(stored := json.loads(path.read_bytes()), path)
    return stored["changes"]


def record(workdir: epath.Path, changes: Mapping[str, tuple[Any, Any]], step: int) -> None:
    """Adds the changes with which a run goes on from a step. An earlier one applies from there at the latest."""
    entries = [entry | {"step": min(entry["step"], step)} for entry in history(workdir)]
    new = [{"step": step, "key": key, "was": was, "now": now} for key, (was, now) in changes.items()]
    if entries[-len(new) :] != new:  # A run may have been killed between this file and its config.
        entries += new
    if entries:
        replace(workdir / "changes.json", json.dumps({"format": FORMAT, "changes": entries}, indent=2).encode())
