"""The steps with the best held-out scores. The keys of `eval` may change, so only like evaluations are compared."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from etils import epath

from rl.run import later_evaluations
from rl.run.metrics import kind, measure_of
from rl.run.workdir import load_metrics

Row = Mapping[str, Any]


class Design(NamedTuple):
    """What makes evaluations alike. The score is the greedy one, if there is one."""

    tasks: int
    split: str
    measure: str

    @classmethod
    def of(cls, row: Row) -> "Design":
        split = "eval" if "eval/tasks" in row else "eval_sampled"
        return cls(row.get(f"{split}/tasks", 0), split, measure_of(row))


class Best(NamedTuple):
    step: int
    score: float
    design: Design

    def __str__(self) -> str:
        return f"step {self.step}, with {self.design.measure} {self.score:.3g} on {self.design.tasks} held-out tasks"


def best_steps(evaluations: Iterable[Row], among: Collection[int]) -> set[int]:
    """Of some steps, the best under each design. A run keeps all of these, so that no change of design loses one."""
    return {_best(design, scores).step for design, scores in _scores(evaluations, among).items()}


def best_checkpoint(workdir: epath.Path, saved: Collection[int]) -> Best | None:
    """The best under the design of the run's last evaluation, or under a larger one that covers every checkpoint."""
    own = [row for row in load_metrics(workdir) if kind(row) == "eval"]
    by_design = _scores([*own, *later_evaluations.rows(workdir)], saved)
    designs = [design for design, scores in by_design.items() if scores.keys() == set(saved)]
    if own:
        usual = Design.of(own[-1])
        designs = [design for design in designs if design.measure == usual.measure and design.tasks > usual.tasks]
        designs += [usual] if usual in by_design else []
    return _best(max(designs), by_design[max(designs)]) if designs else None


def _scores(evaluations: Iterable[Row], among: Collection[int]) -> dict[Design, dict[int, float]]:
    """Under each design, the latest score of each step."""
    found: dict[Design, dict[int, float]] = defaultdict(dict)
    for row in (row for row in evaluations if row["step"] in among):
        design = Design.of(row)
        if (score := row.get(f"{design.split}/{design.measure}")) is not None and math.isfinite(score):
            found[design][row["step"]] = score
    return found


def _best(design: Design, scores: Mapping[int, float]) -> Best:
    """A tie goes to the later step."""
    score, step = max((score, step) for step, score in scores.items())
    return Best(step, score, design)


def first_and_last(rows: Sequence[Row]) -> list[Row]:
    """A run's last evaluation, after its first one of that size if that is another."""
    evaluations = [row for row in rows if kind(row) == "eval"]
    alike = [row for row in evaluations if Design.of(row).tasks == Design.of(evaluations[-1]).tasks]
    return alike[:1] + alike[1:][-1:]
