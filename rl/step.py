"""The whole algorithm. `rl/trainer.py` makes a `Run` from a config, and `rl/run/loop.py` repeats `step`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from rl.learner import Learner
from rl.run.metrics import Metrics, with_player
from rl.stages.pipeline import Stage
from rl.state import State
from sampling.episode import Episode


@dataclass(frozen=True)
class Run:
    """The parts of a step. They hold no weights.

    Attributes:
        source: Plays the next batch.
        stages: Each adds rewards or annotations, in order.
        summarise: Describes a batch as it was played.
        resample: Replaces the groups that would teach nothing, if the config says so.
        credit: Gives each policy token its advantage.
        memories: Each lets a part of the state, such as the memory of a credit, learn from a batch.
        by_player: The episodes that each set of weights played. There is one set, unless this is a game.
        learners: How each of those learns.
    """

    source: Callable[[State], tuple[State, list[Episode]]]
    stages: Mapping[str, Stage]
    summarise: Callable[[State, list[Episode]], Metrics]
    resample: Stage
    credit: Callable[[State, Sequence[Episode]], list[np.ndarray]]
    memories: Sequence[Callable[[State, Sequence[Episode]], tuple[State, Metrics]]]
    by_player: Callable[[Sequence[Episode]], Mapping[str, list[Episode]]]
    learners: Mapping[str, Learner]


def step(run: Run, state: State) -> tuple[State, Metrics, list[Episode]]:
    """The next state, its metrics, and the episodes that it learned from."""
    state, episodes = run.source(state)
    for stage in run.stages.values():
        episodes = stage(state, episodes)
    played = run.summarise(state, episodes)

    episodes = run.resample(state, episodes)
    episodes = with_advantages(episodes, run.credit(state, episodes))
    state, learned = update(run, state, episodes)
    return state, played | learned, episodes


def update(run: Run, state: State, episodes: Sequence[Episode]) -> tuple[State, Metrics]:
    """Each player learns from the advantages of its own episodes."""
    metrics: Metrics = {}
    for remember in run.memories:
        state, noted = remember(state, episodes)
        metrics |= noted
    for name, own in run.by_player(episodes).items():
        player, learned = run.learners[name].learn(state, state.players[name], own)
        state = state.replace(players={**state.players, name: player})
        metrics = with_player(metrics, name, learned)
    return state.replace(step=state.step + 1), metrics


def with_advantages(episodes: Sequence[Episode], advantages: Sequence[np.ndarray]) -> list[Episode]:
    """The episodes, each with its `advantage` as an annotation."""
    if [len(episode.policy_tokens("turn")) for episode in episodes] != list(map(len, advantages)):
        raise ValueError("Each episode needs one advantage for each of its policy tokens.")
    return [episode.annotated("advantage", "token", own) for episode, own in zip(episodes, advantages, strict=True)]
