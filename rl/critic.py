"""A critic: a copy of the policy's body under a head that predicts what an episode will still earn."""

import dataclasses
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from models.sharding import shardings
from models.stopwatch import Spent, Stopwatch
from rl.policy import Policy
from rl.run.metrics import Metrics
from rl.settings import Settings
from rl.state import Critic
from rl.update import passes
from rl.update.fit import descend, minibatches, policy_sequences, split, step_metrics
from rl.update.heads import ValueHead
from rl.update.losses import squared_error
from rl.update.network import Network, abstract_network
from rl.update.optimizer import Optimizer
from rl.update.packing import Scored
from sampling.episode import Episode

CRITIC_GIVEN = ("target", "weight")


def start_critic(policy: Policy, optimizer: Optimizer) -> Critic:
    """A critic that has the policy's features, and values everything at 0."""
    shapes = abstract_network(policy.body, ValueHead()).params
    params = {name: jax.tree.map(jnp.copy, weights) for name, weights in policy.params.items() if name in shapes}
    linear = jax.device_get(ValueHead().initialise(policy.body.model))
    params["value"] = jax.device_put(linear, shardings(shapes["value"]))
    return Critic(params, optimizer.start(params))


def with_critic_values(
    critic: Critic, policy: Policy, level: str, episodes: Sequence[Episode]
) -> tuple[list[Episode], Spent]:
    """Annotates each valid episode with the `value` before each turn, and at token level each `token_value`."""
    valid = [episode for episode in episodes if episode.valid]
    flat, spent = passes.results(_network(critic, policy), _sequences(valid, level))
    values = dict(zip(valid, split(flat, [_valued(episode, level).sum() for episode in valid]), strict=True))

    def annotated(episode: Episode) -> Episode:
        if level == "turn":
            return episode.annotated("value", "turn", values[episode])
        by_turn = values[episode][_valued(episode, "turn")]
        return episode.annotated("value", "turn", by_turn).annotated("token_value", "token", values[episode])

    return [annotated(episode) if episode in values else episode for episode in episodes], spent


def update_critic(
    settings: Settings,
    optimizer: Optimizer,
    critic: Critic,
    policy: Policy,
    episodes: Sequence[Episode],
    targets: Sequence[np.ndarray],
    rate: float,
) -> tuple[Critic, Metrics, Spent]:
    """`critic.updates` rounds over valid episodes that have their values, and a target for each policy token."""
    level = str(settings.critic.level)
    wanted = [target[_valued(episode, level)] for episode, target in zip(episodes, targets, strict=True)]
    network, moments, spent = _network(critic, policy), critic.optimizer, Stopwatch()
    losses: list[float] = []
    norms: list[float] = []
    for places in minibatches(episodes, settings.optimizer.minibatches) * settings.critic.updates:
        sequences = _sequences([episodes[place] for place in places], level)
        target = np.concatenate([wanted[place] for place in places])
        given = {"target": target, "weight": np.full(len(target), 1 / len(target))}
        step = descend(
            network, optimizer, moments, sequences, squared_error, given, rate=rate, clip=settings.optimizer.clip
        )
        network, moments = step.network, step.state
        losses.append(step.loss)
        norms.append(step.grad_norm)
        spent.add(step.spent)

    name = "value" if level == "turn" else "token_value"
    before = [episode.annotations[name]["values"] for episode in episodes]
    metrics = step_metrics(losses, norms) | {"explained_variance": explained_variance(before, wanted)}
    return Critic(network.params, moments), metrics, dict(spent)


def explained_variance(values: Sequence[Sequence[float]], targets: Sequence[np.ndarray]) -> float:
    """`1 - var(target - V) / var(target)` over a batch. It is NaN where the targets do not vary."""
    value, target = np.concatenate([[], *values]), np.concatenate([[], *targets])
    if not len(target) or target.std() <= 1e-6 * np.abs(target).max():
        return math.nan
    return float(1 - np.var(target - value) / np.var(target))


def whitened(episodes: Sequence[Episode], advantages: Sequence[np.ndarray], centred: bool = True) -> list[np.ndarray]:
    """`(A - mean) / (std + 1e-4)` over the policy tokens that got credit, with no mean unless `centred`."""
    credited = {episode for episode in episodes if episode.valid and not episode.probe}
    pairs = list(zip(episodes, advantages, strict=True))
    counted = np.concatenate([[], *(advantage for episode, advantage in pairs if episode in credited)])
    if len(counted) < 2:
        return list(advantages)
    mean, spread = float(counted.mean()) * centred, float(counted.std(ddof=1)) + 1e-4
    return [(advantage - mean) / spread if episode in credited else advantage for episode, advantage in pairs]


def _network(critic: Critic, policy: Policy) -> Network:
    """With LoRA, the critic has adapters of its own on the policy's base."""
    return Network(policy.body, ValueHead(), critic.params, policy.base)


def _valued(episode: Episode, level: str) -> np.ndarray:
    """Which of an episode's policy tokens have a value: all, or the first of each turn."""
    turn = episode.policy_tokens("turn")
    return np.ones(len(turn), bool) if level == "token" else np.diff(turn, prepend=-1) != 0


def _sequences(episodes: Sequence[Episode], level: str) -> list[Scored]:
    sequences = []
    for episode in episodes:
        segments = policy_sequences([episode])
        masks = split(_valued(episode, level), [len(segment.places) for segment in segments])
        sequences += [dataclasses.replace(s, places=s.places[mask]) for s, mask in zip(segments, masks, strict=True)]
    return sequences
