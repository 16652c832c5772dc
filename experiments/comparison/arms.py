"""The arms of a comparison, as the command line names them."""

import itertools
from collections.abc import Sequence
from typing import Any

from ml_collections import ConfigDict

from experiments.config import parse_value


def read_arms(config: ConfigDict, credits: str, sweeps: Sequence[str]) -> dict[str, dict[str, Any]]:
    """Each credit with each combination of the swept values, by label."""
    arms = {}
    for credit, *swept in itertools.product(items(credits), *map(_settings, sweeps)):
        preset, *own = items(credit, ":")
        if not all("=" in change for change in own):
            raise ValueError(f"--credits has {credit!r}; expected NAME or NAME:KEY=VALUE, as in gae:forks.values=4.")
        pairs = [(key, text) for key, _, text in (change.partition("=") for change in (*own, *swept))]
        if len(dict(pairs)) < len(pairs):
            raise ValueError(f"The arm {':'.join([credit, *swept])!r} sets a key twice.")
        values = {key: parse_value(config, key, text) for key, text in pairs}
        label = ":".join(swept if credit == "config" and swept else [credit, *swept])
        chosen = config.credit if preset == "config" else parse_value(config, "credit", preset)
        arms[label] = {"credit": chosen, **values}
    return arms


def _settings(sweep: str) -> list[str]:
    key, _, values = sweep.partition("=")
    if not (key and items(values)):
        raise ValueError(f"--sweep={sweep} is not valid: expected KEY=VALUE,VALUE, as in loss.kl=0,0.01.")
    return [f"{key.strip().removeprefix('config.')}={value}" for value in items(values)]


def items(text: str, separator: str = ",") -> list[str]:
    """The parts of a text. A separator inside brackets belongs to one value."""
    items, depth = [""], 0
    for character in text:
        depth += (character in "([{") - (character in ")]}")
        if character == separator and not depth:
            items.append("")
        else:
            items[-1] += character
    return [item.strip() for item in items if item.strip()]
