"""The policy's update: episodes and their advantages to new weights."""

import dataclasses
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from models.stopwatch import timing
from rl.run.metrics import Metrics
from rl.settings import Loss, Settings
from rl.state import Player
from rl.update import passes
from rl.update.fit import Batch, Fit, fit, minibatches, policy_sequences, token_counts
from rl.update.losses import POLICY_GIVEN, PolicyLoss
from rl.update.optimizer import Optimizer
from rl.update.packing import Scored
from sampling.episode import Episode


class _Minibatch:
    """Episodes as a policy loss knows them. `given` has the columns of `POLICY_GIVEN`."""

    def __init__(self, episodes: Sequence[Episode], weights: Sequence[float]) -> None:
        self.episodes, self.counts = episodes, token_counts(episodes)
        self.sequences: list[Scored] = policy_sequences(episodes, replay=True)
        self.given: dict[str, Any] = dict.fromkeys(POLICY_GIVEN, np.zeros(self.counts.sum()))
        self.given["advantage"] = np.concatenate(list(map(_advantage, episodes)))
        self.given["weight"] = np.repeat(weights, self.counts)
        self.given["sampler"] = np.concatenate([episode.policy_tokens("logp") for episode in episodes])


def update_policy(
    settings: Settings,
    loss: PolicyLoss,
    optimizer: Optimizer,
    player: Player,
    episodes: Sequence[Episode],
    rate: float,
    step: int,
) -> tuple[Player, Metrics]:
    """`optimizer.updates` rounds over a batch's minibatches. With nothing to learn, not even momentum applies."""
    parts = _minibatches(settings, loss, episodes)
    if not parts:
        return player, measure_policy(loss, player, episodes, step)

    network = player.policy.network
    with timing("update"):
        for part in parts if player.reference is not None else ():
            reference = network.replace(params=player.reference)  # Another model, which chooses its own experts.
            part.given["reference"] = passes.results(reference, policy_sequences(part.episodes))
        for part in parts[1:]:  # The first gets its `old` from its gradient's pass.
            part.given["old"] = passes.results(network, part.sequences)

    def latest(part: _Minibatch, so_far: Fit) -> dict[str, Any]:
        if not so_far.results:
            return {"fresh": np.ones(part.counts.sum())}
        old = so_far.results[0] if part is parts[0] else part.given["old"]
        if not loss.reads("drift"):
            return {"old": old}
        moved = passes.results(so_far.network, part.sequences) - old
        return {"old": old, "drift": _episode_means(moved, part.counts)}

    batches = [Batch(part.sequences, part.given, partial(latest, part)) for part in parts]
    fitted = fit(Fit(network, player.optimizer), optimizer, loss, batches * settings.optimizer.updates, rate)
    parts[0].given["old"] = fitted.results[0]

    policy = dataclasses.replace(player.policy, params=fitted.network.params)
    metrics = fitted.metrics() | _distances(parts, step, fitted.rerouted[0], has_reference=player.reference is not None)
    return player.replace(policy=policy, optimizer=fitted.optimizer_state), metrics


@timing("update")
def measure_policy(loss: PolicyLoss, player: Player, episodes: Sequence[Episode], step: int) -> Metrics:
    """The metrics of a step that leaves the policy as it is. One episode gives `logp_gap`."""
    network = player.policy.network
    metrics = Fit(network, player.optimizer).metrics()
    episode = next((episode for episode in episodes if len(episode.policy_tokens("turn"))), None)
    if episode is None:
        return metrics
    part = _Minibatch([episode], weights=[0])
    # The gradient's programs serve, so that nothing else compiles in the middle of a run.
    found = passes.gradient(network, part.sequences, loss, part.given)
    part.given["old"] = found.results
    return metrics | _distances([part], step, found.rerouted, has_reference=False)


def token_weights(episodes: Sequence[Episode], options: Loss) -> np.ndarray:
    """The weight of each episode's tokens in the loss. Its denominator is that of all these episodes."""
    dropped = {"length"} if options.drop_truncated else set()
    kept = np.array([episode.valid and not episode.probe and episode.end not in dropped for episode in episodes], bool)
    lengths = token_counts(episodes)
    constant = kept.sum() * options.episode_tokens
    denominator = {"token": lengths[kept].sum(), "episode": kept.sum() * lengths, "constant": constant}
    return kept / np.maximum(denominator[options.aggregation], 1)


def _minibatches(settings: Settings, loss: PolicyLoss, episodes: Sequence[Episode]) -> list[_Minibatch]:
    """Those that have something to learn from, without the episodes that cannot move the gradient."""
    parts = []
    for own in minibatches(episodes, settings.optimizer.minibatches):
        weights = zip(own, token_weights(own, settings.loss), strict=True)
        moving = {e: weight for e, weight in weights if weight and (_advantage(e).any() or not loss.needs_advantage)}
        if moving:
            parts.append(_Minibatch(list(moving), list(moving.values())))
    return parts


def _advantage(episode: Episode) -> np.ndarray:
    return np.array(episode.annotations["advantage"]["values"])


def _episode_means(flat: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """For each token, the mean over its episode."""
    owner = np.repeat(range(len(counts)), counts)
    return np.bincount(owner, flat)[owner] / counts[owner]


def _distances(parts: Sequence[_Minibatch], step: int, rerouted: float | None, has_reference: bool) -> Metrics:
    """How far the weights before the update are from the sampler's, and from the reference."""

    def column(name: str) -> np.ndarray:
        return np.concatenate([part.given[name] for part in parts])

    def versions(episode: Episode) -> np.ndarray:
        """How many updates the weights that sampled each token had had."""
        marks = episode.annotations.get("version", {}).get("values", step)
        return np.broadcast_to(marks, len(episode.policy_tokens("turn")))

    is_stale = np.concatenate([versions(episode) for part in parts for episode in part.episodes]) < step
    gap = np.abs(column("old") - column("sampler"))
    gaps = {"logp_gap": gap[~is_stale], "lag/logp_gap": gap[is_stale]}
    metrics = {name: float(own.mean()) for name, own in gaps.items() if len(own)}
    if rerouted is not None:
        metrics["rerouted"] = rerouted
    if has_reference:
        below = column("reference") - column("old")
        metrics["kl"] = float(np.mean(np.expm1(below) - below))
    return metrics
