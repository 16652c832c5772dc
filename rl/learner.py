"""How a player learns: its loss, its optimiser and their rate, as the settings give them."""

import dataclasses
from collections.abc import Sequence
from typing import Protocol

from rl.policy import Policy
from rl.run.metrics import Metrics
from rl.settings import Settings
from rl.state import Player, State
from rl.update import schedule
from rl.update.body import Body
from rl.update.heads import TokenHead
from rl.update.losses import PolicyLoss
from rl.update.optimizer import make_optimizer
from rl.update.policy import update_policy
from sampling.episode import Episode

STALE_CAP = 2.0
"""Tokens that older weights sampled are weighted as any mismatch with the sampler is, up to this."""


class Learner(Protocol):
    """It holds no weights."""

    def start(self, policy: Policy) -> Player:
        """A player that has not learned yet."""

    def shapes(self, policy: Policy) -> Player:
        """`start`, for a policy whose weights are shapes."""

    def learn(self, state: State, player: Player, episodes: Sequence[Episode]) -> tuple[Player, Metrics]:
        """One of a state's players, after the step in which it played these episodes."""


class PolicyGradient:
    """Makes the tokens with positive advantages likelier. Its rate ramps up from the step `first`."""

    def __init__(self, settings: Settings, body: Body, first: int = 0) -> None:
        options, head = settings.loss, TokenHead(settings.sampling.temperature)
        if settings.sampling.staleness and options.mismatch_cap is None:
            options = dataclasses.replace(options, mismatch_cap=STALE_CAP)
        self.settings, self.first = settings, first
        self.loss = PolicyLoss.of(options)
        self.optimizer = make_optimizer(body, head, settings.optimizer, settings.optimizer.transform)

    def start(self, policy: Policy) -> Player:
        reference = policy.copy().params if self.loss.reads("reference") else None
        return Player(policy, self.optimizer.start(policy.params), reference)

    def shapes(self, policy: Policy) -> Player:
        return Player(policy, self.optimizer.shapes, policy.params if self.loss.reads("reference") else None)

    def learn(self, state: State, player: Player, episodes: Sequence[Episode]) -> tuple[Player, Metrics]:
        settings, options = self.settings, self.settings.optimizer
        rate = schedule.rate(settings, state.step, options.transform, options.learning_rate, self.first)
        player, metrics = update_policy(settings, self.loss, self.optimizer, player, episodes, rate, state.step)
        return player, metrics if options.transform else metrics | {"learning_rate": rate}
