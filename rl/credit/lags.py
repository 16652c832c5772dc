"""A credit that learns from the run how many turns back a reward should reach.

The reward to go is a sum of J **terms**: the centred reward of the turn itself (lag 0), of the next turn (lag 1) and so
on, of all the turns after the last such lag, and the outcome. Each term contributes a part of the policy gradient. If a
move has no effect on the reward `d` turns later, that term's part is noise with mean 0, and the credit is better
without it.

A turn's estimate of a part is its term times its **sketch**, the sampler's random projection of the turn's gradient.
Noise in two turns is independent, so their estimates agree on average only if the part is real. Each turn is compared
with two sets of **peers**. One is its group's other episodes at the same turn, which suits a pretrained model, where
every question has a direction of its own. The other is all earlier turns, which sees more where tasks are alike.
"""

import math
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from rl.credit.group import Group
from rl.credit.levels import Credit, within
from rl.credit.pieces import center, discount, keep, pool
from rl.credit.trajectories import centered_total
from rl.credit.turns import centered_returns, positions

FOLDS, SKETCH = 64, 256
"""F, the number of folds that turns are assigned to in rotation, and D, the size of a sketch."""
CHANCE = 2.0
"""So many standard errors are put down to chance."""
FLOORS = 11
"""How many floors for the weights are tried, from 0 to 1/2."""


class Evidence(NamedTuple):
    """The memory of `fitted`. Its sums decay with each step.

    Attributes:
        agreement: For each set of peers and each fold, an estimate of the inner product of each two terms' gradients,
            up to a positive factor. The spread between the folds gives its standard error.
        gradients: The sum over turns of each term times the sketch.
        products: The sum over turns of the product of each two terms.
        next_fold: The fold that gets the next turn.
        weights: The weight of each term in the advantages.
    """

    agreement: Float[Array, "2 F J J"]
    gradients: Float[Array, "J D"]
    products: Float[Array, "J J"]
    next_fold: Int[Array, ""]
    weights: Float[Array, "J"]


def fitted(lags: int = 16, steps: float = 12.0) -> Credit:
    """Makes `reward_to_go` with each lag weighted by the effect that moves show on it. This is the default.

        A_k = sum_{d < lags} w_d c(r_{k+d}) + w_later sum_{d >= lags} c(r_{k+d}) + w_R c(R),  with c(x) = x - mean(x)

    The outcome always counts in full. So does a turn's own reward, or where that is equal throughout the group the next
    one that is not, so that a turn which is paid nothing is never left without credit. Any other reward has its lag's
    weight, which is `max(0, 1 - (2 / z)^2)` if the lag's signal is `z` times its noise.

    A gradient that is longer than its error still raises the total reward. So the peers that see most must show that
    the gradient which the weights keep is longer than the one that they leave out, and no peers may show the opposite.
    The weights are raised to the least floor that passes, and if none does they are all 1. Last, they are scaled so
    that the advantages have the standard deviation of `reward_to_go`'s. The evidence includes the batch that is being
    credited. The method is the project's own.

    Args:
        lags: How many lags are judged one by one. Later rewards are judged together.
        steps: About how many steps' evidence counts.

    Returns:
        A credit with a memory. While its weights are all 1 it is `reward_to_go`, which is unbiased with the constant
        `(G - 1) / G`. Otherwise it is a heuristic.
    """
    if not (isinstance(lags, int) and 1 <= lags <= 256):
        raise ValueError(f"lags={lags!r} is out of range; expected a whole number from 1 to 256.")
    update = partial(with_evidence, fade=1 - 1 / within("steps", steps, 1, math.inf))
    init = partial(no_evidence, lags=lags)
    return Credit(
        centered_total,
        by_fitted_lags,
        init=init,
        update=update,
        metrics=named_weights,
        sketch=SKETCH,
        updates_first=True,
    )


def no_evidence(*, lags: int) -> Evidence:
    """Returns the memory that `fitted` begins with, whose weights are all 1."""
    count = lags + 2
    sums = jnp.zeros((2, FOLDS, count, count)), jnp.zeros((count, SKETCH)), jnp.zeros((count, count))
    return Evidence(*sums, jnp.int32(0), jnp.ones(count))


def by_fitted_lags(group: Group, advantage: Float[Array, "G"]) -> Float[Array, "G K"]:
    """Returns `fitted`'s advantage for each turn, under the weights in `group.memory`. It ignores `advantage`."""
    if group.memory is None:
        raise ValueError("fitted's turn level needs its memory. Start from fitted(), and replace its other levels.")
    weights = group.memory.weights
    weighted = jnp.sum(_terms(group, len(weights) - 2) * weights, axis=-1)
    # This sum of all the terms is exactly 0 where the totals tie.
    return jnp.where(jnp.all(weights == 1), centered_returns(group, advantage, gamma=1.0), weighted)


def _terms(group: Group, lags: int, skips_ties: bool = True) -> Float[Array, "G K J"]:
    """Splits each turn's centred reward to go into its terms: one for each lag, all later turns, and the outcome.

    With `skips_ties`, the next reward that differs within the group is in the term of lag 0, however late it comes.
    """
    turn = jnp.arange(turns := group.num_turns)
    centered = jnp.pad(center(group.turn_reward(), group.valid), ((0, 0), (0, lags + 1)))
    next_paid = jax.lax.cummin(jnp.where(centered[:, :turns].any(0), turn, turns), reverse=True) if skips_ties else turn
    paid_at = turn[:, None] + jnp.arange(lags)
    by_lag = jnp.where(paid_at > next_paid[:, None], centered[:, paid_at], 0.0).at[..., 0].set(centered[:, next_paid])
    later = discount(centered, 1.0)[:, jnp.maximum(turn + lags, next_paid + 1)]
    outcome = jnp.broadcast_to(center(group.outcome_reward(), group.valid)[:, None], later.shape)
    return keep(jnp.dstack([by_lag, later, outcome]), group.turn_mask())


def with_evidence(memory: Evidence, groups: Group, *, fade: float) -> Evidence:
    """Decays the sums in the memory by `fade`, adds a step's stacked groups to them, and chooses new weights."""
    faded = Evidence(fade * memory.agreement, fade * memory.gradients, fade * memory.products, *memory[3:])
    # One group at a time, since the terms of a whole batch would be many times the size of its rewards.
    found, _ = jax.lax.scan(lambda so_far, group: (_with_group(so_far, group), None), faded, groups)
    return found._replace(weights=_weights(found.agreement, found.products))


def _with_group(memory: Evidence, group: Group) -> Evidence:
    """Adds one group to the sums in the memory. A turn that forks share counts once, or it would agree with itself."""
    counts, position = group.turn_mask(), positions(group)
    if group.node is not None:
        counts &= position == pool("max", position, counts, group.node)
    # A tie depends on the turn's own move, so terms that skip ties would agree by that alone.
    terms, credited = (keep(_terms(group, len(memory.weights) - 2, skips), counts) for skips in (False, True))
    products = memory.products + jnp.einsum("gki,gkj->ij", credited, credited, precision="highest")
    sketches = keep(group.annotation("sketch")[..., :SKETCH], counts)
    sketches = jnp.pad(sketches, [(0, 0), (0, 0), (0, SKETCH - sketches.shape[-1])])  # For any `Credit.sketch`.
    return jax.lax.fori_loop(
        0,
        jnp.max(jnp.where(group.valid, group.last_turn() + 1, 0)),
        lambda k, so_far: _with_turn(so_far, terms[:, k], sketches[:, k], counts[:, k]),
        memory._replace(products=products),
    )


def _with_turn(
    memory: Evidence, terms: Float[Array, "G J"], sketches: Float[Array, "G D"], counts: Bool[Array, "G"]
) -> Evidence:
    """Adds a group's episodes at one turn. Each is compared only with peers before it, so no pair counts twice."""
    matmul = partial(jnp.matmul, precision="highest")
    in_group = matmul(jnp.tril(matmul(sketches, sketches.T), -1), terms)
    with_peers = jnp.stack([in_group, matmul(sketches, memory.gradients.T)])
    folds = (memory.next_fold + jnp.cumsum(counts) - 1) % FOLDS
    return memory._replace(
        agreement=memory.agreement.at[:, folds].add(terms[:, :, None] * with_peers[:, :, None, :]),
        gradients=memory.gradients + matmul(terms.T, sketches),
        next_fold=(memory.next_fold + counts.sum()) % FOLDS,
    )


def _weights(agreement: Float[Array, "2 F J J"], products: Float[Array, "J J"]) -> Float[Array, "J"]:
    """Chooses each term's weight from the sums in `Evidence`, as `fitted` describes."""
    agreement = agreement / jnp.maximum(jnp.abs(agreement).max(), 1e-30)  # Its square must fit float32.
    alone = jnp.einsum("pfjj->fpj", agreement)
    clarity = jnp.nan_to_num(alone.sum(0) / _standard_error(alone))
    shown = 1 - (CHANCE / jnp.maximum(clarity.max(0), CHANCE)) ** 2
    # A term that has never varied adds no noise, and nothing is known against it.
    is_whole = (jnp.diagonal(products) == 0).at[jnp.array([0, -1])].set(True)
    tried = jnp.maximum(jnp.where(is_whole, 1.0, shown), jnp.linspace(0, 0.5, FLOORS)[:, None])

    # A term that is kept whole with no sign of a gradient would only add its noise to the first test.
    lead, margin = _lead(agreement, jnp.where(is_whole & (shown == 0), 0.0, tried), 1 - tried)
    is_shown = (lead > margin)[clarity.max(1).argmax()]
    lead, margin = _lead(agreement, tried, 1 - tried)
    is_safe = is_shown & (lead >= -margin).all(0)
    weights = tried[is_safe.argmax()]

    # Adam divides by the size of earlier gradients, so a quieter credit would otherwise take smaller steps.
    gain = jnp.sqrt(products.sum() / jnp.sum(products * weights * weights[:, None]))
    return jnp.where(is_safe.any() & (weights < 1).any() & (gain > 0) & jnp.isfinite(gain), gain * weights, 1.0)


def _lead(
    agreement: Float[Array, "2 F J J"], kept: Float[Array, "N J"], left_out: Float[Array, "N J"]
) -> tuple[Float[Array, "2 N"], Float[Array, "2 N"]]:
    """Compares the gradients under N pairs of weights, for each set of peers.

    Returns:
        The squared length of the first less that of the second, and how much of that chance could explain.
    """
    first, second = (jnp.einsum("pfij,ni,nj->fpn", agreement, w, w, precision="highest") for w in (kept, left_out))
    return first.sum(0) - jnp.maximum(second.sum(0), 0), CHANCE * _standard_error(first - second)


def _standard_error(by_fold: Float[Array, "F ..."]) -> Float[Array, "..."]:
    """Returns the standard error of a sum over the folds."""
    return math.sqrt(len(by_fold)) * by_fold.std(0, ddof=1)


def named_weights(memory: Evidence) -> dict[str, Array]:
    """Returns the metrics of `fitted`: the terms' weights by name, and how many `lags` have had a reward to weigh."""
    *by_lag, later, outcome = memory.weights
    has_varied = jnp.diagonal(memory.products)[:-1] > 0
    lags = jnp.max(has_varied * jnp.arange(1, len(has_varied) + 1))
    return {**{f"lag_{d}": weight for d, weight in enumerate(by_lag)}, "later": later, "outcome": outcome, "lags": lags}
