"""Supervised steps before RL. An example is the segments of one episode or chat, scored at the assistant's tokens."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from random import Random

import numpy as np

from envs.protocol import Suite
from models.stopwatch import Stopwatch
from rl.learner import Learner
from rl.run import hosts
from rl.run.metrics import Metrics, spending
from rl.run.workdir import locate
from rl.settings import Settings
from rl.sources.order import batch_places
from rl.state import State, free
from rl.update.fit import descend, policy_sequences
from rl.update.heads import TokenHead
from rl.update.losses import cross_entropy
from rl.update.optimizer import make_optimizer
from rl.update.packing import Scored
from rl.warmup.demonstrations import play_demonstrations
from rl.warmup.stored import best_episodes, file_chats
from sampling.chat.tokens import Chat
from sampling.decoding.scheduler import Interrupted

Batches = Callable[[int], list[Scored]]
"""The sequences of each step."""


def warm_up(
    learner: Learner, suite: Suite, state: State, interrupted: Callable[[], bool]
) -> Iterator[tuple[State, Metrics]]:
    """The state and the metrics after each step of AdamW. The last state is step 0 of RL."""
    settings, options, policy = learner.settings, learner.settings.warmup, state.policy
    if not options.steps:
        return
    batches = _batches(settings, suite, policy.sampler.chat)
    network = dataclasses.replace(policy.network, head=TokenHead(1.0))
    adam = make_optimizer(policy.body, policy.network.head, settings.optimizer)
    free((state.optimizer, state.reference, state.critic, state.players))
    state = State(state.step, policy, adam.start(policy.params), None)

    def checked_batch(step: int) -> list[Scored]:
        if interrupted():
            raise Interrupted
        return batches(step)

    for step in range(1, options.steps + 1):
        sequences = hosts.on_first(functools.partial(checked_batch, step))
        tokens = sum(len(sequence.places) for sequence in sequences)
        given = {"weight": np.full(tokens, 1 / tokens)}
        # The decay keeps the last few examples from deciding how often the policy calls a tool.
        rate = options.learning_rate * min(1, 2 * (1 - (step - 1) / options.steps))
        clock = Stopwatch()
        with clock.timing("update"):
            done = descend(
                network, adam, state.optimizer, sequences, cross_entropy, given, rate=rate, clip=settings.optimizer.clip
            )
        network = done.network
        state = State(state.step, dataclasses.replace(policy, params=network.params), done.state, None)
        if step == options.steps:
            free(state.optimizer)
            state = learner.start(state.policy)
        metrics = {"step": step, "loss": done.loss, "grad_norm": done.grad_norm, **spending(clock, done.spent)}
        yield state, {f"warmup/{name}": value for name, value in metrics.items()}


def _batches(settings: Settings, suite: Suite, chat: Chat) -> Batches:
    """Only the first host calls what this returns, and so only it reads `warmup.path`."""
    options = settings.warmup

    def demonstrated(step: int) -> list[Scored]:
        places = batch_places(len(suite.train), settings.seed, "warmup", step, options.examples)
        random = Random(f"{settings.seed} warmup {step}")
        tasks = [suite.train[place] for place in places]
        return policy_sequences(play_demonstrations(suite, tasks, random, chat, settings.sampling, settings.seats))

    @functools.cache
    def examples() -> list[list[Scored]]:
        path = locate(str(options.path))
        if not path.exists():
            raise ValueError(f"warmup.path={options.path} does not exist.")
        return (best_episodes if path.is_dir() else file_chats)(path, settings, chat)

    def stored(step: int) -> list[Scored]:
        total = len(examples())
        places = batch_places(total, settings.seed, "warmup", step, min(options.examples, total))
        return [sequence for place in places for sequence in examples()[place]]

    return demonstrated if options.path is None else stored
