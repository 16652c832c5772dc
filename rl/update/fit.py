"""What all learning shares: minibatches, and one step of an optimiser on one of them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from models.stopwatch import Spent
from rl.update import passes
from rl.update.network import Network
from rl.update.ops import Given, TokenLoss
from rl.update.optimizer import Optimizer
from rl.update.packing import Scored
from sampling.episode import Episode, Source


class Descent(NamedTuple):
    """A network and its optimiser's state after a step, and what was measured before it."""

    network: Network
    state: Any
    loss: float
    grad_norm: float
    results: np.ndarray
    spent: Spent


def descend(
    network: Network,
    optimizer: Optimizer,
    state: Any,
    sequences: Sequence[Scored],
    loss: TokenLoss,
    given: Given,
    *,
    rate: float,
    clip: float,
) -> Descent:
    """One step on a gradient that is cut to the length `clip`. One that is not finite changes nothing."""
    gradient = passes.gradient(network, sequences, loss, given)
    norm = gradient.norm
    if np.isfinite(norm):
        shrink = clip / max(norm, clip)
        stepped = optimizer.apply(network.params, state, gradient.grads, shrink, float(rate))
        params, state = jax.block_until_ready(stepped)
        network = Network(network.body, network.head, params, network.base)
    return Descent(network, state, gradient.loss, norm, gradient.results, gradient.spent)


def step_metrics(losses: Sequence[float], norms: Sequence[float]) -> dict[str, float]:
    """The means over a batch's steps of the optimiser, which are 0 if it took none."""
    count = max(len(losses), 1)
    return {"loss": sum(losses) / count, "grad_norm": sum(norms) / count, "nonfinite": int(not np.isfinite(sum(norms)))}


def minibatches(episodes: Sequence[Episode], count: int) -> list[list[int]]:
    """The places of a batch's episodes in up to `count` parts of whole groups."""
    groups = sorted({episode.group for episode in episodes})
    parts = (set(part.tolist()) for part in np.array_split(groups, count) if len(part))
    return [[place for place, episode in enumerate(episodes) if episode.group in part] for part in parts]


def policy_sequences(episodes: Sequence[Episode]) -> list[Scored]:
    """Every segment, scored at its policy tokens."""
    segments = (segment for episode in episodes for segment in episode.segments)
    return [Scored(segment.tokens, np.flatnonzero(segment.source == Source.POLICY)) for segment in segments]


def token_counts(episodes: Sequence[Episode]) -> np.ndarray:
    """How many policy tokens each episode has."""
    return np.array([len(episode.policy_tokens("turn")) for episode in episodes], int)


def split(flat: np.ndarray, counts: Sequence[int] | np.ndarray) -> list[np.ndarray]:
    """Consecutive pieces of these lengths."""
    return np.split(flat, np.cumsum(counts, dtype=int))[:-1]
