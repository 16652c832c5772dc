"""Reads the configs, memories, metrics and results that earlier releases stored."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from envs.masking import masked_config
from rl.credit.lags import fitted, no_evidence

DEFAULTS = 4
"""The version of the config's defaults. Raise it when one changes: older runs then resume from their stored values."""
MOVED = {
    "envs.matching": "envs.rewards",
    "envs.parsing": "envs.formats",
    "envs.adapters.openenv_actions": "envs.adapters.openenv",
    "rl.update.losses": "rl.losses",
}
"""Maps the old dotted path of a module or a callable that stored configs may name to its new one."""
OPTAX = "optax"
"""How a config stores an optax transformation or schedule. Its numbers count in the hash of the user's code."""


def migrated(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Brings a stored config to today's form, and masks any secret in it.

    A key that an earlier release lacked gets the value that matches what that release did.
    """
    text = json.dumps(masked_config(stored))
    for old, new in MOVED.items():
        text = re.sub(rf'"{re.escape(old)}(?=[."])', f'"{new}', text)
    config = json.loads(re.sub(r'("(?:transform|schedule)": )"\w+\([^"]*"', rf'\1"{OPTAX}"', text))
    if "defaults" not in config:
        limits = config["sampling"]
        loss = {"episode_tokens": limits["max_turns"] * limits["max_turn_tokens"], **config["loss"]}
        config |= {"defaults": 1, "loss": loss, "template": {"guide": False, **config.get("template", {})}}
    if config["defaults"] < 3:
        config |= {section: {"step_limit": None, **config.get(section, {})} for section in ("optimizer", "warmup")}
        if config["loss"].get("mismatch_cap") is None:
            config["loss"]["mismatch_cap"] = 2.0 if config["sampling"].get("staleness") else 0
    fields = config["credit"].get("kwargs", {}) if isinstance(config.get("credit"), dict) else {}
    if config["defaults"] < 4 and fields.get("sketch") == 64 and "rl.credit.lags.with_evidence" in str(fields):
        fields |= {"sketch": fitted().sketch, "updates_first": True}
    return config


def migrated_memory(arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Brings the arrays of a credit's memory, in their stored order, to today's layout.

    `fitted` once held four: sums of sketches [64, J, 64], `products`, `next_fold` and `weights`. The last three are
    kept. The sketches were of another gradient than the sampler's, so that part of the evidence begins anew.
    """
    found: list[np.ndarray] = []
    for array in arrays:
        found.append(array)
        terms = array.size
        if terms > 2 and [own.shape for own in found[-4:]] == [(64, terms, 64), (terms, terms), (), (terms,)]:
            found[-4:-3] = map(np.asarray, no_evidence(lags=terms - 2)[:2])
    return found


def migrated_result(run: dict[str, Any]) -> dict[str, Any]:
    """Brings an entry of a comparison's `results.json` to today's form, with its `episodes` so far at each step."""
    if "episodes_a_step" not in run:
        return run
    steps = sorted({step for curve in run["curves"].values() for step, _ in curve})
    return {"episodes": [(step, step * run["episodes_a_step"]) for step in steps], **run}


def unscored(row: Mapping[str, Any], split: str) -> float:
    """Returns the share of an evaluation's episodes that had no score.

    For a row from before that was logged, it is the share that outside faults failed.
    """
    if f"{split}/unscored" in row or not (lost := row.get(f"{split}/faults/world")):
        return row.get(f"{split}/unscored", 0.0)
    share = row[f"{split}/failed"] * lost / (lost + row[f"{split}/faults/policy"])
    return round(share - row[f"{split}/end/prompt"], 9)


def with_missing_counted(row: Mapping[str, Any], key: str) -> float | None:
    """Returns a score from a row, with unscored episodes counted as 0, or None if that cannot be told.

    An evaluation that did not log `unscored` left those episodes out of its means.
    """
    split, value = key.partition("/")[0], row.get(key)
    if value is None or f"{split}/unscored" in row or (share := unscored(row, split)) <= 0:
        return value
    return value * (1 - share) if value >= 0 else None
