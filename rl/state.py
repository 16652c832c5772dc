"""All that changes in a run, as one pytree."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import flax.struct
import jax
import numpy as np

from models.transformer import Params
from rl.policy import Policy
from sampling.settings import SHARED


@flax.struct.dataclass
class Critic:
    """A critic's weights, and its optimiser's state."""

    params: Params
    optimizer: Any


@flax.struct.dataclass
class Player:
    """The arrays of a seat that has weights of its own. A frozen one has only `params`."""

    params: Params
    optimizer: Any = None
    reference: Params | None = None
    critic: Critic | None = None


@jax.tree_util.register_pytree_with_keys_class
@dataclass(frozen=True, eq=False, repr=False)
class State:
    """An update reuses its arrays' memory, so only the newest state can be used. `jax.device_get` makes a copy to keep.

    Attributes:
        optimizer: The state of the policy's optimiser.
        reference: The `params` that RL began with, if the loss reads them.
        unfinished: Under `sampling.staleness`, the groups that have begun and are not yet trained on; -1 pads.
        players: The seats that the policy does not play with its own weights, by name.
    """

    step: int
    policy: Policy
    optimizer: Any
    reference: Params | None
    critic: Critic | None = None
    unfinished: jax.Array | None = None
    players: Mapping[str, Player] = dataclasses.field(default_factory=dict)

    @property
    def seats(self) -> dict[str, Policy]:
        """The model of each seat that is "own" or "frozen"."""
        return {name: dataclasses.replace(self.policy, params=own.params) for name, own in self.players.items()}

    # In the tree the step is an array like any other leaf. Outside it, it is a plain number again.
    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], None]:
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        if type(self.step) is int:
            fields["step"] = np.asarray(self.step, np.int32)
        return [(jax.tree_util.GetAttrKey(name), value) for name, value in fields.items()], None

    @classmethod
    def tree_unflatten(cls, _: None, children: Sequence[Any]) -> "State":
        step, *others = children
        is_concrete = isinstance(step, np.ndarray | np.generic | jax.Array) and not isinstance(step, jax.core.Tracer)
        is_count = is_concrete and step.shape == () and step.dtype.kind in "iuf" and float(step).is_integer()
        return cls(int(step) if is_count else step, *others)


def as_player(state: State, player: str) -> State:
    """The state of a run in which one player is the policy, and there is no other."""
    if player == SHARED:
        return dataclasses.replace(state, players={})
    own = state.players[player]
    return State(state.step, state.seats[player], own.optimizer, own.reference, own.critic)


def with_player(state: State, player: str, alone: State) -> State:
    """The inverse of `as_player`."""
    if player == SHARED:
        return dataclasses.replace(alone, players=state.players)
    own = Player(alone.policy.params, alone.optimizer, alone.reference, alone.critic)
    return dataclasses.replace(state, players={**state.players, player: own})


def free(tree: Any) -> None:
    """Makes room on the devices by deleting some arrays, whoever still holds them."""
    for array in jax.tree.leaves(tree):
        array.delete()
