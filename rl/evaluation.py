"""Scores on held-out tasks."""

import logging
from collections.abc import Callable, Mapping, Sequence

from envs.protocol import Suite
from rl.learned.paying import with_learned_rewards
from rl.learned.scorer import Scorer
from rl.run.alarms import broken_tools
from rl.run.metrics import Metrics, pass_at_k, summarise
from rl.settings import Settings
from sampling.distribution import Distribution
from sampling.episode import Episode
from sampling.settings import Request
from sampling.stopwatch import Spent

_log = logging.getLogger(__name__)

Sample = Callable[[Sequence[Request], Distribution], tuple[list[Episode], Spent]]


def evaluate(
    settings: Settings, suite: Suite, scorers: Mapping[str, Scorer], step: int, sample: Sample
) -> tuple[Metrics, list[Episode]]:
    """The metrics of greedy (`eval/`) and of sampled (`eval_sampled/`) episodes, and the greedy episodes."""
    options, draw = settings.eval, (settings.seed, "evaluate", step)
    sampled = Distribution(settings.sampling.temperature, options.top_k, options.top_p)
    frozen = settings.seats_played_by("frozen")
    metrics: Metrics = {}
    played: dict[str, list[Episode]] = {}
    for name, most_tasks, samples, how in (
        ("eval", options.tasks, 1, Distribution(0.0)),
        ("eval_sampled", options.sampled_tasks, options.samples, sampled),
    ):
        tasks = min(most_tasks, len(suite.eval))
        requests = [
            Request(suite.env, suite.eval[group], group, index, draw, seats=settings.seats)
            for group in range(tasks)
            for index in range(samples)
        ]
        if requests:
            episodes, spent = sample(requests, how)
            played[name], scoring = with_learned_rewards(scorers, episodes)
            _warn_of_faults(name, played[name])
            learning = [episode for episode in played[name] if episode.seat not in frozen]
            found = {"tasks": tasks, **summarise(played[name], frozen), **pass_at_k(learning), **spent, **scoring}
            metrics |= {f"{name}/{key}": value for key, value in found.items()}
    return metrics, played.get("eval", [])


def _warn_of_faults(name: str, episodes: Sequence[Episode]) -> None:
    if invalid := [episode for episode in episodes if not episode.valid]:
        _log.warning("%d episodes of %s are invalid. %s", len(invalid), name, invalid[0].error)
    for warning, detail in broken_tools(episodes).items():
        _log.warning("In %s: %s%s", name, warning, detail)
