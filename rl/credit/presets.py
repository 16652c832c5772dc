"""From what a config says to a `Credit`."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from types import MappingProxyType
from typing import Any

from jaxtyping import Array, Float

from rl.credit.calls import call_preset
from rl.credit.group import Group
from rl.credit.lags import fitted
from rl.credit.levels import Credit
from rl.credit.states import graph_gpo, hgpo, state_graph
from rl.credit.tokens import entropy_bonus, high_entropy, token_discount, token_rewards
from rl.credit.trajectories import centered_total, dr_grpo, gdpo, grpo_mr, grpo_or, grpo_separate, rloo
from rl.credit.turns import fork_values, gigpo, information_gain, mt_grpo, reward_to_go, tree_mt_grpo
from rl.credit.values import gae, mt_ppo, ppo

_PRESETS: tuple[Callable[..., Credit], ...] = (
    *(grpo_or, grpo_mr, grpo_separate, dr_grpo, rloo, gdpo),
    *(mt_grpo, tree_mt_grpo, reward_to_go, gigpo, fork_values, information_gain),
    *(state_graph, graph_gpo, hgpo, fitted),
    *(gae, ppo, mt_ppo),
    *(token_discount, high_entropy, entropy_bonus, token_rewards),
)
PRESETS: Mapping[str, Callable[..., Credit]] = MappingProxyType({preset.__name__: preset for preset in _PRESETS})
"""The presets by name. Read-only: a credit of your own needs no name."""


def resolve(credit: str | Credit | Callable[..., Any]) -> Credit:
    """The `Credit` for a preset's name, a `Credit`, a function that makes one, or a function `(group) -> [G, T]`.

    A name may have arguments, as in "reward_to_go(gamma=0.9)".
    """
    if isinstance(credit, Credit):
        return credit
    if isinstance(credit, str):
        return call_preset(credit, PRESETS, "credit")
    if not callable(credit):
        raise ValueError(f"Unknown credit={credit!r}; expected your own, or one of: {', '.join(PRESETS)}.")
    if not needs_argument(credit):
        return resolve(credit())
    if needs_argument(partial(credit, None)):
        raise ValueError(
            f"credit={getattr(credit, '__name__', credit)} takes more than a group. If it is a level, put it in a "
            "Credit, as in grpo_or().replace(turn=LEVEL)."
        )
    return Credit(centered_total, token=partial(whole, function=credit))


def needs_argument(function: Callable[..., Any]) -> bool:
    """Tells a function of a group from a function that makes a `Credit`."""
    try:
        inspect.signature(function).bind()
    except TypeError:
        return True
    return False


def whole(group: Group, advantage: Float[Array, "G K"], *, function: Callable[[Group], Array]) -> Float[Array, "G T"]:
    """A token level that leaves all the work to `function`."""
    return function(group)
