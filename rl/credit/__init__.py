"""Credit assignment: pure functions from a `Group` of episodes to an advantage for each policy token."""

from rl.credit.check import check_credit
from rl.credit.group import Group
from rl.credit.lags import fitted
from rl.credit.levels import Credit, broadcast
from rl.credit.pieces import center, discount, scale, standardize
from rl.credit.presets import PRESETS
from rl.credit.states import graph_gpo, hgpo, state_graph
from rl.credit.tokens import entropy_bonus, high_entropy, token_discount, token_rewards
from rl.credit.trajectories import dr_grpo, gdpo, grpo_mr, grpo_or, grpo_separate, rloo
from rl.credit.turns import fork_values, gigpo, information_gain, mt_grpo, reward_to_go, tree_mt_grpo
from rl.credit.values import gae, mt_ppo, ppo

__all__ = [
    "PRESETS",
    "Credit",
    "Group",
    "broadcast",
    "center",
    "check_credit",
    "discount",
    "dr_grpo",
    "entropy_bonus",
    "fitted",
    "fork_values",
    "gae",
    "gdpo",
    "gigpo",
    "graph_gpo",
    "grpo_mr",
    "grpo_or",
    "grpo_separate",
    "hgpo",
    "high_entropy",
    "information_gain",
    "mt_grpo",
    "mt_ppo",
    "ppo",
    "reward_to_go",
    "rloo",
    "scale",
    "standardize",
    "state_graph",
    "token_discount",
    "token_rewards",
    "tree_mt_grpo",
]
