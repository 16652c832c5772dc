"""Tiny random Qwen3.5 models, with the scratch tokenizer."""

import functools

from models.huggingface import ModelFiles
from models.scratch import scratch_config, scratch_tokenizer
from rl.policy import load_policy
from tests.helpers import tiny

EXPERTS = {
    **{"model_type": "qwen3_5_moe_text", "num_experts": 8, "num_experts_per_tok": 2},
    **{"moe_intermediate_size": 16, "shared_expert_intermediate_size": 16},
}
SMALL_CHUNKS = {"packing__micro_batch": 64, "packing__shared": 64}


def files(layers=2, width=32, words=tiny.WORDS, interval=2, **changes):
    """The scratch model of this size, in which only the last of each `interval` layers is attention."""
    tokenizer, size = scratch_tokenizer(words), width // 4
    config = scratch_config(tokenizer, layers, width) | {
        **{"model_type": "qwen3_5_text", "architectures": ["Qwen3_5ForCausalLM"], "full_attention_interval": interval},
        **{"head_dim": size, "linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_conv_kernel_dim": 4},
        **{"linear_key_head_dim": 2 * size, "linear_value_head_dim": size},
    }
    return ModelFiles(config | changes, {}, tokenizer, None)


@functools.cache
def policy(layers=2, **changes):
    """One with experts too. It is shared between tests, so never update it."""
    return load_policy(tiny.settings(**SMALL_CHUNKS, **changes), files(layers, **EXPERTS))
