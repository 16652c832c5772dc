"""How sampling lies on the devices: its replicas, the shapes of its weights and cache, and its programs."""

import math
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from models.chips import device_memory
from models.programs import Programs, trace, trace_zeros
from models.sharding import AXES, abstract, constrain, shardings, stacked
from models.transformer import Params, Transformer, abstract_params
from sampling.decoding import engine
from sampling.decoding.distribution import Distribution
from sampling.decoding.stops import STATES
from sampling.settings import Sampling

STEPS = 16
"""The most tokens that a row decodes before the host looks again."""
CACHE_SHARE = 0.25
"""The most of a device's memory that the cache takes, unless `sampling.cache_tokens` says otherwise."""


@dataclass(frozen=True)
class Layout:
    """All that decides the sampler's programs. `trainer` is the model on the trainer's mesh."""

    trainer: Transformer
    settings: Sampling

    def __post_init__(self) -> None:
        if self.settings.max_context > self.trainer.architecture.max_positions:
            raise ValueError(
                f"sampling.max_context={self.settings.max_context} is more than the model's "
                f"{self.trainer.architecture.max_positions} positions."
            )

    @cached_property
    def model(self) -> Transformer:
        """The model on the same devices, as replicas along `data`.

        FSDP would gather every weight for every token, so a replica is tensor-parallel, as wide as the heads allow.
        Only a TPU's links are as fast between hosts as within one, so elsewhere only `mesh.tensor` makes it span hosts.
        """
        mesh, a = self.trainer.mesh, self.trainer.architecture
        first = mesh.devices.flat[0]
        near = [d for d in mesh.devices.flat if first.platform == "tpu" or d.process_index == first.process_index]
        parts = math.gcd(a.kv_heads, a.experts.count) if a.experts else a.kv_heads
        width = math.lcm(math.gcd(len(near), parts), mesh.shape["tensor"])
        return self.trainer.clone(mesh=Mesh(mesh.devices.reshape(-1, 1, width), AXES))

    @property
    def replicas(self) -> int:
        return self.model.mesh.shape["data"]

    @property
    def slots(self) -> int:
        """The rows that decode together on a replica."""
        usual = self.model.backend.defaults.slots
        return self.settings.slots or min(usual, self.settings.rows or usual)

    @property
    def rows(self) -> int:
        """A replica's episodes in flight. Those beyond `slots` keep the batch full while others wait for tools."""
        return self.settings.rows or 2 * self.slots

    @property
    def row_pages(self) -> int:
        """The pages of the longest context."""
        return -(-self.settings.max_context // self.model.backend.page)

    @property
    def cache_dtype(self) -> np.dtype:
        return jnp.dtype(self.model.backend.cache_dtype or self.model.dtype)

    @cached_property
    def pages(self) -> int:
        """The pages of each replica's cache."""
        model, a = self.model, self.model.architecture
        if self.settings.cache_tokens:
            return -(-self.settings.cache_tokens // model.backend.page)
        heads = a.kv_heads // model.mesh.shape["tensor"]
        token_bytes = 2 * a.layers * heads * model.backend.stored_size(a.head_size) * self.cache_dtype.itemsize
        affordable = int(CACHE_SHARE * device_memory(model.mesh) / token_bytes / model.backend.page)
        return max(min(affordable, self.rows * self.row_pages), self.row_pages)

    @cached_property
    def prefill_sizes(self) -> list[int]:
        """For how many pieces on each replica prefill is compiled, fewest first."""
        tokens = self.settings.prefill_tokens or self.model.backend.defaults.prefill_tokens
        return self._sizes("prefill", max(tokens // self.model.backend.piece, 1), smallest=4)

    @cached_property
    def decode_sizes(self) -> list[int]:
        """For how many rows on each replica decoding is compiled, fewest first."""
        return self._sizes("decode", self.slots, smallest=8)

    def pool(self) -> tuple[jax.ShapeDtypeStruct, ...]:
        """The shapes of the cache."""
        a, backend = self.model.architecture, self.model.backend
        shape = self.replicas, a.kv_heads, a.layers * self.pages, backend.page, backend.stored_size(a.head_size)
        return (abstract(self.model.mesh, shape, self.cache_dtype, "rows", "heads"),) * 2

    def weights(self) -> Params:
        """The shapes of the sampler's weights. The layers are one entry: stacked, or else a list."""
        weights = abstract_params(self.model, self.model.dtype)
        layers = [weights.pop(name) for name in self.model.layer_names]
        return weights | {"layers": stacked(layers[0], len(layers)) if self.model.backend.scan else layers}

    @cached_property
    def _weight_shardings(self) -> Params:
        return shardings(self.weights())

    def load(self, programs: Programs, params: Params) -> Params:
        """The sampler's weights from the trainer's. They move a layer at a time, which needs little room."""
        ends = dict(params)
        layers = [ends.pop(name) for name in self.model.layer_names]
        if not self.model.backend.scan:  # Weights that are already right are not copied.
            cast = jax.tree.map(lambda weight: weight.astype(self.model.dtype), ends | {"layers": layers})
            return jax.device_put(cast, self._weight_shardings)
        stack = programs["empty stack"]()
        for index, layer in enumerate(layers):
            stack = programs["load layer"](stack, layer, index)
        return programs["load ends"](ends) | {"layers": stack}

    def empty_pieces(self, size: int) -> engine.Pieces:
        """One replica's prefill batch, with nothing in it."""
        table: Any = np.zeros((size, self.row_pages), np.int32)
        tokens: Any = np.zeros((size, self.model.backend.piece), np.int32)
        return engine.Pieces(table, tokens, tokens - 1)

    def empty_slots(self, size: int) -> engine.Slots:
        """One replica's decode batch, with nothing in it."""
        token, position, index, room, state = np.zeros((5, size), np.int32)
        table, key = np.zeros((size, self.row_pages), np.int32), np.zeros((size, 2), np.uint32)
        fields: Any = table, token, position, key, index, room, state, np.full((size, STEPS), -1, np.int32)
        return engine.Slots(*fields)

    def empty_copies(self) -> np.ndarray:
        """One replica's pairs of pages to copy, with none in it."""
        return np.full((self.slots, 2), -1, np.int32)

    def empty_stops(self) -> np.ndarray:
        """The stop table of a replica that decodes nothing."""
        return np.zeros((1, STATES, self.model.architecture.vocabulary), np.int8)

    def trace(self) -> dict[str, jax.stages.Traced]:
        """Every program that sampling runs. All span the whole mesh, as a TPU slice requires.

        A replica's batch is made by the host of its first device alone. So each device passes a batch of its own,
        and the program gives the first one's to the whole replica.
        """
        model, weights, pool = self.model, self.weights(), self.pool()

        def each_device(batch: Any) -> Any:
            return jax.tree.map(lambda x: abstract(model.mesh, (model.mesh.size, *x.shape), x.dtype, "devices"), batch)

        def firsts(batches: Any) -> Any:
            def first(x: jax.Array) -> jax.Array:
                chosen = x.reshape(self.replicas, -1, *x.shape[1:])[:, 0]
                return constrain(model.mesh, chosen.reshape(-1, *x.shape[2:]), "rows")

            return jax.tree.map(first, batches)

        def copy(pool: Any, pairs: Any) -> Any:
            return engine.copy(model, pool, firsts(pairs))

        def prefill(weights: Params, pool: Any, pieces: Any) -> Any:
            return engine.prefill(model, weights, pool, firsts(pieces))

        def decode(weights: Params, pool: Any, slots: Any, stops: Any, how: Distribution) -> Any:
            return engine.decode(model, weights, pool, firsts(slots), firsts(stops), how)

        programs = {"empty pool": trace_zeros(pool), **self._trace_loading()}
        programs["copy"] = trace(copy, (pool, each_device(self.empty_copies())), pool, "pool")
        for size in self.prefill_sizes:
            inputs: tuple = weights, pool, each_device(self.empty_pieces(size))
            programs[f"prefill {size}"] = trace(prefill, inputs, pool, "pool")
        by_replica = abstract(model.mesh, (self.replicas,), jnp.int32, "rows")
        for size in self.decode_sizes:
            inputs = weights, pool, *each_device((self.empty_slots(size), self.empty_stops())), Distribution()
            programs[f"decode {size}"] = trace(decode, inputs, (pool, by_replica), "pool")
        return programs

    def _sizes(self, job: str, largest: int, smallest: int) -> list[int]:
        smaller = (largest // divisor for divisor in self.model.backend.batch_divisors[job])
        return sorted({largest, *(size for size in smaller if size >= smallest)})

    def _trace_loading(self) -> dict[str, jax.stages.Traced]:
        if not self.model.backend.scan:
            return {}
        ends, source = self.weights(), abstract_params(self.trainer)
        stack = ends.pop("layers")

        def cast(weights: Params, like: Params) -> Params:
            """Casts each shard and then gathers them all, so that weights travel in the compute type."""
            narrow = jax.tree.map(lambda weight: weight.astype(self.model.dtype), weights)
            narrow = jax.lax.with_sharding_constraint(narrow, shardings(like))
            return jax.tree.map(partial(constrain, self.trainer.mesh), narrow)

        def load_layer(stack: Params, layer: Params, index: jax.Array) -> Params:
            return jax.tree.map(lambda whole, one: whole.at[index].set(one), stack, cast(layer, source["layers_0"]))

        source_ends = {name: source[name] for name in ends}
        return {
            "empty stack": trace_zeros(stack),
            "load layer": trace(load_layer, (stack, source["layers_0"], 0), stack, "stack"),
            "load ends": trace(partial(cast, like=source_ends), (source_ends,), ends),
        }
