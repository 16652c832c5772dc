"""The trainer that users get: the plain step of `rl/step.py`, with the extensions that the config switches on."""

import dataclasses
import logging
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import jax

from envs.protocol import Suite
from models.sharding import shardings
from models.stopwatch import measuring
from rl.credit.presets import resolve
from rl.curriculum import TaskSampler
from rl.evaluation import evaluate
from rl.extensions import critic, games
from rl.extensions.credit_memory import CreditMemory
from rl.extensions.forks import with_probe_values
from rl.extensions.resampling import resample
from rl.extensions.reward_model.paying import with_learned_rewards
from rl.extensions.reward_model.scorer import load_scorers
from rl.extensions.staleness import AsyncSampler, lag_metrics, unfinished_array
from rl.extensions.user_stages import run_annotators, run_user_stage, with_group_rewards
from rl.extensions.warmup import warm_up
from rl.groups import Advantages, with_advantages
from rl.learner import Learner
from rl.metrics import LARGE_GAP, SPENT, History, Metrics, Once, failure_warnings, largest_gap
from rl.policy import Policy, sample_episodes
from rl.settings import Settings, compute_type
from rl.stages import with_common_timeouts_excused, with_failures_last, with_success
from rl.state import Player, State
from rl.step import BaseTrainer, Stage, run_stages, train_step
from rl.update.network import Backbone
from sampling.episode import Episode, Request
from sampling.settings import SHARED


def make_stages(settings: Settings, suite: Suite) -> dict[str, Stage]:
    """Returns the stages that a config asks for, in order. Rewards come first, since ranks and values rest on them.

    Those for timeouts, success and failures are always there. It loads the weights of any reward models.
    """
    stages: dict[str, Stage] = {}
    if settings.group_rewards:
        timeout = settings.sampling.timeout
        stages["group_rewards"] = lambda _, episodes: with_group_rewards(settings.group_rewards, episodes, timeout)
    stages["timeouts"] = lambda _, episodes: with_common_timeouts_excused(episodes)
    measure = settings.eval.metric or suite.metric
    stages["success"] = lambda _, episodes: with_success(episodes, measure, settings.group_rewards)
    if scorers := load_scorers(settings):
        stages["reward_models"] = lambda _, episodes: with_learned_rewards(scorers, episodes)
    for number, own in enumerate(settings.stages):
        stages[f"stages/{number}"] = partial(run_user_stage, f"stages[{number}]", own)
    stages["failures"] = lambda _, episodes: with_failures_last(episodes)

    if settings.forks.values:
        stages["fork_values"] = lambda _, episodes: with_probe_values(episodes)
    if settings.annotate:
        annotate = partial(games.for_each_player, settings, partial(run_annotators, settings.annotate))
        stages["annotate"] = partial(run_user_stage, "annotate", annotate)
    if level := settings.critic.level:
        stages["critic"] = partial(games.for_each_player, settings, partial(critic.with_critic_values, level))
    return stages


def make_learner(settings: Settings, backbone: Backbone) -> Learner:
    """Returns the config's loss and optimiser, with those of a critic if it has one."""
    return critic.ActorCritic(settings, backbone) if settings.critic.level else Learner(settings, backbone)


class Trainer(BaseTrainer):
    """Samples, credits, updates and evaluates as a config says. `experiments.runs.load` returns one with its state.

    What its methods return depends only on the settings and on the state that they are given. Under
    `sampling.staleness` it also depends on timing, and the trainer holds the episodes that are in flight.

    Attributes:
        stops: The stop strings of the suite's first prompt, which an export passes on.
        history: The lowest scores so far, since an evaluation counts a missing score as the lowest.
    """

    suite: Suite

    def __init__(
        self,
        settings: Settings,
        suite: Suite,
        backbone: Backbone,
        interrupted: Callable[[], bool] = bool,
        stops: Collection[str] = (),
    ) -> None:
        super().__init__(settings, suite, make_stages(settings, suite), make_learner(settings, backbone), interrupted)
        self.stops, self.history, self._once = stops, History(), Once()
        self._curriculum = None if settings.curriculum is None else TaskSampler(settings, suite)
        self._memory = CreditMemory(settings, suite) if resolve(settings.credit).init else None
        self._async = AsyncSampler(self) if settings.sampling.staleness else None

    def start(self, policy: Policy) -> State:
        """Returns the state of step 0, with new optimisers. Every other model starts as a copy of this policy.

        The state holds the policy's own arrays, which the first update donates. To keep them, pass `policy.copy()`.
        """
        players = {SHARED: self.learner.start(policy), **games.start_seats(self.settings, self.learner, policy)}
        return State(
            step=0,
            players=players,
            unfinished=unfinished_array(self.settings, policy.backbone.model.mesh),
            memory=self._memory.start() if self._memory else None,
            curriculum=self._curriculum.start() if self._curriculum else None,
        )

    def step(self, state: State) -> tuple[State, Metrics, list[Episode]]:
        """Runs `train_step`. Returns the next state, the metrics with their timings, and the episodes trained on.

        The arrays of `state` are donated, so only the returned state can be used. It also adds to `history`, and logs
        each new kind of failure. All hosts must call it together.
        """
        with measuring(whole="step") as spent:
            state, metrics, episodes = train_step(self, self._on_devices(state))
        self.history.add([metrics])
        self._once.warn(f"Step {state.step}", failure_warnings(episodes))
        return state, metrics | dict.fromkeys(SPENT, 0.0) | spent, episodes

    def sample(
        self, policy: Policy, step: int, seats: Mapping[str, Policy] | None = None, curriculum: Any = None
    ) -> list[Episode]:
        """Returns a step's episodes, after every stage but the critic. The step decides their tasks and randomness.

        Where some seats have weights of their own, pass `state.seats`, and under a curriculum `state.curriculum`.

        It raises a ValueError unless `seats` names exactly those seats. `step` counts from 1, so the batch that follows
        a state is that of `state.step + 1`. No group is resampled. All hosts must call it together.
        """
        if (needed := self.settings.seats_played_by("own", "frozen")) != sorted(seats or {}):
            raise ValueError(f"The seats with weights of their own are {needed}. Pass seats=state.seats.")
        players = {name: Player(own) for name, own in {SHARED: policy, **(seats or {})}.items()}
        state = State(int(step) - 1, players, curriculum=curriculum)
        stages = {name: stage for name, stage in self.stages.items() if name != "critic"}
        return run_stages(stages, state, self.sample_groups(state, range(self.settings.batch.tasks)))

    def with_values(self, state: State, episodes: Sequence[Episode]) -> list[Episode]:
        """Returns the episodes, annotated with the values that the state's critic gives them.

        It raises a ValueError if the config has no critic. All hosts must call it together.
        """
        if "critic" not in self.stages:
            raise ValueError("This state has no critic: set critic.level to 'turn' or 'token'.")
        return run_stages({"critic": self.stages["critic"]}, state, list(episodes))

    def advantages(self, episodes: Sequence[Episode], state: State | None = None) -> Advantages:
        """Returns the advantages that a step would train on: the config's credit, whitened if it rests on a critic.

        There is one array for each episode, with an entry for each policy token. A credit with a memory needs the
        `state` that holds it, and all hosts must then call this together. Without one, the default credit is
        `reward_to_go`, and any other raises a ValueError. A credit that reads a critic's values needs episodes from
        `with_values`.
        """
        return self._whitened(episodes, self.assign_credit(state, episodes))

    def update(self, state: State, episodes: Sequence[Episode], advantages: Advantages) -> tuple[State, Metrics]:
        """Learns from one batch, which this state's policy must have sampled. Returns the next state and metrics.

        `advantages` has an array for each episode, with an entry for each policy token, and is not whitened here. The
        step advances by one, and the arrays of `state` are donated. Episodes from other weights are not refused: a
        large `logp_gap` only logs a warning. All hosts must call it together.
        """
        state = self._on_devices(state)
        if self.settings.critic.level:
            episodes = self.with_values(state, episodes)
        state, metrics = self.update_weights(state, with_advantages(episodes, advantages))
        if (gap := largest_gap(metrics)) > LARGE_GAP[compute_type(self.settings)]:
            message = "logp_gap is %.2g: other weights sampled these episodes, so the gradient may be biased."
            logging.getLogger(__name__).warning(message, gap)
        return state.replace(step=state.step + 1), metrics

    def warm_up(self, state: State) -> Iterator[tuple[State, Metrics]]:
        """Yields the state and the metrics of each supervised step. The last is step 0 of RL, with a new optimiser."""
        return warm_up(self.settings, self.suite, self._on_devices(state), self.start, self.interrupted)

    def evaluate(self, state: State) -> tuple[Metrics, list[Episode]]:
        """Returns held-out metrics, greedy (`eval/`) and sampled (`eval_sampled/`), and the greedy episodes.

        Under a suite that is `scarce`, it first ends the episodes in flight, as `close` does. All hosts must call it
        together.
        """
        metrics, episodes = self.evaluate_by_split(state)
        return metrics, episodes.get("eval", [])

    def evaluate_by_split(self, state: State) -> tuple[Metrics, dict[str, list[Episode]]]:
        """Evaluates as `evaluate` does, and returns the episodes of both "eval" and "eval_sampled"."""
        if self.suite.scarce:
            self.close()
        sample = partial(sample_episodes, state.policy, interrupted=self.interrupted, others=state.policies)
        return evaluate(self.settings, self.suite, self.stages, int(state.step), sample, self._once, self.history)

    def close(self) -> None:
        """Ends the episodes that `sampling.staleness` keeps in flight. A later step plays their groups again.

        The trainer can still be used afterwards. Without `sampling.staleness` this does nothing.
        """
        if self._async:
            self._async.close()

    # The parts of `train_step`, each with its extensions.

    def sample_batch(self, state: State) -> tuple[State, list[Episode]]:
        """Under `sampling.staleness`, takes the groups that finish first, and notes the others in the state.

        Otherwise it plays the whole batch, and returns the state unchanged. All hosts must call it together.
        """
        return self._async.sample_batch(state) if self._async else super().sample_batch(state)

    def make_requests(self, state: State, step: int, groups: Iterable[int], attempt: int = 0) -> list[Request]:
        """Adds the config's `forks` and `seats` to each request."""
        requests, settings = super().make_requests(state, step, groups, attempt), self.settings
        return [dataclasses.replace(request, forks=settings.forks, seats=settings.seats) for request in requests]

    def choose_tasks(self, state: State, step: int, attempt: int) -> list[int]:
        """Under a curriculum, draws the tasks by its weights.

        Such a draw is for the step after `state`, and ignores `step` and `attempt`. All hosts must make it together.
        Without a curriculum, the tasks come in shuffled epochs.
        """
        return self._curriculum.draw(state) if self._curriculum else super().choose_tasks(state, step, attempt)

    def assign_credit(self, state: State | None, episodes: Sequence[Episode]) -> Advantages:
        """Gives a credit its memory, if it has one. In a game, each seat's episodes are credited apart.

        Returns each episode's advantages, not yet whitened. `state` may be None unless the credit has a memory.
        """
        memory_of = self._memory.lookup(state, episodes) if self._memory else None
        credit = partial(self.compute_advantages, memory_of=memory_of)
        return games.credit_by_seat(self.settings, credit, episodes) if self.settings.seats else credit(episodes)

    def batch_metrics(self, state: State, episodes: Sequence[Episode]) -> Metrics:
        """Adds the means of each seat of a game, and how stale the tokens are under `sampling.staleness`."""
        if self.settings.seats:
            metrics = games.summarise_seats(self.settings, episodes)
        else:
            metrics = super().batch_metrics(state, episodes)
        return metrics | lag_metrics(episodes, state.step) if self._async else metrics

    def revise_batch(
        self, state: State, episodes: list[Episode], advantages: Advantages
    ) -> tuple[list[Episode], Advantages]:
        """Under `batch.resample`, replaces the groups that have no signal. Whitens advantages that rest on a critic."""
        if self.settings.batch.resample:
            episodes, advantages = resample(self, state, episodes, advantages)
        return episodes, self._whitened(episodes, advantages)

    def update_weights(self, state: State, episodes: Sequence[Episode]) -> tuple[State, Metrics]:
        """Lets the credit's memory and the curriculum learn from the batch too. In a game, every player learns.

        As in the base class, the weights and optimiser states are donated, and `state.step` does not advance.
        """
        noted: Metrics = {}
        for part in (self._memory, self._curriculum):
            state, own = part.update(state, episodes) if part else (state, {})
            noted |= own
        if self.settings.seats:
            state, metrics = games.update_players(self.settings, self.learner, state, episodes)
        else:
            state, metrics = super().update_weights(state, episodes)
        return state, noted | metrics

    def _whitened(self, episodes: Sequence[Episode], advantages: Advantages) -> Advantages:
        """Returns the advantages, whitened within each seat if the config has a critic that asks for it."""
        if not (self.settings.critic.level and critic.whitens(self.settings)):
            return advantages
        by_episode = dict(zip(episodes, advantages, strict=True))

        def whitened(own: Sequence[Episode]) -> Advantages:
            return critic.whitened(own, [by_episode[episode] for episode in own], critic.centres(self.settings))

        return games.credit_by_seat(self.settings, whitened, episodes)

    def _on_devices(self, state: State) -> State:
        """Returns a state with its arrays sharded over the devices again, after `jax.device_get` or another map.

        Arrays that are already in place are not copied. A reference or a critic that the config does not use is
        dropped. It raises a ValueError if the step is not a whole number.
        """
        if not float(state.step).is_integer():
            raise ValueError(f"The state's step is {state.step}. Set one with state.replace(step=N).")
        backbone = state.policy.backbone
        like = self.learner.shapes(dataclasses.replace(state.policy, params=backbone.params))
        base = _put(state.policy.base, backbone.base)  # Once, since all players share it.

        def placed(player: Player) -> Player:
            policy = dataclasses.replace(player.policy, params=_put(player.policy.params, backbone.params), base=base)
            optimizer, reference = _put(player.optimizer, like.optimizer), _put(player.reference, like.reference)
            return Player(policy, optimizer, reference, _put(player.critic, like.critic), player.rate_control)

        players = {name: placed(player) for name, player in state.players.items()}
        return state.replace(step=int(state.step), players=players)


def _put(arrays: Any, shapes: Any) -> Any:
    """Puts a tree of arrays on the devices, sharded as its `shapes` are. It is None if either is."""
    return None if arrays is None or shapes is None else jax.device_put(arrays, shardings(shapes))
