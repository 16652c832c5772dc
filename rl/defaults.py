"""What the keys that are not set mean on a run's devices."""

import dataclasses
import math

import jax
import jax.numpy as jnp

from models.backend import Backend, backend_of
from models.chips import device_memory
from models.families import read_architecture
from models.sharding import shards
from models.transformer import Transformer, abstract_params
from rl.settings import AUTO, Settings
from rl.update.packing import Packer
from sampling.decoding.layout import Layout
from sampling.settings import Sampling

ACTIVATION_SHARE = 0.2
"""About the most of a device's memory that a chunk's activations take, unless `packing.micro_batch` is set."""
SMALLEST = 256
WHOLE_EPISODE = 2048
"""A chunk holds an episode of up to so many tokens. A longer one's beginning runs forward twice."""


def compute_type(settings: Settings, backend: Backend | None = None) -> str:
    """`model.dtype` on a back end, by default that of this process's devices."""
    if settings.model.dtype != AUTO:
        return settings.model.dtype
    return (backend or backend_of(jax.devices()[0])).defaults.dtype


def within_positions(settings: Settings, config: dict) -> Settings:
    """The settings, with the default `sampling.max_context` cut to the positions of a model that has fewer."""
    if settings.sampling.max_context != Sampling.max_context:
        return settings
    context = min(Sampling.max_context, read_architecture(config).max_positions)
    return dataclasses.replace(settings, sampling=dataclasses.replace(settings.sampling, max_context=context))


def make_layout(settings: Settings, model: Transformer) -> Layout:
    """How a model samples under the `sampling.*` keys."""
    return Layout(model, settings.sampling, seats=len(settings.seats_played_by("policy", "own", "frozen")) or 1)


def make_packer(settings: Settings, model: Transformer) -> Packer:
    """The packs that the `packing.*` keys describe."""
    micro_batch = settings.packing.micro_batch or _micro_batch(settings, model)
    shared = settings.packing.shared or max(micro_batch // 4, SMALLEST)
    packer = Packer.of(model.backend, shards(model.mesh, "rows"), shared, micro_batch, settings.sampling.max_context)
    return packer.suiting(model.architecture, model.backend)


def _micro_batch(settings: Settings, model: Transformer) -> int:
    """As many tokens as keep the device busy, fit its memory, and are likely to be filled by a step."""
    episodes = settings.batch.tasks * settings.batch.group // settings.optimizer.minibatches
    # Episodes share their prompts, and seldom use all of the context.
    likely = episodes * settings.sampling.max_context // shards(model.mesh, "rows") // 2
    memory = device_memory(model.mesh)
    room = min(ACTIVATION_SHARE * memory, (memory - _state_bytes(settings, model)) / 2)
    affordable = max(room / _token_bytes(model), SMALLEST)
    busy = _power_of_two(min(model.backend.defaults.micro_batch, likely))
    whole = min(settings.sampling.max_context, WHOLE_EPISODE)
    return min(max(busy, whole), _power_of_two(affordable))


def _power_of_two(most: float) -> int:
    return 1 << (max(int(most), 1).bit_length() - 1)


def _state_bytes(settings: Settings, model: Transformer) -> int:
    """A device's share of the weights, their stack and, without adapters, their gradient and Adam's moments."""
    weights = sum(math.prod(x.sharding.shard_shape(x.shape)) for x in jax.tree.leaves(abstract_params(model)))
    return weights * (4 + 2 + (0 if settings.model.lora_rank else 4 + 8))


def _token_bytes(model: Transformer) -> float:
    """What a token of a chunk keeps on a device for the backward pass, with the temporaries of one layer."""
    a = model.architecture
    split = (max(map(a.mixing_width, a.counts)) + 2 * a.mlp_width) / shards(model.mesh, "heads")
    layer = 2 * a.width + split
    kept = a.width if model.remat else layer
    return (a.layers * kept + 4 * layer) * jnp.dtype(model.dtype).itemsize + _tape_bytes(model)


def _tape_bytes(model: Transformer) -> float:
    """A token's share of the float32 states from which a chunk's spans begin. A chunk has room for twice its spans."""
    if not (recurrent := model.architecture.recurrent):
        return 0
    layers = 1 if model.remat else len(recurrent.layers)
    state = 4 * recurrent.state_size / shards(model.mesh, "heads")
    return layers * 2 * state / model.backend.span
