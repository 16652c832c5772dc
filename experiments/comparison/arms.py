"""The arms of a comparison, as the command line names them."""

import itertools
import re
from collections.abc import Sequence
from typing import Any

from ml_collections import ConfigDict

from experiments.config import parse_value


def read_arms(config: ConfigDict, credits: str, sweeps: Sequence[str]) -> dict[str, dict[str, Any]]:
    """Each credit with each combination of the swept values, by label."""
    arms = {}
    for credit, *swept in itertools.product(_items(credits), *map(_settings, sweeps)):
        preset, *own = credit.split(":")
        if not all("=" in change for change in own):
            raise ValueError(f"--credits has {credit!r}; expected NAME or NAME:KEY=VALUE, as in gae:forks.values=4.")
        pairs = [(key, text) for key, _, text in (change.partition("=") for change in (*own, *swept))]
        if len(dict(pairs)) < len(pairs):
            raise ValueError(f"The arm {':'.join([credit, *swept])!r} sets a key twice.")
        values = {key: parse_value(config, key, text) for key, text in pairs}
        label = ":".join(swept if credit == "config" and swept else [credit, *swept])
        arms[label] = {"credit": config.credit if preset == "config" else preset, **values}
    return arms


def _settings(sweep: str) -> list[str]:
    key, _, values = sweep.partition("=")
    if not (key and _items(values)):
        raise ValueError(f"--sweep={sweep} is not valid: expected KEY=VALUE,VALUE, as in loss.kl=0,0.01.")
    return [f"{key.strip().removeprefix('config.')}={value}" for value in _items(values)]


def _items(text: str) -> list[str]:
    """A list with commas. Those inside brackets belong to one value."""
    return [item.strip() for item in re.split(r",(?![^()\[\]]*[)\]])", text) if item.strip()]
