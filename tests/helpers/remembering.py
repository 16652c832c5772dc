"""Credits with a memory, and a config with one and a curriculum, whose run KILL_AT kills as that step is sampled."""

import os
import signal

import jax
import jax.numpy as jnp

from rl.credit import Credit, fitted
from tests.helpers import uneven


def less_the_running_mean(group):
    return group.total_reward() - group.memory["total"] / jnp.maximum(group.memory["count"], 1)


def no_episodes():
    return {"total": 0.0, "count": 0}


def counted(memory, groups):
    total = jax.vmap(lambda group: group.total_reward())(groups).sum()
    return {"total": memory["total"] + total, "count": memory["count"] + groups.valid.sum()}


running = Credit(less_the_running_mean, init=no_episodes, update=counted, metrics=lambda memory: memory)


def both_memories():
    return no_episodes(), fitted().init()


def both_updated(memory, groups):
    return counted(memory[0], groups), fitted().update(memory[1], groups)


def reads_both(group):
    """Every advantage depends on the rewards and the sketches of all earlier steps."""
    return less_the_running_mean(group.replace(memory=group.memory[0])) + jnp.tanh(group.memory[1].gradients.std())


def killer(state, episodes):
    if os.environ.get("KILL_AT") == str(state.step + 1):
        os.kill(os.getpid(), signal.SIGKILL)
    return episodes


def get_config():
    config = uneven.get_config()
    config.credit = Credit(reads_both, init=both_memories, update=both_updated, sketch=fitted().sketch)
    config.curriculum = "still_differing"
    config.steps, config.stages, config.checkpoint.every = 4, (killer,), 1
    config.sampling.deterministic, config.eval.tasks, config.batch.tasks = True, 0, 3
    return config
