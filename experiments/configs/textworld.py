"""SmolLM2-135M learns Pecking Order, a game of TextWorldExpress that takes at least eight moves, paid at the end."""

from ml_collections import ConfigDict

from envs.adapters.textworld import textworld
from experiments.configs import base


def get_config() -> ConfigDict:
    config = base.get_config()
    config.suite = textworld
    # With no history, turns that see the same observation share all their tokens, which is what lets a CPU do this.
    config.data.update(id="peckingorder", split="test", pay="end", history=False, list_moves=False)
    config.steps = 40
    config.credit = "grpo_mr"
    config.sampling.update(max_turns=12, max_turn_tokens=10, max_context=256, slots=16, deterministic=True)
    config.batch.update(tasks=1, group=16)
    config.packing.update(shared=1024, micro_batch=160)
    config.optimizer.learning_rate = 3e-5
    config.warmup.update(steps=24, examples=4)
    config.eval.update(every=0, tasks=0, sampled_tasks=0)
    config.checkpoint.every = 0
    return config
