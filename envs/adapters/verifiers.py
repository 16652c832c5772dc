"""An environment of verifiers as a suite. It runs in its own interpreter, as an agent that calls our endpoint."""

import math
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from random import Random
from typing import Any

from envs.adapters.games import move_of
from envs.adapters.guests import verifiers_loader
from envs.agent_env import AgentEnv, Endpoint
from envs.faults import Fault, failed, gravest
from envs.formats import Format
from envs.protocol import Clip, Demonstration, End, Outcome, Refused, Reply, Reward, Step, Suite, Task, Unavailable
from envs.runtime.guest import Guest, Process
from envs.suites.splits import check_split, shuffled, split_tasks

__all__ = ["verifiers"]


def verifiers(
    id: str,
    python: str,
    folder: str = ".",
    options: Mapping[str, Any] | None = None,
    most_tasks: int | None = None,
    split: str = "test",
    share: float = 0.1,
    turn_rewards: Mapping[str, Reward] | None = None,
    format: Format | None = None,
    demonstrate: Callable[[Task, Random], Demonstration] | None = None,
) -> Suite:
    """The environment's tasks and rollouts. Each of its rewards, times its weight, is an outcome reward of that name.

    Args:
        id: The environment's module or package, which is installed in `python` or lies in `folder`.
        python: An interpreter that has `verifiers`, or the folder of its virtual environment.
        options: The arguments of its `load_environment`. For a taskset, they are the `env` section of its config.
        most_tasks: How many of its tasks are read. By default all are, or 4,096 of an endless taskset.
        split: "test" is its `eval_dataset`, or else a held-out `share` of its tasks. "dev" is another such share.
        turn_rewards: Rewards of your own for each turn, as `AgentEnv` takes them.
        format: How the policy writes calls. By default it is its chat template's own way.
        demonstrate: Gives the replies of an example, for the warm-up.
    """
    check_split(split)
    if most_tasks is not None and not (isinstance(most_tasks, int) and most_tasks >= 1):
        raise ValueError(f"data.most_tasks is {most_tasks!r}; expected a whole number of at least 1.")
    if not (isinstance(share, float) and 0 < share < 1):
        raise ValueError(f"data.share is {share!r}; expected a number between 0 and 1.")
    world = _World(Guest(python, folder, verifiers_loader, id=id, options=dict(options or {}), most_tasks=most_tasks))
    train, held = world.tasks(id, "train"), shuffled(world.tasks(id, "eval"))
    if split == "dev" or not held:
        train, held = _split(id, train, split, share)
    return Suite(train, held, partial(_Rollout, world, turn_rewards=turn_rewards, format=format), demonstrate)


class _World:
    """The other interpreter. Tasks are known by their places, so after a death it must come back with the same ones."""

    def __init__(self, guest: Guest) -> None:
        self._guest, self._rows = guest, guest.process().description

    def tasks(self, id: str, part: str) -> list[Task]:
        tasks = []
        for index, row in enumerate(self._rows[part]):
            info = {"part": part, "index": index, "digest": row["digest"]}
            tasks.append(Task(f"{id}/{part}/{index}", row["question"], row["answers"], info))
        return tasks

    def process(self) -> Process:
        process = self._guest.process()
        if process.description is not self._rows and process.description != self._rows:
            raise Unavailable("The environment's process died, and has other tasks now. Seed whatever draws them.")
        self._rows = process.description
        return process


class _Rollout(AgentEnv):
    def __init__(self, world: _World, task: Task, **options: Any) -> None:
        self._process, self._beginning = world.process(), threading.Lock()
        self._verdict: Future | None = None
        self._is_closed, self._last_move = False, ""
        super().__init__(task, self._play, metrics={}, **options)

    def step(self, reply: Reply, clip: Clip) -> Step:
        self._last_move = move_of(reply)
        return super().step(reply, clip)

    def score(self, end: End) -> Outcome:
        """An episode that meets one of our limits is scored as it stands, as it would be at one of verifiers' own."""
        with self._beginning:
            assert self._verdict is not None
        if not self._verdict.done():
            self._process.call("halt", model=self._model).exception()
        outcome = super().score(end)  # This refuses the request that waits, and so ends the rollout.
        if end == "error":
            return outcome
        earlier = Fault(outcome.fault, outcome.error) if outcome.error else None
        try:
            verdict = _checked(self._verdict.result())
        except Refused:
            raise
        except (ConnectionError, RuntimeError, ValueError) as error:
            return failed(gravest(earlier, Fault.of(error)), outcome)
        metrics = {**outcome.metrics, **verdict["metrics"]}
        answer = self._last_move if end == "done" else None
        return replace(outcome, rewards=verdict["rewards"], metrics=metrics, answer=answer)

    def close(self) -> None:
        with self._beginning:
            self._is_closed = True
            if self._verdict is not None:
                self._verdict.cancel()
        super().close()

    def _play(self, task: Task, endpoint: Endpoint) -> None:
        place = {"part": task.info["part"], "index": task.info["index"]}
        with self._beginning:
            if self._is_closed:
                return
            self._model = endpoint.model
            address = {"base_url": endpoint.base_url, "api_key": endpoint.api_key, "model": endpoint.model}
            self._verdict = self._process.call("play", **place, **address)
        self._verdict.result()


def _checked(verdict: Mapping[str, Any]) -> Mapping[str, Any]:
    if "refusal" in verdict:
        raise Refused(verdict["refusal"])
    for name, value in verdict["rewards"].items():
        if not math.isfinite(value):
            raise ValueError(f"The reward {name!r} is {value}.")
    return verdict


def _split(id: str, tasks: Sequence[Task], split: str, share: float) -> tuple[list[Task], list[Task]]:
    try:
        return split_tasks(tasks, lambda task: task.info["digest"], split, share)
    except ValueError:
        raise ValueError(f"{id} has too few different tasks to hold out data.share={share} of them.") from None
