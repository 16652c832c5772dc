"""`Credit`, which computes advantages in three levels: for each trajectory, then each turn, then each token."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from functools import partial
from numbers import Real
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from rl.credit.group import Group, validate
from rl.credit.pieces import keep

_STORED_IF_SET = {"stored if set": True}


def every_turn(group: Group, advantage: Float[Array, "G"]) -> Float[Array, "G K"]:
    """Gives every turn its trajectory's advantage. This is the default turn level."""
    return jnp.repeat(advantage[:, None], group.num_turns, axis=1)


def broadcast(group: Group, advantage: Float[Array, "G K"]) -> Float[Array, "G T"]:
    """Gives every policy token its turn's advantage, and padding and invalid episodes 0: the default token level."""
    return keep(jnp.take_along_axis(advantage, jnp.maximum(group.turn, 0), axis=1), group.token_mask())


@dataclasses.dataclass(frozen=True)
class Credit:
    """Turns a group into an advantage for each policy token. It works under `jax.jit` and `jax.vmap`.

    Each level gets the result of the one above it, and may refine or ignore that. A credit may also have a **memory**,
    which it learns from the run's earlier steps.

    Attributes:
        trajectory: `(group) -> [G]`, an advantage for each episode.
        turn: `(group, [G]) -> [G, K]`. By default every turn gets its trajectory's advantage.
        token: `(group, [G, K]) -> [G, T]`. By default every token gets its turn's.
        target: `(group) -> [G, T]`, what a value function should have predicted at each token. Only a credit whose
            baseline is a value has one, and only such a credit gives an advantage to an episode alone in its group.
        init: `() -> memory`, any pytree of arrays. The levels find it in `group.memory`, and checkpoints hold it.
        update: `(memory, groups) -> memory`, once for each batch. `groups` has a leading axis over tasks.
        metrics: `(memory) -> {name: number}`, logged after each step as `credit/NAME`.
        sketch: With D, `update` gets the annotation "sketch" [G, K, D], a random projection of each turn's gradient.
        updates_first: The levels get the memory from after `update`, so that it already holds their own batch.
    """

    trajectory: Callable[[Group], Array]
    turn: Callable[[Group, Array], Array] = every_turn
    token: Callable[[Group, Array], Array] = broadcast
    target: Callable[[Group], Array] | None = dataclasses.field(default=None, repr=False)
    init: Callable[[], Any] | None = dataclasses.field(default=None, metadata=_STORED_IF_SET)
    update: Callable[[Any, Group], Any] | None = dataclasses.field(default=None, metadata=_STORED_IF_SET)
    metrics: Callable[[Any], Mapping[str, Any]] | None = dataclasses.field(default=None, metadata=_STORED_IF_SET)
    sketch: int = dataclasses.field(default=0, metadata=_STORED_IF_SET)
    updates_first: bool = dataclasses.field(default=False, metadata=_STORED_IF_SET)

    def __post_init__(self) -> None:
        """Raises a ValueError if a field is not a function, or if the fields do not go together."""
        for name in ("trajectory", "turn", "token", "target", "init", "update", "metrics"):
            level, is_level = getattr(self, name), name in ("trajectory", "turn", "token")
            if isinstance(level, Credit) or not (callable(level) or (level is None and not is_level)):
                example = f", such as mt_grpo().{name}" if is_level else ""
                raise ValueError(f"Credit.{name} is {level!r}; expected a function{example}.")
        has_memory = self.init or self.update or self.metrics or self.sketch or self.updates_first
        if has_memory and not (self.init and self.update):
            raise ValueError("A credit with a memory needs both Credit.init and Credit.update.")
        if self.init and self.target:
            raise ValueError("A credit cannot have both a memory and a Credit.target.")
        if not (isinstance(self.sketch, int) and self.sketch >= 0):
            raise ValueError(f"Credit.sketch is {self.sketch!r}; expected a whole number, such as 64.")

    def __call__(self, group: Group) -> Float[Array, "G T"]:
        """Runs the three levels on a group.

        Returns:
            The advantage of each policy token. It is 0 on padding and on invalid episodes, and everywhere if fewer than
            `least_valid` episodes are valid.
        """
        validate(group)
        if self.init and group.memory is None:
            raise ValueError(
                "This credit has a memory, and the group holds none. Call credit.at(memory)(group), or credit.at() for "
                "the first. To build on it in training, use credit.replace(...), which keeps its init and update."
            )
        group = jax.tree.map(jnp.asarray, group)
        group = group.replace(valid=group.valid.astype(bool))
        advantage = _masked("trajectory", "[G]", self.trajectory(group), group.valid)
        advantage = _masked("turn", "[G, K]", self.turn(group, advantage), group.turn_mask())
        advantage = _masked("token", "[G, T]", self.token(group, advantage), group.token_mask())
        return jnp.where(group.valid.sum() >= self.least_valid, advantage, 0.0)

    @property
    def least_valid(self) -> int:
        """How many episodes of a group must be valid for any to get credit: 2, or 1 with a value as baseline."""
        return 2 if self.target is None else 1

    def replace(self, **levels: Any) -> "Credit":
        """Returns a copy with some fields replaced, as in `mt_grpo().replace(token=high_entropy().token)`."""
        return dataclasses.replace(self, **levels)

    def at(self, memory: Any = None) -> "Credit":
        """Returns this credit with its memory fixed, so that it can be called on a group outside a run.

        Args:
            memory: The memory to use, such as a run's `state.memory`. By default it is the one that `init` gives.
        """
        if self.init is None:
            return self
        memory = first_memory(self) if memory is None else memory
        _check_like(first_memory(self), memory, "The memory")
        levels = (partial(_with_memory, level, memory) for level in (self.trajectory, self.turn, self.token))
        return Credit(*levels)  # type: ignore[arg-type]


def _with_memory(level: Callable[..., Array], memory: Any, group: Group, *advantage: Array) -> Array:
    """Calls a level with `memory` put into the group."""
    return level(group.replace(memory=jax.tree.map(jnp.asarray, memory)), *advantage)


def first_memory(credit: Credit) -> Any:
    """Returns the memory that a credit begins with, `credit.init()`, checked and converted to JAX arrays."""
    assert credit.init is not None
    if not jax.tree.leaves(memory := storable(credit.init(), "Credit.init")):
        raise ValueError(f"Credit.init returned {memory!r:.80}; expected at least one array.")
    return jax.tree.map(jnp.asarray, memory)


def storable(memory: Any, function: str) -> Any:
    """Returns `memory` if a checkpoint can hold it, or else raises a ValueError that blames the named `function`."""

    def holds_numbers(leaf: Any) -> bool:
        array = leaf if isinstance(leaf, jax.Array) else np.asarray(leaf)
        kinds = jnp.bool_, jnp.integer, jnp.inexact
        return array.size > 0 and any(jnp.issubdtype(array.dtype, kind) for kind in kinds)

    for path, leaf in jax.tree.leaves_with_path(memory):
        if not holds_numbers(leaf):
            raise ValueError(
                f"{function} returned {leaf!r:.80} as memory{jax.tree_util.keystr(path)}; expected arrays of numbers, "
                "none empty and none a random key."
            )
    return memory


def updated_memory(credit: Credit, memory: Any, groups: Group) -> Any:
    """Returns `credit.update(memory, groups)`, or raises a ValueError if that changed the memory's shapes or types."""
    assert credit.update is not None
    memory, groups = jax.tree.map(jnp.asarray, (memory, groups))
    updated = jax.tree.map(jnp.asarray, storable(credit.update(memory, groups), "Credit.update"))
    _check_like(memory, updated, "What Credit.update returned")
    return updated


def is_spoilt(before: Any, after: Any) -> bool:
    """Returns whether an update put NaN or a new infinity into a memory. A running maximum may begin as infinite."""
    pairs = zip(jax.tree.leaves(before), jax.tree.leaves(after), strict=True)
    return any(np.any(np.isnan(new) | (np.isinf(new) & (new != old))) for old, new in pairs)


def layout(memory: Any) -> Any:
    """Returns a memory with each array replaced by text such as "float32[4, 2]", which can be compared and shown."""
    return jax.tree.map(lambda x: f"{jnp.result_type(x)}{list(jnp.shape(x))}", memory)


def _check_like(first: Any, memory: Any, name: str) -> None:
    """Raises a ValueError unless `memory`, which the error calls `name`, has the `layout` of `first`."""
    expected, found = layout(first), layout(memory)
    if expected != found:
        raise ValueError(f"{name} is {found}; expected the types and shapes that Credit.init gives, {expected}.")


def within(name: str, value: float, low: float = 0.0, high: float = 1.0) -> float:
    """Returns a preset's argument as a float, or raises a ValueError that names it if it is not in [low, high]."""
    if not (isinstance(value, Real) and math.isfinite(value) and low <= value <= high):
        raise ValueError(f"{name}={value!r} is out of range; expected a finite number from {low:g} to {high:g}.")
    return float(value)


def _masked(level: str, axes: str, advantage: Array, mask: Array) -> Array:
    """Checks that the named `level` returned an array with the shape of `mask`, and sets it to 0 outside the mask."""
    shape = getattr(advantage, "shape", type(advantage).__name__)
    if shape != mask.shape:
        raise ValueError(f"The {level} level returned {shape}; expected an array of shape {axes} = {mask.shape}.")
    return keep(advantage, mask)
