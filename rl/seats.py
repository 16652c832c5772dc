"""Divides a batch by seat and by player. A player is a set of weights; a run with no seats has only the policy."""

import dataclasses
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from rl.groups import Assign
from rl.settings import Settings
from rl.state import Player, State
from sampling.episode import Episode
from sampling.settings import SHARED, player_of


def by_learner(settings: Settings, episodes: Sequence[Episode]) -> dict[str, list[int]]:
    """For each player that learns, the places of the episodes that it played. The policy comes first."""
    players = [player_of(settings.seats, episode.seat) for episode in episodes]
    learners = SHARED, *settings.seats_played_by("own")
    return {learner: [place for place, player in enumerate(players) if player == learner] for learner in learners}


def for_each_player(
    settings: Settings, episodes: Sequence[Episode], change: Callable[[str, list[Episode]], list[Episode]]
) -> list[Episode]:
    """The episodes in their order, after `change` has been given those of each player that learns."""
    if not settings.seats:
        return change(SHARED, list(episodes))
    changed = list(episodes)
    for player, places in by_learner(settings, episodes).items():
        own = change(player, [episodes[place] for place in places]) if places else []
        for place, episode in zip(places, own, strict=True):
            changed[place] = episode
    return changed


def within_seats(settings: Settings, episodes: Sequence[Episode], assign: Assign) -> list[np.ndarray]:
    """Each episode's numbers, from its own seat's episodes alone. A frozen seat gets 0."""
    frozen = settings.seats_played_by("frozen")
    found = {e: np.zeros(len(e.policy_tokens("turn")), np.float32) for e in episodes if e.seat in frozen}
    for seat in dict.fromkeys(episode.seat for episode in episodes if episode.seat not in frozen):
        own = [episode for episode in episodes if episode.seat == seat]
        found.update(zip(own, assign(own), strict=True))
    return [found[episode] for episode in episodes]


def with_snapshots(settings: Settings, state: State) -> State:
    """After every `snapshot_every` steps, the frozen seats become copies of the policy."""
    if not settings.snapshot_every or state.step % settings.snapshot_every:
        return state
    copies = {name: Player(jax.tree.map(jnp.copy, state.policy.params)) for name in settings.seats_played_by("frozen")}
    return dataclasses.replace(state, players={**state.players, **copies})
