"""A config with a quick task and a slow, long one, so that two hosts get unlike work. FAULT makes process 1 fail."""

import os
import signal
import time
from pathlib import Path

import jax

from envs.protocol import Env, Outcome, Prompt, Step, Suite, Task
from experiments.configs import base
from rl.credit import grpo_or


def fault(name):
    return os.environ.get("FAULT") == name and jax.process_index() == 1


class Uneven(Env):
    def __init__(self, task):
        self.task, self.replies = task, []

    def reset(self):
        return Prompt([{"role": "user", "content": self.task.question}], stop=tuple("abcdefghijklmnopqrstuvwxyzABCDEF"))

    def step(self, reply, clip):
        self.replies.append(reply.text)
        while (done := os.environ.get("SLOW_TASK_DONE")) and self.task.id == "quick" and not os.path.exists(done):
            time.sleep(0.01)
        if reply.cut or len(self.replies) == self.task.info["turns"]:
            return Step()
        time.sleep(0.02 * (sum(reply.text.encode()) % 7))
        return Step([{"role": "user", "content": "a long result " * len(self.replies)}], rewards={"n": reply.tokens})

    def score(self, end):
        if done := os.environ.get("SLOW_TASK_DONE"):
            Path(done).touch()
        return Outcome({"sum": sum("".join(self.replies).encode()) % 5})


def suite():
    tasks = [Task("quick", "One?", info={"turns": 1}), Task("slow", "Four turns?", info={"turns": 4})]
    return Suite(tasks, tasks[::-1], Uneven)


def while_sampling(transcripts):
    if fault("kill"):
        os.kill(os.getpid(), signal.SIGKILL)
    return [0.0] * len(transcripts)


def between_meetings(group):
    if fault("raise alone"):
        raise RuntimeError("a broken credit")
    return group.total_reward()


def annotator(policy, episodes):
    if fault("raise"):
        raise KeyError("a broken annotator")
    if fault("term"):
        os.kill(os.getpid(), signal.SIGTERM)
    return episodes


def get_config():
    config = base.get_config()
    config.suite, config.steps = suite, 1
    config.group_rewards, config.annotate = {"none": while_sampling}, (annotator,)
    if os.environ.get("FAULT") == "raise alone":
        config.credit = grpo_or().replace(trajectory=between_meetings)
    config.model.update(name="scratch", layers=1, width=16)
    config.sampling.update(max_turns=4, max_turn_tokens=32, max_context=192, slots=4, prefill_tokens=64)
    config.batch.update(tasks=2, group=4)
    config.packing.shared = 64
    config.optimizer.clip = 1e9
    config.eval.update(tasks=2, sampled_tasks=0)
    return config
