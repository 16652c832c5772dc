"""The answer that most of a task's samples give, and how well it scores."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from envs.matching import normalize
from rl.groups import by_group
from rl.stages.success import success_of
from sampling.episode import Episode


def majorities(group: Sequence[Episode]) -> list[list[Episode]]:
    """The episodes that give the commonest answer, as `exact_match` compares them. Answers that tie are a list each."""
    by_answer = defaultdict(list)
    for episode in group:
        if answer := normalize(episode.transcript().answer or ""):
            by_answer[answer].append(episode)
    most = max(map(len, by_answer.values()), default=0)
    return [voters for voters in by_answer.values() if len(voters) == most]


def majority_score(episodes: Sequence[Episode]) -> dict[str, float]:
    """The mean success of each task's majority, as `majority@N` for N samples. A tie counts as a draw by lot would.

    An episode with no answer has no vote, and a task with no votes scores as its episodes do.
    """
    groups = [[episode for episode in group if success_of(episode) is not None] for group in by_group(episodes)]
    size = max(map(len, by_group(episodes)), default=0)
    if size < 2 or not any(map(majorities, groups)):
        return {}
    winners = ([episode for voters in majorities(group) for episode in voters] or group for group in groups if group)
    return {f"majority@{size}": float(np.mean([np.mean([success_of(e) or 0 for e in own]) for own in winners]))}
