"""The embedding and the layers: the shapes and shardings of their weights, and of all that a pass gives them."""

import functools
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import jax

from models import lora
from models.architecture import STATE
from models.recurrence import abstract_states
from models.sharding import abstract, shardings
from models.transformer import Params, Transformer, abstract_params
from rl.update import ops
from rl.update.packing import Chunk, Packer


def part(weights: Params | None, *names: str) -> Params | None:
    """Those of the named entries that some weights have. Adapters have none outside the layers."""
    return None if weights is None else {name: weights[name] for name in names if name in weights}


def of_layer(weights: Params | None, name: str) -> Params | None:
    """One layer's weights."""
    return None if weights is None else weights[name]


@dataclass(frozen=True)
class Body:
    """All that decides the programs below the head, which the policy, the reference and a critic therefore share."""

    model: Transformer
    packer: Packer
    lora_rank: int

    @cached_property
    def base(self) -> Params | None:
        """The shapes of what is frozen."""
        return abstract_params(self.model) if self.lora_rank else None

    @cached_property
    def params(self) -> Params:
        """The shapes of what a policy trains."""
        if not self.lora_rank:
            return abstract_params(self.model)
        adapters = jax.eval_shape(lambda base: lora.initialise(base, self.lora_rank, jax.random.key(0)), self.base)
        return self.lying(adapters)

    def merge(self, base: Params | None, params: Params) -> Params:
        """The weights that some adapters give, lying as the base does. With no base, `params` are those weights."""
        if base is None:
            return params
        mergers = {name: _layer_merger(self, kind) for name, kind in self.model.kinds.items()}
        return base | {name: mergers[name](base[name], params[name]) for name in params}

    def memory(self, kind: str, dtype: Any) -> ops.Memory:
        """The shapes of one layer's keys and values, or of its states, which are always in float32."""
        architecture, packer = self.model.architecture, self.packer
        if kind == STATE and architecture.recurrent:
            return abstract_states(self.model.mesh, architecture.recurrent, packer.states)
        size = self.model.backend.stored_size(architecture.head_size)
        shape = packer.rows, architecture.kv_heads, packer.memory // packer.block, packer.block, size
        return (abstract(self.model.mesh, shape, dtype, "rows", "heads"),) * 2

    def hidden(self, size: int) -> jax.ShapeDtypeStruct:
        """The shape of a layer's input and output, for a chunk of this size."""
        shape = self.packer.rows, size, self.model.architecture.width
        return abstract(self.model.mesh, shape, self.model.dtype, "rows")

    def rerouted(self, size: int) -> jax.ShapeDtypeStruct | None:
        """The shape of `ops.Rerouted`, which every host can read."""
        return abstract(self.model.mesh, (self.packer.rows, size), bool) if self.packer.routes else None

    def saved(self, kind: str, size: int) -> ops.Saved:
        """The shapes of what a layer keeps, besides its input, for the backward pass of a chunk of this size."""
        model = self.model
        if model.remat:
            return {}
        weights = model.of_each_kind(abstract_params(model, model.dtype))[kind]
        inputs = weights, self.site(size), self.hidden(size), self.rerouted(size), self.memory(kind, model.dtype)
        *_, saved = jax.eval_shape(partial(ops.layer, model, kind), *inputs)
        by_head = self.lying(part(saved, "attention", "tape"), "rows", "heads")
        return self.lying(saved, "rows", None, "mlp") | by_head

    def site(self, size: int) -> ops.Site:
        """The shapes of what a layer is told of a chunk of this size."""
        return ops.Site(self.chunk(size), next(iter(self.views(size).values())), layer=0)

    def chunk(self, size: int) -> Chunk:
        """The shapes of a chunk of this size."""
        return self.lying(self.packer.empty_chunk(size), "rows")

    def views(self, size: int) -> dict[bool, ops.View]:
        """The shapes of its views."""
        return self.lying(jax.eval_shape(partial(ops.views, self.model), self.chunk(size)), "rows")

    def lying(self, tree: Any, *axes: str | None) -> Any:
        """The shapes of some arrays, on the mesh along these logical axes."""
        return jax.tree.map(lambda x: abstract(self.model.mesh, x.shape, x.dtype, *axes), tree)


@functools.lru_cache(maxsize=8)
def _layer_merger(body: Body, kind: str) -> Any:
    return jax.jit(lora.merge, out_shardings=shardings(body.model.of_each_kind(body.base)[kind]))
