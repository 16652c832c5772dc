"""The evaluations that the command `evaluate` adds to a workdir. Each is a folder that reads as a workdir does."""

from collections.abc import Mapping, Sequence
from typing import Any

from etils import epath
from flax.traverse_util import flatten_dict

from rl.run.workdir import Writer, load_config, load_metrics
from sampling.episode import Episode

FOLDER = "evaluations"
SAME_TASK = ("suite", "data.", "seats.", "template.", "sampling.max_", "sampling.temperature", "sampling.thinking")
"""How the keys begin in which an evaluation must agree with its run, to count as one of that run's own."""


def store(
    workdir: epath.Path, config: Mapping, step: int, row: Mapping, batches: Mapping[str, Sequence[Episode]]
) -> epath.Path:
    """Keeps an evaluation in a new folder, named for its step."""
    name = str(step)
    while (workdir / f"answers-{name}.csv").exists() or (workdir / FOLDER / name).exists():
        name = f"{step}-{int(name.partition('-')[2] or 1) + 1}"
    writer = Writer(workdir / FOLDER / name)
    writer.begin(config)
    for split, episodes in batches.items():
        writer.add_episodes(split, step, episodes)
    writer.add_row({"step": step, **row})
    return writer.path


def comparable(workdir: epath.Path) -> list[epath.Path]:
    """For each step, in order, the folder of its latest evaluation on the run's own task."""
    task, latest = _task(load_config(workdir)), dict[int, epath.Path]()
    folders = [path.parent for path in (workdir / FOLDER).glob("*/metrics.jsonl")]
    for folder in sorted(folders, key=lambda path: (len(path.name), path.name)):
        if _task(load_config(folder)) == task:
            latest |= {row["step"]: folder for row in load_metrics(folder)}
    return [latest[step] for step in sorted(latest)]


def _task(config: Mapping[str, Any]) -> dict[str, Any]:
    keys = flatten_dict(dict(config), sep=".")
    return {key: value for key, value in keys.items() if key.startswith(SAME_TASK) and value is not None}
