"""One step of training: tasks -> episodes -> advantages -> new state. A notebook can call each stage alone."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

import numpy as np

from envs.protocol import Refused, Suite
from models.stopwatch import Spent, Stopwatch, added
from rl.credit.presets import resolve
from rl.credit.values import is_plain_gae
from rl.critic import whitened
from rl.defaults import compute_type
from rl.evaluation import evaluate
from rl.groups import assigner, largest_shape, with_values
from rl.learner import Learner
from rl.policy import Policy, play
from rl.reward_model.scorer import Scorer
from rl.run import hosts
from rl.run.alarms import Once, failures
from rl.run.metrics import LARGE_GAP, Metrics, largest_gap, spending, summarise
from rl.seats import for_each_player, within_seats
from rl.settings import Settings
from rl.sources.order import batch_places
from rl.sources.stale import Overlap, lag_metrics
from rl.stages.failures import with_blame
from rl.stages.group_rewards import with_group_rewards
from rl.stages.reward_models import with_learned_rewards
from rl.stages.success import with_success
from rl.state import State
from rl.warmup.steps import warm_up
from sampling.episode import Episode
from sampling.settings import Request

_log = logging.getLogger(__name__)


class Trainer:
    """The stages of a run. Their results depend only on the settings and on the state they are given.

    Under `sampling.staleness` they also depend on timing, and the trainer holds the episodes in flight. `stops` are
    the stop strings of the suite's first prompt.
    """

    suite: Suite

    def __init__(
        self,
        settings: Settings,
        suite: Suite,
        learner: Learner,
        interrupted: Callable[[], bool] = bool,
        scorers: Mapping[str, Scorer] | None = None,
        stops: Collection[str] = (),
    ) -> None:
        self.settings, self.suite, self._learner, self._interrupted = settings, suite, learner, interrupted
        self._scorers, self.stops = scorers or {}, stops
        self._credit = resolve(settings.credit)
        shape = largest_shape(settings.batch.group, settings.forks, settings.sampling)
        self._assign_seat = assigner(settings.credit, shape)
        self._overlap = Overlap(settings, interrupted)
        self._once = Once()

    def step(self, state: State) -> tuple[State, Metrics, list[Episode]]:
        """One step of RL: the next state, its metrics, and the episodes trained on with their `advantage`."""
        clock = Stopwatch()
        with clock.timing("step"):
            state = self._learner.placed(state)
            state, episodes, sampling = self._next_batch(state)
            advantages = self._assign(episodes)
            metrics = summarise(episodes, self.settings.seats_played_by("frozen")) | lag_metrics(episodes, state.step)
            metrics["no_signal"] = len(_silent(episodes, advantages)) / self.settings.batch.tasks
            episodes, advantages, resampling = self._resample(state, episodes, advantages)
            advantages = self._whitened(episodes, advantages)
            with clock.timing("update"):
                state, learned, learning = self._learner.update(state, episodes, advantages)

        self._once.warn(f"Step {state.step}", failures(episodes))
        credited = [e.annotated("advantage", "token", a) for e, a in zip(episodes, advantages, strict=True)]
        return state, metrics | learned | spending(added(clock, sampling, resampling), learning), credited

    def sample(self, policy: Policy, step: int, seats: Mapping[str, Policy] | None = None) -> list[Episode]:
        """A step's episodes, scored and annotated. The step decides their tasks and their randomness.

        Where some seats have weights of their own, pass `state.seats`.
        """
        if (needed := self.settings.seats_played_by("own", "frozen")) != sorted(seats or {}):
            raise ValueError(f"The seats with weights of their own are {needed}. Pass seats=state.seats.")
        episodes, _ = self._sample(policy, seats or {}, step, 0, range(self.settings.batch.tasks))
        return episodes

    def with_values(self, state: State, episodes: Sequence[Episode]) -> list[Episode]:
        """The episodes, annotated with the values that the state's critic gives them."""
        if state.critic is None:
            raise ValueError("This state has no critic: set critic.level to 'turn' or 'token'.")
        valued, _ = self._learner.with_values(state, episodes)
        return valued

    def advantages(self, episodes: Sequence[Episode]) -> list[np.ndarray]:
        """The advantages that a step would train on: those of the config's credit, whitened if it has a critic."""
        return self._whitened(episodes, self._assign(episodes))

    def update(
        self, state: State, episodes: Sequence[Episode], advantages: Sequence[np.ndarray]
    ) -> tuple[State, Metrics]:
        """The state after learning from one batch, which this state's policy must have sampled."""
        state = self._learner.placed(state)
        episodes, _ = self._learner.with_values(state, episodes)
        state, metrics, _ = self._learner.update(state, episodes, advantages)
        if (gap := largest_gap(metrics)) > LARGE_GAP[compute_type(self.settings)]:
            _log.warning("logp_gap is %.2g: other weights sampled these episodes, so the gradient is biased.", gap)
        return state, metrics

    def warm_up(self, state: State) -> Iterator[tuple[State, Metrics]]:
        """Supervised steps on demonstrations or chats. The last state is step 0 of RL, with a new optimiser."""
        return warm_up(self._learner, self.suite, self._learner.placed(state), self._interrupted)

    def evaluate(self, state: State) -> tuple[Metrics, list[Episode]]:
        """Metrics on held-out tasks, greedy (`eval/`) and sampled (`eval_sampled/`), and the greedy episodes."""
        sample = functools.partial(play, state.policy, interrupted=self._interrupted, others=state.seats)
        return evaluate(self.settings, self.suite, self._scorers, state.step, sample, self._once)

    def close(self) -> None:
        """Ends the episodes that `sampling.staleness` keeps in flight. A later step plays their groups again."""
        self._overlap.close()

    def _next_batch(self, state: State) -> tuple[State, list[Episode], Spent]:
        """The next step's episodes, with all that credit reads."""
        if self.settings.sampling.staleness:
            state, episodes, sampling = self._overlap.next_batch(state, self._numbered_group, self._score)
            episodes, scoring = self._complete(state.policy, state.seats, episodes)
            sampling = added(sampling, scoring)
        else:
            groups = range(self.settings.batch.tasks)
            episodes, sampling = self._sample(state.policy, state.seats, state.step + 1, 0, groups)
        if not episodes:
            raise Refused("No seat that a model plays had a turn in any play of this step.")
        episodes, valuing = self._learner.with_values(state, episodes)
        return state, episodes, added(sampling, valuing)

    def _sample(
        self, policy: Policy, seats: Mapping[str, Policy], step: int, attempt: int, groups: Sequence[int]
    ) -> tuple[list[Episode], Spent]:
        requests = self._requests(step, attempt, groups)
        episodes, sampling = play(policy, requests, None, self._interrupted, self._score, seats)
        episodes, scoring = self._complete(policy, seats, episodes)
        return episodes, added(sampling, scoring)

    def _requests(self, step: int, attempt: int, groups: Sequence[int]) -> list[Request]:
        settings, suite = self.settings, self.suite
        places = batch_places(len(suite.train), settings.seed, f"train {attempt}", step, settings.batch.tasks)
        draw = settings.seed, "train", step, attempt
        return [
            Request(suite.env, suite.train[places[group]], group, sample, draw, settings.forks, seats=settings.seats)
            for group in groups
            for sample in range(settings.batch.group)
        ]

    def _numbered_group(self, number: int) -> list[Request]:
        """The requests of a group, counting through all steps. Its task is the one that it has without staleness."""
        batch, place = divmod(number, self.settings.batch.tasks)
        return [dataclasses.replace(r, group=number, rank=batch) for r in self._requests(batch + 1, 0, [place])]

    def _score(self, episodes: list[Episode]) -> list[Episode]:
        return with_group_rewards(self.settings.group_rewards, episodes)

    def _complete(
        self, policy: Policy, seats: Mapping[str, Policy], episodes: list[Episode]
    ) -> tuple[list[Episode], Spent]:
        """Adds what needs all the hosts' episodes or devices: learned rewards, fork values and annotations."""
        episodes = with_success(episodes, self.settings.eval.metric or self.suite.metric, self.settings.group_rewards)
        episodes, spent = with_learned_rewards(self._scorers, episodes)
        episodes = with_blame(episodes)
        spent = spent | {"episodes": len({(episode.group, episode.sample, episode.branch) for episode in episodes})}
        if self.settings.forks.values:
            episodes = with_values(episodes)
        if not self.settings.annotate:
            return episodes, spent

        def annotated(player: str, own: list[Episode]) -> list[Episode]:
            for annotate in self.settings.annotate:
                own = annotate(seats.get(player, policy), own)
            return own

        episodes = for_each_player(self.settings, episodes, annotated)
        # All hosts annotate, which may need all devices. A judge may tell each something else, so the first decides.
        return hosts.on_first(lambda: episodes), spent

    def _assign(self, episodes: Sequence[Episode]) -> list[np.ndarray]:
        return within_seats(self.settings, episodes, self._assign_seat)

    def _whitened(self, episodes: Sequence[Episode], advantages: list[np.ndarray]) -> list[np.ndarray]:
        credit, critic = self._credit, self.settings.critic
        if not (critic.level and critic.whiten and credit.target):
            return advantages
        raw = dict(zip(episodes, advantages, strict=True))

        def whiten(own: Sequence[Episode]) -> list[np.ndarray]:
            return whitened(own, [raw[episode] for episode in own], centred=is_plain_gae(credit))

        return within_seats(self.settings, episodes, whiten)

    def _resample(
        self, state: State, episodes: list[Episode], advantages: list[np.ndarray]
    ) -> tuple[list[Episode], list[np.ndarray], Spent]:
        """Dynamic sampling: groups with no advantage give way to new tasks, a bounded number of times."""
        spent: Spent = {}
        for attempt in range(1, self.settings.batch.resample + 1):
            if not (silent := _silent(episodes, advantages)):
                break
            kept = [episode for episode in episodes if episode.group not in silent]
            fresh, sampling = self._sample(state.policy, state.seats, state.step + 1, attempt, silent)
            fresh, valuing = self._learner.with_values(state, fresh)
            episodes = sorted(kept + fresh, key=lambda episode: episode.group)
            advantages, spent = self._assign(episodes), added(spent, sampling, valuing)
        return episodes, advantages, spent


def _silent(episodes: Sequence[Episode], advantages: Sequence[np.ndarray]) -> list[int]:
    """The groups whose advantages are all 0."""
    heard = {episode.group for episode, advantage in zip(episodes, advantages, strict=True) if advantage.any()}
    return sorted({episode.group for episode in episodes} - heard)
