"""Ranks an episode last in its group if the policy made it fail. `envs.faults` says which failures those are."""

import dataclasses
from collections import defaultdict
from collections.abc import Sequence

from sampling.episode import LARGEST_REWARD, POLICY_FAULT, Episode, ScoredTurn


def with_failures_last(episodes: Sequence[Episode]) -> list[Episode]:
    """The episodes, among which those now count. Where a whole group failed, it ranks below others of its kind."""
    in_group, in_batch = defaultdict(list), defaultdict(list)
    for episode in episodes:
        if episode.error is None and not episode.probe:
            in_group[episode.group, episode.seat].append(episode)
            in_batch[episode.kind].append(episode)

    def blamed(episode: Episode) -> Episode:
        scored = in_group[episode.group, episode.seat] or in_batch[episode.kind]
        return _ranked_last(episode, scored) if episode.fault == "policy" and episode.turns and scored else episode

    return list(map(blamed, episodes))


def _ranked_last(episode: Episode, scored: Sequence[Episode]) -> Episode:
    """It gets the worst of each reward that it lacks, and then a penalty that puts it last from every turn on.

    It must be strictly last, or a group of right answers would never teach the policy to stop failing.
    """
    names = dict.fromkeys(name for other in scored for name in other.rewards)
    worst = {name: min(other.rewards.get(name) or 0.0 for other in scored) for name in names}
    turns = tuple(_filled(turn, number, scored) for number, turn in enumerate(episode.turns))
    filled = dataclasses.replace(episode, turns=turns, rewards=worst)

    outcomes = [other.reward(len(other.turns)) for other in scored]
    leads = [filled.reward(turn) - min(other.reward(turn) for other in scored) for turn in range(len(turns))]
    lead = max(*leads, filled.reward(len(turns)) - min(outcomes))
    totals = [other.reward() for other in scored]
    margin = round(max(totals) - min(totals), 9) or abs(min(totals)) or 1.0
    return dataclasses.replace(filled, rewards={**worst, POLICY_FAULT: -lead - margin})


def _filled(turn: ScoredTurn, number: int, scored: Sequence[Episode]) -> ScoredTurn:
    def usable(name: str, value: float | None) -> float:
        if value is not None and abs(value) <= LARGEST_REWARD:
            return value
        return min(
            (other.turns[number].rewards.get(name) or 0.0) if number < len(other.turns) else 0.0 for other in scored
        )

    return dataclasses.replace(turn, rewards={name: usable(name, value) for name, value in turn.rewards.items()})
