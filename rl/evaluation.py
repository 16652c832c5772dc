"""Scores on held-out tasks."""

from collections.abc import Callable, Mapping, Sequence

from envs.protocol import Suite
from models.stopwatch import Spent
from rl.reward_model.scorer import Scorer
from rl.run.alarms import Once, broken_tools, failures
from rl.run.metrics import Metrics, pass_at_k, summarise
from rl.settings import Settings
from rl.stages.failures import with_blame
from rl.stages.reward_models import with_learned_rewards
from rl.stages.success import check_measured, with_success
from sampling.decoding.distribution import Distribution
from sampling.episode import Episode
from sampling.settings import Request

Sample = Callable[[Sequence[Request], Distribution], tuple[list[Episode], Spent]]


def evaluate(
    settings: Settings, suite: Suite, scorers: Mapping[str, Scorer], step: int, sample: Sample, once: Once
) -> tuple[Metrics, list[Episode]]:
    """The metrics of greedy (`eval/`) and of sampled (`eval_sampled/`) episodes, and the greedy episodes."""
    options, draw = settings.eval, (settings.seed, "evaluate", step)
    sampled = Distribution(settings.sampling.temperature, options.top_k, options.top_p)
    frozen, measure = settings.seats_played_by("frozen"), options.metric or suite.metric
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
            episodes = with_success(episodes, measure)
            check_measured(episodes, options.metric)
            episodes, scoring = with_learned_rewards(scorers, episodes)
            played[name] = with_blame(episodes)
            once.warn(f"In {name} at step {step}", failures(played[name]) | broken_tools(played[name]))
            learning = [episode for episode in played[name] if episode.seat not in frozen]
            found = {"tasks": tasks, **summarise(played[name], frozen), **pass_at_k(learning), **spent, **scoring}
            metrics |= {f"{name}/{key}": value for key, value in found.items()}
    return metrics, played.get("eval", [])
