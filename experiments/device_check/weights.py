"""Writes the random model that the later stages time: the largest that one device can train."""

import jax

from experiments.benchmark.shapes import QWEN_0_5B, QWEN_1_5B, write_random_model
from experiments.device_check.stage import Stage
from models.chips import GIB, device_memory
from models.sharding import make_mesh

ROOM_FOR_1_5B = 48 * GIB
TINY = QWEN_1_5B | {"vocab_size": 512, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
TINY |= {"num_attention_heads": 2, "num_key_value_heads": 1}
SHAPES = {"Qwen2.5-1.5B": QWEN_1_5B, "Qwen2.5-0.5B": QWEN_0_5B, "tiny": TINY}


def run(stage: Stage) -> None:
    stage.check_device(jax.default_backend())
    memory = device_memory(make_mesh(fsdp=1))
    real = "Qwen2.5-1.5B" if memory >= ROOM_FOR_1_5B else "Qwen2.5-0.5B"
    name = "tiny" if stage.small else real
    stage.add(memory_gib=memory / GIB, shape=name)
    write_random_model(SHAPES[name], stage.model)
