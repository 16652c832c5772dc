"""Loads a verifiers environment of either generation.

Both programs describe their tasks as `{"train": ROWS, "eval": ROWS}`, and have the methods `play` and `halt`.
"""

import importlib.util
import random
from typing import Any

from .verifiers_classic import Classic
from .verifiers_tasksets import Tasksets


def load(id: str, options: dict[str, Any], most_tasks: int | None) -> Classic | Tasksets:
    importlib.import_module("verifiers")
    random.seed(0)  # Tasks that are drawn at random must be the same in every process.
    program = _program(id, options, most_tasks)
    random.seed()  # What is drawn during an episode must not be.
    return program


def _program(id: str, options: dict[str, Any], most_tasks: int | None) -> Classic | Tasksets:
    name = id.rpartition("/")[2].partition("@")[0].replace("-", "_")
    if importlib.util.find_spec("verifiers.envs") is None:
        return Tasksets(id, options, most_tasks, name)
    module = importlib.import_module(name)
    if not hasattr(module, "load_environment"):
        raise ValueError(f"{name} has no load_environment(). If it is a taskset, install verifiers 0.4 or later.")
    return Classic(module.load_environment(**options), most_tasks)
