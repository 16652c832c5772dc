"""Credit in three levels, each refining the one above: trajectory, turn, token."""

import dataclasses
import math
from collections.abc import Callable
from numbers import Real

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from rl.credit.group import Group, validate
from rl.credit.pieces import keep


def every_turn(group: Group, advantage: Float[Array, "G"]) -> Float[Array, "G K"]:
    """Gives every turn its trajectory's advantage."""
    return jnp.repeat(advantage[:, None], group.num_turns, axis=1)


def broadcast(group: Group, advantage: Float[Array, "G K"]) -> Float[Array, "G T"]:
    """Gives every policy token its turn's advantage, and padding and invalid episodes 0."""
    return keep(jnp.take_along_axis(advantage, jnp.maximum(group.turn, 0), axis=1), group.token_mask())


@dataclasses.dataclass(frozen=True)
class Credit:
    """Turns a group into an advantage for each policy token. Works under `jax.jit` and `jax.vmap`.

    Attributes:
        trajectory: `(group) -> [G]`.
        turn: `(group, [G]) -> [G, K]`. By default every turn gets its trajectory's advantage.
        token: `(group, [G, K]) -> [G, T]`. By default every token gets its turn's.
        target: `(group) -> [G, T]`, what a critic should have predicted at each token. Only a credit whose baseline is
            a value has one, and only such a credit pays an episode that has no other to compare with.
    """

    trajectory: Callable[[Group], Array]
    turn: Callable[[Group, Array], Array] = every_turn
    token: Callable[[Group, Array], Array] = broadcast
    target: Callable[[Group], Array] | None = dataclasses.field(default=None, repr=False)

    def __post_init__(self) -> None:
        for name, level in vars(self).items():
            if isinstance(level, Credit) or not (callable(level) or (name == "target" and level is None)):
                raise ValueError(f"Credit.{name} is {level!r}; expected a function, such as mt_grpo().{name}.")

    def __call__(self, group: Group) -> Float[Array, "G T"]:
        """Advantages: 0 on padding, on invalid episodes, and everywhere if too few episodes are valid."""
        validate(group)
        group = jax.tree.map(jnp.asarray, group)
        group = group.replace(valid=group.valid.astype(bool))
        advantage = _masked("trajectory", "[G]", self.trajectory(group), group.valid)
        advantage = _masked("turn", "[G, K]", self.turn(group, advantage), group.turn_mask())
        advantage = _masked("token", "[G, T]", self.token(group, advantage), group.token_mask())
        return jnp.where(group.valid.sum() >= self.least_valid, advantage, 0.0)

    @property
    def least_valid(self) -> int:
        """How many of a group's episodes must be valid for any to get credit."""
        return 2 if self.target is None else 1

    def replace(self, **levels: Callable[..., Array]) -> "Credit":
        """This credit with some levels swapped: `mt_grpo().replace(token=high_entropy().token)`."""
        return dataclasses.replace(self, **levels)


def within(name: str, value: float, low: float = 0.0, high: float = 1.0) -> float:
    """A preset's argument as a float, or a ValueError if it is out of range."""
    if not (isinstance(value, Real) and math.isfinite(value) and low <= value <= high):
        raise ValueError(f"{name}={value!r} is out of range; expected a finite number from {low:g} to {high:g}.")
    return float(value)


def _masked(level: str, axes: str, advantage: Array, mask: Array) -> Array:
    shape = getattr(advantage, "shape", type(advantage).__name__)
    if shape != mask.shape:
        raise ValueError(f"The {level} level returned {shape}; expected an array of shape {axes} = {mask.shape}.")
    return keep(advantage, mask)
