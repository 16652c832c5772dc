"""A game for a tiny random model, in which each seat has a secret and hears only a digit of what the other says."""

import functools

from envs import Cue, Game, Outcome, Prompt, Suite
from tests.helpers import tiny

OTHER = {"ann": "bob", "bob": "ann"}
SECRETS = {"ann": "#apple#", "bob": "#pearl#"}
STOPS = tuple("abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLM")


class Whispers(Game):
    """Bob is paid 100 more than Ann, so a baseline across the seats would show at once."""

    def __init__(self, task, moves=4, secrets=SECRETS, log=None):
        self.task, self.left, self.secrets, self.asked = task, moves, secrets, set()
        self.log = [] if log is None else log

    def ask(self, seat, heard, rewards):
        text = heard if seat in self.asked else f"{self.secrets[seat]} {self.task.question} {heard}"
        self.asked.add(seat)
        return Cue(seat, Prompt([{"role": "user", "content": text}], STOPS), rewards)

    def reset(self):
        return self.ask("ann", "0", {})

    def step(self, seat, reply, clip):
        self.left -= 1
        code = sum(map(ord, reply.text))
        rewards = {seat: {"said": code % 3}, OTHER[seat]: {"heard": code % 2}}
        return self.ask(OTHER[seat], str(code % 10), rewards) if self.left else Cue(rewards=rewards)

    def score(self, end):
        return {"ann": Outcome({"base": 0}), "bob": Outcome({"base": 100})}

    def close(self):
        self.log.append("closed")


def whispers():
    return Suite(tiny.TASKS, tiny.TASKS[:2], Whispers, lambda task, random: {"ann": ["1a", "2b"], "bob": ["3c", "4d"]})


def config(bob="own", **changes):
    return tiny.config(suite=whispers, seats={"ann": "policy", "bob": bob}, **changes)


def get_config():
    """For two hosts."""
    return config(steps=1, mesh__fsdp=-1, optimizer__clip=1e9, model__layers=1, sampling__slots=4)


def game(**options):
    return functools.partial(Whispers, **options)
