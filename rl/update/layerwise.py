"""A CPU's way through the layers: the host calls one layer's program for each in turn, on weights where they lie."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from models.attention.tree import Memory, Tree
from models.programs import Programs, Traces, trace, trace_zeros
from models.transformer import Params, Transformer
from rl.update import ops
from rl.update.body import Body, of_layer, part
from rl.update.network import Network
from rl.update.ops import Hidden, Saved, View
from rl.update.packing import Chunk


def _forward(
    model: Transformer,
    save: bool,
    params: Params,
    base: Params | None,
    tree: Tree,
    view: View,
    x: Hidden,
    memory: Memory,
) -> tuple[Hidden, Memory, Saved]:
    x, memory, saved = ops.layer(model, ops.layer_weights(model, params, base), tree, view, x, memory)
    return x, memory, saved if save else {}


def _backward(
    model: Transformer,
    params: Params,
    base: Params | None,
    inputs: tuple[Tree, View, Hidden, Memory],
    saved: Saved,
    grads: Params,
    d_x: Hidden,
    d_memory: Memory,
) -> tuple[Params, Hidden, Memory]:
    weights = ops.layer_weights(model, params, base)
    d_weights, d_x, d_memory = ops.layer_backward(model, weights, *inputs, saved, d_x, d_memory)
    d_params = ops.params_gradient(model, None if base is None else params, d_weights)
    return jax.tree.map(jnp.add, grads, d_params), d_x, d_memory


class Layerwise:
    """One pass's weights and each layer's memory. A pass that is `learning` also sums their gradients."""

    @staticmethod
    def trace(body: Body, learning: bool) -> Traces:
        """Its programs. One layer's serve all layers."""
        model, memory, d_memory = body.model, body.memory(body.model.dtype), body.memory(jnp.float32)
        weights = of_layer(body.params, "layers_0"), of_layer(body.base, "layers_0")
        tables = part(body.params, "embed_tokens"), part(body.base, "embed_tokens")
        programs = {"empty memory": trace_zeros(memory)}
        if learning:
            programs["empty sums"] = trace_zeros((weights[0], d_memory))
        for size in body.packer.sizes:
            chunk, views, x = body.chunk(size), body.views(size), body.hidden(size)
            inputs = chunk.tree, next(iter(views.values())), x, memory
            saved = body.saved(size) if learning else {}
            programs[f"embed {size}"] = trace(partial(ops.embed, model), (*tables, chunk), (x, views))
            layer = partial(_forward, model, bool(saved))
            programs[f"layer {size}"] = trace(layer, (*weights, *inputs), (x, memory, saved), donated="memory")
            if learning:
                sums = weights[0], x, d_memory
                programs[f"layer backward {size}"] = trace(
                    partial(_backward, model), (*weights, inputs, saved, *sums), sums, ("grads", "d_x", "d_memory")
                )
                embed = partial(ops.embed_backward, model)
                programs[f"embed backward {size}"] = trace(embed, (tables[0], chunk, x), tables[0], donated="grads")
        return programs

    def __init__(self, network: Network, programs: Programs, learning: bool) -> None:
        model, params, base = network.body.model, network.params, network.base
        self.programs, self.learning = programs, learning
        self.tables = part(params, "embed_tokens"), part(base, "embed_tokens")
        self.weights = {name: (params[name], of_layer(base, name)) for name in model.layer_names}
        self.slides = dict(zip(model.layer_names, model.architecture.slides, strict=True))
        self.memory: dict[str, Memory] = {name: programs["empty memory"]() for name in self.weights}
        self.tape: list[tuple[str, View, Hidden, Saved]] = []
        self.grads: dict[str, Params] = {}
        self.d_memory: dict[str, Memory] = {}
        for name in self.weights if learning else ():
            self.grads[name], self.d_memory[name] = programs["empty sums"]()

    def forward(self, chunk: Chunk) -> Hidden:
        """The last layer's output."""
        self.tape = []
        # A program's results are allocated when it is queued, so the last chunk's activations must be gone first.
        jax.block_until_ready((self.memory, self.grads))
        x, views = self.programs[f"embed {chunk.size}"](*self.tables, chunk)
        layer = self.programs[f"layer {chunk.size}"]
        for name, weights in self.weights.items():
            view = views[self.slides[name]]
            y, self.memory[name], saved = layer(*weights, chunk.tree, view, x, self.memory[name])
            if self.learning:
                self.tape.append((name, view, x, saved))
            x = y
        return x

    def backward(self, chunk: Chunk, d_x: Hidden, d_table: Params) -> Params:
        """Adds the gradient of the chunk that last went `forward`. Returns that of the embedding, in `d_table`."""
        layer = self.programs[f"layer backward {chunk.size}"]
        while self.tape:
            name, view, x, saved = self.tape.pop()
            inputs = chunk.tree, view, x, self.memory[name]
            sums: Any = self.grads[name], d_x, self.d_memory[name]
            self.grads[name], d_x, self.d_memory[name] = layer(*self.weights[name], inputs, saved, *sums)
        return self.programs[f"embed backward {chunk.size}"](d_table, chunk, d_x)

    def finish(self) -> Params:
        """Each layer's gradient."""
        return self.grads
