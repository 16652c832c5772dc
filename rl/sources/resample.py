"""`batch.resample`, or dynamic sampling: groups with no advantage give way to new tasks, a bounded number of times."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from rl.sources.fresh import Fresh
from rl.stages.pipeline import Stage
from rl.state import State
from sampling.episode import Episode


def silent_groups(episodes: Sequence[Episode], advantages: Sequence[np.ndarray]) -> list[int]:
    """The groups whose advantages are all 0."""
    heard = {episode.group for episode, own in zip(episodes, advantages, strict=True) if own.any()}
    return sorted({episode.group for episode in episodes} - heard)


def resample(
    source: Fresh, stages: Mapping[str, Stage], credit: Callable, state: State, episodes: list[Episode]
) -> list[Episode]:
    """A stage, given the first three arguments."""
    for attempt in range(1, source.settings.batch.resample + 1):
        if not (silent := silent_groups(episodes, credit(state, episodes))):
            break
        fresh = source.play(state, silent, attempt)
        for stage in stages.values():
            fresh = stage(state, fresh)
        kept = [episode for episode in episodes if episode.group not in silent]
        episodes = sorted(kept + fresh, key=lambda episode: episode.group)
    return episodes
