"""Scores on held-out tasks."""

from collections.abc import Callable, Mapping, Sequence

from envs.protocol import Suite
from models.stopwatch import measuring
from rl.kinds import scores_by_kind
from rl.majority import majority_score
from rl.run.alarms import Once, broken_tools, failures
from rl.run.metrics import Metrics, pass_at_k, summarise
from rl.settings import Settings
from rl.stages.pipeline import IN_EVALUATION
from rl.stages.success import check_measured
from sampling.decoding.distribution import Distribution
from sampling.episode import Episode
from sampling.settings import Request

Sample = Callable[[Sequence[Request], Distribution], list[Episode]]


def evaluate(
    settings: Settings, suite: Suite, stages: Mapping[str, Callable], step: int, sample: Sample, once: Once
) -> tuple[Metrics, dict[str, list[Episode]]]:
    """The metrics of greedy (`eval/`) and of sampled (`eval_sampled/`) episodes, and the episodes by those names."""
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
        if not requests:
            continue
        with measuring() as spent:
            episodes = sample(requests, how)
            for stage in (stages[own] for own in IN_EVALUATION if own in stages):
                episodes = stage(None, episodes)
        check_measured(episodes, options.metric)
        once.warn(f"In {name} at step {step}", failures(episodes) | broken_tools(episodes))
        learning = [episode for episode in episodes if episode.seat not in frozen]
        found = {"tasks": tasks, **summarise(episodes, frozen), **pass_at_k(learning), **spent}
        found |= majority_score(learning) | scores_by_kind(learning, options.columns)
        metrics |= {f"{name}/{key}": value for key, value in found.items()}
        played[name] = episodes
    return metrics, played
