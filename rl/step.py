"""The plain on-policy step: `train_step`, and the parts that it calls. `rl/trainer.py` adds extensions to them.

It is GRPO's step, with the config's credit and loss. GRPO's own credit is `grpo_mr`.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from envs.protocol import Suite
from models.stopwatch import timing
from rl.groups import Advantages, assigner, largest_shape, with_advantages
from rl.learner import Learner
from rl.metrics import Metrics, signal_metrics, summarise
from rl.policy import sample_episodes
from rl.settings import Settings
from rl.state import State
from sampling.episode import Episode, Request
from sampling.settings import SHARED

Stage = Callable[[Any, list[Episode]], list[Episode]]
"""Takes a state and some whole groups, and returns them with other rewards or annotations. All hosts call it."""


def train_step(trainer: "BaseTrainer", state: State) -> tuple[State, Metrics, list[Episode]]:
    """Takes one step of RL: samples a batch, settles its rewards, assigns credit, and updates the weights.

    All hosts call it together. It reuses the memory of `state`'s arrays, so only the returned state can be used.

    Returns:
        The next state, the step's metrics, and the episodes that it trained on, each annotated with its "advantage".
    """
    state, episodes = trainer.sample_batch(state)
    episodes = run_stages(trainer.stages, state, episodes)

    advantages = trainer.assign_credit(state, episodes)
    metrics = trainer.batch_metrics(state, episodes) | signal_metrics(
        episodes, advantages, trainer.settings.batch.tasks
    )
    episodes, advantages = trainer.revise_batch(state, episodes, advantages)
    episodes = with_advantages(episodes, advantages)

    state, update_metrics = trainer.update_weights(state, episodes)
    return state.replace(step=state.step + 1), metrics | update_metrics, episodes


def run_stages(stages: Mapping[str, Stage], state: State | None, episodes: list[Episode]) -> list[Episode]:
    """Passes a batch through some stages in order, and returns it. Each stage's seconds are logged as `time/NAME`.

    All hosts must call it together. `state` is only passed on, and may be None if no stage reads it.
    """
    for name, stage in stages.items():
        with timing(name):
            episodes = stage(state, episodes)
    return episodes


class BaseTrainer:
    """The parts of a plain step. It holds no weights: those are in the `State` that each method is given.

    Args:
        suite: The tasks, and the environment in which they are played.
        stages: What settles the rewards of a sampled batch, by name and in order.
        learner: The loss and the optimiser.
        interrupted: The sampler asks this often, and raises `Interrupted` once it returns true.
    """

    def __init__(
        self,
        settings: Settings,
        suite: Suite,
        stages: Mapping[str, Stage],
        learner: Learner,
        interrupted: Callable[[], bool],
    ) -> None:
        self.settings, self.suite, self.stages, self.learner = settings, suite, stages, learner
        self.interrupted = interrupted
        self.compute_advantages = assigner(settings.credit, largest_shape(settings.largest_group, settings.sampling))

    def sample_batch(self, state: State) -> tuple[State, list[Episode]]:
        """Plays `batch.group` episodes of each of the next step's tasks. Returns the state, unchanged, and those."""
        return state, self.sample_groups(state, range(self.settings.batch.tasks))

    def sample_groups(self, state: State, groups: Iterable[int], attempt: int = 0) -> list[Episode]:
        """Plays some groups of the next step with the state's weights. Each further `attempt` has other tasks.

        All hosts call it together, and each gets all the episodes, before any stage.
        """
        requests = self.make_requests(state, state.step + 1, groups, attempt)
        return sample_episodes(state.policy, requests, interrupted=self.interrupted, others=state.policies)

    def make_requests(self, state: State, step: int, groups: Iterable[int], attempt: int = 0) -> list[Request]:
        """Returns a request for each episode of some of a step's groups. The seed and the step fix their randomness.

        `step` counts from 1, so the next step is `state.step + 1`. `groups` are indices below `batch.tasks`. Each
        `attempt` draws its own tasks and randomness.
        """
        tasks, draw = self.choose_tasks(state, step, attempt), (self.settings.seed, "train", step, attempt)
        return [
            Request(self.suite.env, self.suite.train[tasks[group]], group, sample, draw)
            for group in groups
            for sample in range(self.settings.batch.group)
        ]

    def choose_tasks(self, state: State, step: int, attempt: int) -> list[int]:
        """Returns the indices of a step's `batch.tasks` tasks, going through the training set in shuffled epochs.

        They index `suite.train`. `step` counts from 1, and each `attempt` has a shuffle of its own.
        """
        settings = self.settings
        return batch_indices(len(self.suite.train), settings.seed, f"train {attempt}", step, settings.batch.tasks)

    def assign_credit(self, state: State, episodes: Sequence[Episode]) -> Advantages:
        """Returns an advantage for each policy token of each episode, by applying the config's credit to each group."""
        return self.compute_advantages(episodes)

    def batch_metrics(self, state: State, episodes: Sequence[Episode]) -> Metrics:
        """Returns the mean rewards, scores and lengths of a batch as it was played, and its counts of faults."""
        return summarise(episodes)

    def revise_batch(
        self, state: State, episodes: list[Episode], advantages: Advantages
    ) -> tuple[list[Episode], Advantages]:
        """Returns the episodes and advantages to train on. A plain step trains on the batch as it is."""
        return episodes, advantages

    def update_weights(self, state: State, episodes: Sequence[Episode]) -> tuple[State, Metrics]:
        """Updates the policy on episodes that have their advantages. Returns the new state and the update's metrics.

        The weights and optimiser state of `state` are donated, and `state.step` does not advance. All hosts must call
        it together.
        """
        player, metrics = self.learner.learn(state.step, state.player, episodes)
        return state.with_player(SHARED, player), metrics


def batch_indices(total: int, seed: int, stream: str, step: int, size: int) -> list[int]:
    """Returns the indices of a step's `size` items out of `total`, in an order that is shuffled anew for each epoch.

    They follow from the seed, the `stream`'s name and the step alone, so a run that resumes has nothing to remember.

    `step` counts from 1. A batch that spans the end of an epoch may hold an index twice.
    """
    positions = [divmod(index, total) for index in range((step - 1) * size, step * size)]
    epochs = {epoch for epoch, _ in positions}
    # Step 0, which no run trains on, lies in the epochs before the first.
    keys = {epoch: [seed, *stream.encode(), epoch % 2**32] for epoch in epochs}
    orders = {epoch: np.random.RandomState(key).permutation(total) for epoch, key in keys.items()}
    return [int(orders[epoch][position]) for epoch, position in positions]
