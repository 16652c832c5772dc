"""Notices a change to a user's own code: the credit, rewards and tools that a config leads to."""

import dataclasses
import hashlib
import json
from typing import Any

from etils import epath

from experiments.resuming.code_facts import facts
from rl.reward_model.scorer import CALIBRATION, FOLDER, entries
from rl.run.workdir import FORMAT, check_format, locate, replace
from rl.settings import Settings

Prints = dict[str, str]
"""For each config key that leads to a user's code, a hash of all of that code."""
METHOD = 2
"""How the hashes are made. Those of another method say nothing of today's code."""
AFTER_WARMUP = {"credit", "annotate", "group_rewards"}
"""Keys whose code has no effect before step 1."""


def fingerprints(settings: Settings) -> Prints:
    """Hashes of compiled code, so that comments and layout do not count, and a notebook's functions do."""
    prints = {}
    for field in dataclasses.fields(settings):
        if field.name != "log" and (found := facts(getattr(settings, field.name))):
            prints[field.name] = hashlib.sha256(found.encode(errors="replace")).hexdigest()[:12]
    for name, entry in entries(settings).items():  # Training a reward model further changes its calibration.
        if (path := locate(entry.path) / FOLDER / CALIBRATION).exists():
            prints[f"reward_models.{name}"] = hashlib.sha256(path.read_bytes()).hexdigest()[:12]
    return prints


def history(workdir: epath.Path) -> list[dict[str, Any]]:
    """Each version of the code that a run has had: the `step` that it took over from, and its `hashes`."""
    path = workdir / "code.json"
    if not path.exists():
        return []
    check_format(stored := json.loads(path.read_bytes()), path)
    return stored["versions"]


def comparable(workdir: epath.Path) -> list[dict[str, Any]]:
    """The versions in `history` whose hashes were made as today's are."""
    return [version for version in history(workdir) if version.get("method") == METHOD]


def changed(before: Prints, after: Prints) -> list[str]:
    """The keys whose code differs."""
    return [key for key in before | after if before.get(key) != after.get(key)]


def record(workdir: epath.Path, prints: Prints, step: int | None) -> list[str]:
    """Notes the code with which a run begins, or goes on from a step. Returns the keys that differ from the last."""
    versions = [] if step is None else history(workdir)
    for version in versions if step == 0 else ():
        used = {key: value for key, value in version["hashes"].items() if key not in AFTER_WARMUP}
        version["hashes"] = used | {key: value for key, value in prints.items() if key in AFTER_WARMUP}
    is_comparable = bool(versions) and versions[-1].get("method") == METHOD
    keys = changed(versions[-1]["hashes"], prints) if is_comparable else []
    if keys or not is_comparable:
        versions.append({"step": step or 0, "changed": keys, "method": METHOD, "hashes": prints})
    replace(workdir / "code.json", json.dumps({"format": FORMAT, "versions": versions}, indent=2).encode())
    return keys
