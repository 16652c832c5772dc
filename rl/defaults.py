"""What the keys that are not set mean on a run's devices."""

import jax
import jax.numpy as jnp

from models.backend import Backend, backend_of
from models.chips import device_memory
from models.sharding import shards
from models.transformer import Transformer
from rl.settings import AUTO, Settings
from rl.update.packing import Packer

ACTIVATION_SHARE = 0.2
"""The most of a device's memory that a chunk's activations take, unless `packing.micro_batch` says otherwise."""
WHOLE_EPISODE = 2048
"""A chunk holds an episode of up to so many tokens. A longer one's beginning runs forward twice."""


def compute_type(settings: Settings, backend: Backend | None = None) -> str:
    """`model.dtype` on a back end, by default that of this process's devices."""
    if settings.model.dtype != AUTO:
        return settings.model.dtype
    return (backend or backend_of(jax.devices()[0])).defaults.dtype


def make_packer(settings: Settings, model: Transformer) -> Packer:
    """The packs that the `packing.*` keys describe."""
    micro_batch = settings.packing.micro_batch or _micro_batch(settings, model)
    shared = settings.packing.shared or max(micro_batch // 4, 256)
    return Packer.of(model.backend, shards(model.mesh, "rows"), shared, micro_batch, settings.sampling.max_context)


def _micro_batch(settings: Settings, model: Transformer) -> int:
    """As many tokens as keep the device busy, fit its memory, and are likely to be filled by a step."""
    episodes = settings.batch.tasks * settings.batch.group // settings.optimizer.minibatches
    # Episodes share their prompts, and seldom use all of the context.
    likely = episodes * settings.sampling.max_context // shards(model.mesh, "rows") // 2
    affordable = ACTIVATION_SHARE * device_memory(model.mesh) / _token_bytes(model)
    busy = _power_of_two(min(model.backend.defaults.micro_batch, likely))
    whole = min(settings.sampling.max_context, WHOLE_EPISODE)
    return min(max(busy, whole), _power_of_two(affordable))


def _power_of_two(most: float) -> int:
    return 1 << (max(int(most), 1).bit_length() - 1)


def _token_bytes(model: Transformer) -> float:
    """What a token of a chunk keeps on a device for the backward pass, with the temporaries of one layer."""
    a = model.architecture
    split = (2 * a.head_size * (a.heads + a.kv_heads) + 2 * a.mlp_width) / shards(model.mesh, "heads")
    layer = 2 * a.width + split
    kept = a.width if model.remat else layer
    return (a.layers * kept + 4 * layer) * jnp.dtype(model.dtype).itemsize
