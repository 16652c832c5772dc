"""A user's config file with code of its own."""

from experiments.config import load_config

CONFIG = """
import functools

import jax

from envs import Outcome, Suite
from rl.credit import Credit, center
from tests.helpers import tiny

BONUS = 1
calls = []


def worth(paid):
    calls.append(paid)
    return paid + BONUS


class Paying(tiny.Chatter):
    def score(self, end):
        return Outcome({"sum": worth(self.paid)})


@jax.jit
def centred(group):
    return center(group.total_reward(), group.valid)


def mine(group):
    return centred(group)


def suite():
    return Suite(tiny.TASKS, tiny.TASKS[:1], functools.partial(Paying, turns=2))


def get_config():
    return tiny.config(suite=suite, credit=Credit(mine), steps=1, model__layers=1)
"""


def edited(folder, old="", new=""):
    assert old in CONFIG
    (folder / "mine.py").write_text(CONFIG.replace(old, new))
    return load_config(str(folder / "mine.py"))
