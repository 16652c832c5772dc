"""SmolLM2-135M answers twelve of SQuAD's questions in an episode. `interview:search` searches for six instead."""

from ml_collections import ConfigDict

from envs.suites.interview import interview
from experiments.configs import base


def get_config(variant: str = "") -> ConfigDict:
    """Returns the config of a short warm-up and 12 steps of RL, with LoRA. `data.path` is SQuAD's official JSON."""
    if variant not in ("", "search"):
        raise ValueError(f"The config has no variant {variant!r}; expected interview or interview:search.")
    config = base.get_config()
    config.suite = interview
    config.data.update(turns=12, search=False, split="test")
    config.steps = 12
    config.model.lora_rank = 16
    config.sampling.update(max_turns=12, max_turn_tokens=12, max_result_tokens=48, max_context=384)
    config.batch.update(tasks=1, group=8)
    config.warmup.update(steps=6, examples=1, learning_rate=1e-3, step_limit=None)
    config.eval.update(tasks=16, sampled_tasks=16)
    if variant:
        config.data.search, config.warmup.steps = True, 16  # It must first learn to copy a question.
        config.sampling.update(max_turn_tokens=20, max_result_tokens=64)
    return config
