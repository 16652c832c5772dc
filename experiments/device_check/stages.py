"""Runs one stage in this process."""

import importlib
import json
import sys

from experiments import cli
from experiments.device_check.stage import Stage

MODULES = {"short": "speed", "warm": "speed", "large": "speed"}
"""Where a stage lives, if not under its own name. Each imports its own, so a missing package fails only that one."""


def _run() -> None:
    stage = Stage(**json.loads(sys.argv[1]))
    importlib.import_module(f"experiments.device_check.{MODULES.get(stage.name, stage.name)}").run(stage)


if __name__ == "__main__":
    cli.run(_run)
