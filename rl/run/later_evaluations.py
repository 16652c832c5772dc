"""The evaluations that the command `evaluate` adds to a workdir. Each is a folder that reads as a workdir does."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from etils import epath

from rl.run.workdir import FORMAT, Writer, load_metrics, replace
from sampling.episode import Episode

FOLDER = "evaluations"
MARK = "same_task.json"
"""An evaluation with this file was on the run's own task, and so counts in its report and for its best checkpoint."""


def store(
    workdir: epath.Path, config: Mapping, row: Mapping, batches: Mapping[str, Sequence[Episode]], is_same_task: bool
) -> epath.Path:
    """Keeps an evaluation in a new folder, named for its row's step."""
    name = str(step := row["step"])
    while (workdir / f"answers-{name}.csv").exists() or (workdir / FOLDER / name).exists():
        name = f"{step}-{int(name.partition('-')[2] or 1) + 1}"
    writer = Writer(workdir / FOLDER / name)
    writer.begin(config)
    for split, episodes in batches.items():
        writer.add_episodes(split, step, episodes)
    writer.add_row(row)
    if is_same_task:
        replace(writer.path / MARK, json.dumps({"format": FORMAT}).encode())
    return writer.path


def folders(workdir: epath.Path) -> list[epath.Path]:
    """Those on the run's own task, by step and then from the oldest."""
    found = [path.parent for path in (workdir / FOLDER).glob(f"*/{MARK}")]
    return sorted(found, key=lambda path: [int(number) for number in path.name.split("-") if number.isdecimal()])


def rows(workdir: epath.Path) -> list[dict[str, Any]]:
    """The metrics in `folders`."""
    return [row for folder in folders(workdir) for row in load_metrics(folder)]
