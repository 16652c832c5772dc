"""SmolLM2-135M learns to search an invented encyclopedia, in minutes on two CPU cores."""

from ml_collections import ConfigDict

from envs.suites.almanac import almanac
from experiments.configs import base
from rl.settings import Retuned


def get_config() -> ConfigDict:
    config = base.get_config()
    config.suite = almanac
    config.steps = 12
    config.sampling.update(max_turn_tokens=24, max_result_tokens=48, max_context=192)
    config.warmup.steps = Retuned(32, was=16)  # With fewer, some seeds reach RL before they can copy from a result.
    config.log.show_every = 8
    return config
