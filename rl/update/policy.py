"""The policy's update: episodes and their advantages to new weights."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from models.stopwatch import Spent, Stopwatch
from rl.run.metrics import Metrics
from rl.settings import Loss, Settings
from rl.state import State
from rl.update import passes
from rl.update.fit import descend, minibatches, policy_sequences, step_metrics, token_counts
from rl.update.losses import POLICY_GIVEN, PolicyLoss
from rl.update.network import Network
from rl.update.optimizer import Optimizer
from rl.update.packing import Scored
from sampling.episode import Episode


class _Minibatch(NamedTuple):
    """`given` has the columns of `POLICY_GIVEN`, and `counts` says how many of their tokens each episode has.

    `versions` says how many updates the weights that sampled each token had had. It is NaN where none is recorded.
    """

    sequences: list[Scored]
    counts: np.ndarray
    versions: np.ndarray
    given: dict[str, Any]


def update_policy(
    settings: Settings,
    loss: PolicyLoss,
    optimizer: Optimizer,
    state: State,
    episodes: Sequence[Episode],
    advantages: Sequence[np.ndarray],
    rate: float,
) -> tuple[State, Metrics, Spent]:
    """`optimizer.updates` rounds over a batch's minibatches. With nothing to learn, not even momentum applies."""
    if list(token_counts(episodes)) != list(map(len, advantages)):
        raise ValueError("Each episode needs one advantage for each of its policy tokens.")
    batches = _minibatches(settings, loss, episodes, advantages)
    if not batches:
        return state, *measure_policy(loss, state, episodes)
    network, moments, spent = state.policy.network, state.optimizer, Stopwatch()

    def logp(network: Network, batch: _Minibatch) -> np.ndarray:
        found, cost = passes.results(network, batch.sequences)
        spent.add(cost)
        return found

    if state.reference is not None:
        reference = dataclasses.replace(network, params=state.reference)
        for batch in batches:
            batch.given["reference"] = logp(reference, batch)
    for batch in batches[1:]:  # The first gets its `old` from its gradient's pass.
        batch.given["old"] = logp(network, batch)

    losses: list[float] = []
    norms: list[float] = []
    for index, batch in enumerate(itertools.chain(*[batches] * settings.optimizer.updates)):
        given = batch.given | {"fresh": np.full(batch.counts.sum(), index == 0)}
        if index and loss.reads("drift"):
            given["drift"] = _episode_means(logp(network, batch) - given["old"], batch.counts)
        step = descend(
            network, optimizer, moments, batch.sequences, loss, given, rate=rate, clip=settings.optimizer.clip
        )
        network, moments = step.network, step.state
        if index == 0:
            batch.given["old"] = step.results
        losses.append(step.loss)
        norms.append(step.grad_norm)
        spent.add(step.spent)
        if not np.isfinite(step.grad_norm):
            break

    policy = dataclasses.replace(state.policy, params=network.params)
    metrics = step_metrics(losses, norms) | _distances(batches, state.step, state.reference is not None)
    return dataclasses.replace(state, policy=policy, optimizer=moments), metrics, dict(spent)


def measure_policy(loss: PolicyLoss, state: State, episodes: Sequence[Episode]) -> tuple[Metrics, Spent]:
    """The metrics of a step that leaves the policy as it is. One episode gives `logp_gap`."""
    metrics = step_metrics([], [])
    episode = next((episode for episode in episodes if len(episode.policy_tokens("turn"))), None)
    if episode is None:
        return metrics, {}
    batch = _minibatch([episode], [np.zeros_like(episode.policy_tokens("logp"))], np.zeros(1))
    # The gradient's programs serve, so that nothing else compiles in the middle of a run.
    measured = passes.gradient(state.policy.network, batch.sequences, loss, batch.given)
    batch.given["old"] = measured.results
    return metrics | _distances([batch], state.step, has_reference=False), measured.spent


def token_weights(episodes: Sequence[Episode], options: Loss) -> np.ndarray:
    """The weight of each episode's tokens in the loss. Its denominator is that of all these episodes."""
    dropped = {"length"} if options.drop_truncated else set()
    kept = np.array([episode.valid and not episode.probe and episode.end not in dropped for episode in episodes], bool)
    lengths = token_counts(episodes)
    constant = kept.sum() * options.episode_tokens
    denominator = {"token": lengths[kept].sum(), "episode": kept.sum() * lengths, "constant": constant}
    return kept / np.maximum(denominator[options.aggregation], 1)


def _minibatches(
    settings: Settings, loss: PolicyLoss, episodes: Sequence[Episode], advantages: Sequence[np.ndarray]
) -> list[_Minibatch]:
    """Those that have something to learn from, without the episodes that cannot move the gradient."""
    batches = []
    for places in minibatches(episodes, settings.optimizer.minibatches):
        weights = token_weights([episodes[place] for place in places], settings.loss)
        chosen = {
            place: weight
            for place, weight in zip(places, weights, strict=True)
            if weight and (np.any(advantages[place]) or not loss.needs_advantage)
        }
        if chosen:
            own_episodes, own_advantages = [episodes[p] for p in chosen], [advantages[p] for p in chosen]
            batches.append(_minibatch(own_episodes, own_advantages, np.array(list(chosen.values()))))
    return batches


def _minibatch(episodes: Sequence[Episode], advantages: Sequence[np.ndarray], weights: np.ndarray) -> _Minibatch:
    counts = token_counts(episodes)
    given = dict.fromkeys(POLICY_GIVEN, np.zeros(counts.sum()))
    given["advantage"] = np.concatenate(advantages)
    given["weight"] = np.repeat(weights, counts)
    given["sampler"] = np.concatenate([episode.policy_tokens("logp") for episode in episodes])
    marks = (episode.annotations.get("version", {}).get("values", np.nan) for episode in episodes)
    versions = np.concatenate([np.broadcast_to(mark, count) for mark, count in zip(marks, counts, strict=True)])
    return _Minibatch(policy_sequences(episodes), counts, versions, given)


def _episode_means(flat: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """For each token, the mean over its episode."""
    owner = np.repeat(range(len(counts)), counts)
    return np.bincount(owner, flat)[owner] / counts[owner]


def _distances(batches: Sequence[_Minibatch], updates: int, has_reference: bool) -> Metrics:
    """How far the weights before the update are from the sampler's, and from the reference."""
    old, sampler, reference = (
        np.concatenate([batch.given[name] for batch in batches]) for name in ("old", "sampler", "reference")
    )
    stale = np.concatenate([batch.versions for batch in batches]) < updates
    gaps = {"logp_gap": np.abs(old - sampler)[~stale], "lag/logp_gap": np.abs(old - sampler)[stale]}
    metrics = {name: float(gap.mean()) for name, gap in gaps.items() if len(gap)}
    if has_reference:
        metrics["kl"] = float(np.mean(np.expm1(reference - old) + old - reference))
    return metrics
