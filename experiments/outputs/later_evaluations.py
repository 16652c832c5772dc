"""The evaluations that the command `evaluate` adds to a workdir. Each is a folder that reads as a workdir does."""

from collections.abc import Mapping, Sequence
from typing import Any

from etils import epath

from experiments.resuming.stored_config import flat, to_json
from rl.run.workdir import Writer, load_config, load_metrics
from rl.settings import Settings
from sampling.episode import Episode

FOLDER = "evaluations"
SAME_TASK = ("suite", "data.", "seats.", "template.", "sampling.max_", "sampling.temperature", "sampling.thinking")
"""How the keys begin in which an evaluation must agree with its run, to be shown in that run's report."""


def store(
    workdir: epath.Path, settings: Settings, step: int, row: Mapping, batches: Mapping[str, Sequence[Episode]]
) -> epath.Path:
    """Keeps an evaluation in a new folder, named for its step."""
    name = str(step)
    while (workdir / f"answers-{name}.csv").exists() or (workdir / FOLDER / name).exists():
        name = f"{step}-{int(name.partition('-')[2] or 1) + 1}"
    writer = Writer(workdir / FOLDER / name)
    writer.begin(to_json(settings))
    for split, episodes in batches.items():
        writer.add_episodes(split, step, episodes)
    writer.add_row({"step": step, **row})
    return writer.path


def comparable(workdir: epath.Path) -> list[epath.Path]:
    """For each step, in order, the folder of its latest evaluation on the run's own task."""
    task, latest = _task(load_config(workdir)), {}
    folders = [path.parent for path in (workdir / FOLDER).glob("*/metrics.jsonl")]
    for folder in sorted(folders, key=lambda path: (len(path.name), path.name)):
        if _task(load_config(folder)) == task:
            latest |= {row["step"]: folder for row in load_metrics(folder)}
    return [latest[step] for step in sorted(latest)]


def _task(config: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in flat(config).items() if key.startswith(SAME_TASK) and value is not None}
