"""Who learns from which episodes. A player is a set of weights, and a run with no `seats` has only the policy."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from envs.protocol import Refused
from rl.groups import Assign
from rl.policy import Policy
from rl.run.metrics import Metrics
from rl.settings import Settings
from rl.state import Player, State
from sampling.episode import Episode
from sampling.settings import SHARED, player_of


@dataclass(frozen=True)
class Frozen:
    """A learner that only becomes a copy of the policy, after every `snapshot_every` steps."""

    snapshot_every: int

    def start(self, policy: Policy) -> Player:
        return Player(policy)

    shapes = start

    def learn(self, state: State, player: Player, episodes: Sequence[Episode]) -> tuple[Player, Metrics]:
        is_due = self.snapshot_every and (state.step + 1) % self.snapshot_every == 0
        return Player(state.policy.copy()) if is_due else player, {}


def by_player(settings: Settings, episodes: Sequence[Episode]) -> dict[str, list[Episode]]:
    """The episodes of each player. The policy comes first, so that a snapshot is of its new weights."""
    if settings.seats and not episodes:
        raise Refused("No seat that a model plays had a turn in any play of this step.")
    own: dict[str, list[Episode]] = {name: [] for name in (SHARED, *settings.seats_played_by("own", "frozen"))}
    for episode in episodes:
        own[player_of(settings.seats, episode.seat)].append(episode)
    return own


def for_each_learner(
    settings: Settings, change: Callable[[Player, list[Episode]], list[Episode]], state: State, episodes: list[Episode]
) -> list[Episode]:
    """A stage, given the first two arguments. `change` gets each player that learns, with its episodes."""
    if not settings.seats:
        return change(state.player, episodes)
    changed: dict[Episode, Episode] = {}
    for name in (SHARED, *settings.seats_played_by("own")):
        if own := [episode for episode in episodes if player_of(settings.seats, episode.seat) == name]:
            changed.update(zip(own, change(state.players[name], own), strict=True))
    return [changed.get(episode, episode) for episode in episodes]


def within_seats(settings: Settings, assign: Assign) -> Assign:
    """`assign`, given each seat's episodes apart. A frozen seat gets 0."""
    frozen = settings.seats_played_by("frozen")

    def assign_each(episodes: Sequence[Episode]) -> list[np.ndarray]:
        found = {e: np.zeros(len(e.policy_tokens("turn")), np.float32) for e in episodes if e.seat in frozen}
        for seat in dict.fromkeys(episode.seat for episode in episodes if episode.seat not in frozen):
            own = [episode for episode in episodes if episode.seat == seat]
            found.update(zip(own, assign(own), strict=True))
        return [found[episode] for episode in episodes]

    return assign_each if settings.seats else assign
