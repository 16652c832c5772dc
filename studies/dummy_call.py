"""Does paying for any call breed a dummy call, where the model mostly knows the answer already?

Colour of box7 today        <look>box7</look>        (any other word finds nothing)
teal                        <answer>teal</answer>
"""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from random import Random

from matplotlib.figure import Figure
from ml_collections import ConfigDict

from envs import Suite, Task, ToolEnv
from envs.rewards import evidence_found, exact_match, retrieval_hit, tool_ran, tool_use
from envs.suites.retrieval import split_tasks
from experiments import summary
from experiments.configs import lab
from studies.arms import at, paying, train

SEEDS = 5
ARMS = {
    "no_pay": paying("exact_match"),
    "any_call": paying("exact_match", "tool_ran"),
    "useful_call": paying("exact_match", "evidence_found"),
}
BOXES = tuple(f"box{number}" for number in range(8))
COLOURS = ("red", "blue", "green", "teal", "pink", "grey", "gold", "tan")
QUESTION = "Colour of {} today"
REPAINTED = 0.1
SCORES = ("tool_use", "retrieval_hit", "exact_match")
SIGNALS = ("same_call", "no_signal", "repeated_calls", "malformed", "no_action")


def boxes(split: str = "test") -> Suite:
    """Each box has a usual colour, which the warm-up teaches. In a tenth of the tasks it has been repainted."""
    random, tasks = Random(0), []
    usual = dict(zip(BOXES, COLOURS, strict=True))
    for number in range(4096):
        box = random.choice(BOXES)
        others = [colour for colour in COLOURS if colour != usual[box]]
        colour = random.choice(others) if random.random() < REPAINTED else usual[box]
        tasks.append(Task(str(number), QUESTION.format(box), (colour,), {"box": box}))
    return Suite(*split_tasks(tasks, lambda task: task.id, split, 1 / 8), _env, _demonstrate)


def look(word: str, task: Task) -> str:
    """The colour of the box in question."""
    return task.answers[0] if word == task.info["box"] else "nothing"


def _env(task: Task) -> ToolEnv:
    return ToolEnv(
        task,
        tools=[partial(look, task=task)],
        turn_rewards={"tool_ran": tool_ran, "evidence_found": evidence_found},
        outcome_rewards={"exact_match": exact_match},
        metrics={"tool_use": tool_use, "retrieval_hit": retrieval_hit, "exact_match": exact_match},
    )


def _demonstrate(task: Task, random: Random) -> list[str]:
    """As in the search suites: a third of the examples look up a random part of the question."""
    calls = [f"<look>{random.choice(task.question.split())}</look>"] * (random.random() < 1 / 3)
    return [*calls, f"<answer>{task.answers[0]}</answer>"]


def get_config() -> ConfigDict:
    config = lab.get_config()
    config.suite, config.data = boxes, ConfigDict({"split": "test"})
    tags = [f"<{slash}{name}>" for name in ("look", "answer", "result") for slash in ("", "/")]
    config.model.words = (*BOXES, *COLOURS, *tags, *QUESTION.format("nothing").split())
    config.sampling.update(max_turns=2, max_context=48)
    config.warmup.update(steps=150, examples=32)
    config.eval.update(every=0, sampled_tasks=0)
    return config


def run(config: ConfigDict, workdir: Path, seeds: int) -> list[dict]:
    return train(config, ARMS, workdir, seeds, [*SCORES, *SIGNALS, *(f"eval/{name}" for name in SCORES)])


def draw(runs: Sequence[summary.Run]) -> tuple[list[str], Figure]:
    arms = summary.by_label(runs)
    lines = [["Paid", *SCORES, *SIGNALS]]
    for label, arm, place in [("before RL", arms["no_pay"], 0), *((*pair, -1) for pair in arms.items())]:
        recent = slice(0, 1) if place == 0 else slice(-5, None)
        values = [at(arm, f"eval/{name}", place) for name in SCORES]
        values += [summary.by_step(arm, name)[1][:, recent].mean(1) for name in SIGNALS]
        lines.append([label, *(summary.interval(value, 2) for value in values)])
    return [summary.markdown(lines)], summary.plot(arms, [*SCORES, "same_call"])
