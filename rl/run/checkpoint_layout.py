"""A state as the parts of a checkpoint: plain dictionaries, so that the stored form owes nothing to any class."""

import dataclasses
import zlib
from collections.abc import Mapping
from typing import Any

import jax
from optax import ScaleByAdamState as Moments

from rl.state import Critic, State, as_player, with_player


def to_parts(state: State, with_base: bool, to_go_on: bool = True) -> dict[str, Any]:
    """The arrays of a state by name, without the parts that it lacks. Some are needed only `to_go_on` training."""
    parts = {"params": state.policy.params, "reference": state.reference}
    if with_base:
        parts["base"] = state.policy.base
    if state.critic is not None:
        parts |= critic_parts(state.critic, "critic", to_go_on)
    if to_go_on:
        parts["unfinished"] = state.unfinished
        parts[_name("", state.optimizer)] = _plain(state.optimizer)
    for seat in state.players:
        own = to_parts(as_player(state, seat), False, to_go_on)
        parts |= {seat_prefix(seat) + name: part for name, part in own.items()}
    return {name: part for name, part in parts.items() if jax.tree.leaves(part)}


def from_parts(like: State, step: int, parts: Mapping[str, Any]) -> State:
    """The state that some parts hold. What they leave out stays as in `like`."""
    policy = dataclasses.replace(like.policy, params=parts["params"], base=parts.get("base", like.policy.base))
    critic = like.critic and critic_from_parts(like.critic, "critic", parts)
    unfinished = parts.get("unfinished", like.unfinished)
    state = State(step, policy, _optimizer("", like.optimizer, parts), parts.get("reference"), critic, unfinished)
    for seat in like.players:
        prefix = seat_prefix(seat)
        own = {name.removeprefix(prefix): part for name, part in parts.items() if name.startswith(prefix)}
        state = with_player(state, seat, from_parts(as_player(like, seat), step, own))
    return state


def critic_parts(critic: Critic, name: str, to_go_on: bool = True) -> dict[str, Any]:
    """The parts of any model with a scalar head."""
    optimizer = _plain(critic.optimizer) if to_go_on else {}
    return {name: critic.params} | ({_name(f"{name}_", critic.optimizer): optimizer} if optimizer else {})


def critic_from_parts(like: Critic, name: str, parts: Mapping[str, Any]) -> Critic:
    """The inverse of `critic_parts`."""
    return Critic(parts[name], _optimizer(f"{name}_", like.optimizer, parts))


def seat_prefix(seat: str) -> str:
    """How the names of a seat's own parts begin."""
    return f"seat-{seat}-"


def _optimizer(prefix: str, like: Any, parts: Mapping[str, Any]) -> Any:
    if (stored := parts.get(_name(prefix, like))) is None:
        return like
    if isinstance(like, Moments):
        return Moments(**stored)
    leaves, structure = jax.tree.flatten(like)
    return jax.tree.unflatten(structure, [_like(leaf, stored.get(str(n))) for n, leaf in enumerate(leaves)])


def _name(prefix: str, optimizer: Any) -> str:
    """A transformation's part is named for the layout of its state, so that no other can take it for its own."""
    if isinstance(optimizer, Moments):
        return f"{prefix}adam"
    layout = [(jax.tree_util.keystr(path), x.shape, str(x.dtype)) for path, x in jax.tree.leaves_with_path(optimizer)]
    return f"{prefix}transform_{zlib.crc32(repr(layout).encode()):08x}"


def _plain(optimizer: Any) -> dict[str, Any]:
    if isinstance(optimizer, Moments):
        return optimizer._asdict()
    # optax.inject_hyperparams keeps the rate in its state, and the config's must win over a stored one.
    numbered = enumerate(jax.tree.leaves_with_path(optimizer))
    kept = {str(n): x for n, (path, x) in numbered if x.size and ".hyperparams[" not in jax.tree_util.keystr(path)}
    return {name: jax.random.key_data(x) if _is_key(x) else x for name, x in kept.items()}


def _like(leaf: jax.Array, stored: jax.Array | None) -> jax.Array:
    if stored is None:
        return leaf
    return jax.random.wrap_key_data(stored, impl=jax.random.key_impl(leaf)) if _is_key(leaf) else stored


def _is_key(array: jax.Array) -> bool:
    return jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)
