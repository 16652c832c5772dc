"""Random models of a real model's shape, for timing where no weights can be downloaded."""

from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from experiments.benchmark.workloads import WORDS
from models.backend import BACKENDS
from models.families import read_architecture
from models.huggingface import ModelFiles, export
from models.scratch import scratch_tokenizer
from models.sharding import make_mesh
from models.transformer import Transformer, abstract_params

QWEN_1_5B = {
    "model_type": "qwen2",
    "architectures": ["Qwen2ForCausalLM"],
    "vocab_size": 151_936,
    "hidden_size": 1536,
    "intermediate_size": 8960,
    "num_hidden_layers": 28,
    "num_attention_heads": 12,
    "num_key_value_heads": 2,
    "max_position_embeddings": 32_768,
    "tie_word_embeddings": True,
}
"""The shape of Qwen2.5-1.5B."""
QWEN_0_5B = QWEN_1_5B | {"hidden_size": 896, "intermediate_size": 4864, "num_hidden_layers": 24}
QWEN_0_5B |= {"num_attention_heads": 14}
HYBRID_135M = {
    "model_type": "qwen3_5_text",
    "architectures": ["Qwen3_5ForCausalLM"],
    "vocab_size": 62_080,
    "hidden_size": 512,
    "intermediate_size": 1792,
    "num_hidden_layers": 20,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 256,
    "linear_num_key_heads": 8,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "max_position_embeddings": 32_768,
    "tie_word_embeddings": True,
}
"""A narrow Qwen3.5 with as many weights as SmolLM2-135M. Its heads have their full size."""
TOKENIZER = "tokenizer"
"""The subfolder for `model.tokenizer`. Beside a `config.json`, transformers would rebuild it as that family's."""
NOISE = 2**20 + 7
"""The weights repeat after so many numbers. Drawing them all would take longer than a first step."""


def write_random_model(config: dict[str, Any], folder: Path) -> None:
    """A Hugging Face folder in bfloat16, whose tokenizer has the words that workloads use."""
    mesh = make_mesh(fsdp=1, devices=jax.local_devices()[:1])
    shapes = abstract_params(Transformer(read_architecture(config), mesh, 0, BACKENDS["cpu"]))
    noise = (0.02 * np.random.default_rng(0).standard_normal(NOISE)).astype(jnp.bfloat16)
    weights = {}
    for number, (path, shape) in enumerate(flatten_dict(shapes).items()):
        values = np.ones(1, noise.dtype) if "norm" in "".join(path) else np.roll(noise, 1000 * number)
        weights[path] = np.tile(values, -(-shape.size // len(values)))[: shape.size].reshape(shape.shape)
    tokenizer = scratch_tokenizer(WORDS)
    export(ModelFiles(config, {}, tokenizer, None), unflatten_dict(weights), folder)
    tokenizer.save_pretrained(folder / TOKENIZER)
