"""An accelerator's way through the layers: one program loops over them all, and the host only queues chunks.

A pass begins by stacking the layers' weights in the compute type. All that it holds is allocated then, and is handed
from program to program, so queueing further chunks takes no further memory.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array

from models.attention.tree import Memory
from models.programs import Programs, Traces, trace, trace_zeros
from models.sharding import gathered, shardings, shards, stacked
from models.transformer import Params, Transformer, abstract_params
from rl.update import ops
from rl.update.body import Body, of_layer, part
from rl.update.network import Network
from rl.update.ops import Hidden, Saved
from rl.update.packing import Chunk

Carry = TypeVar("Carry")
Tape = tuple[Hidden, Saved]
"""Each layer's input and what it saved. A pass that only runs forward has None."""


class Stack(NamedTuple):
    """The `weights` that the layers compute with, and any `adapters` that they were merged from."""

    weights: Params
    adapters: Params | None


class Sums(NamedTuple):
    """The gradients of the layers' `params` and of their memory."""

    grads: Params
    d_memory: Memory


def _get(stack: Any, index: Array) -> Any:
    return jax.tree.map(lambda whole: jax.lax.dynamic_index_in_dim(whole, index, keepdims=False), stack)


def _set(stack: Any, index: Array, layer: Any) -> Any:
    return jax.tree.map(lambda whole, one: jax.lax.dynamic_update_index_in_dim(whole, one, index, 0), stack, layer)


def _load(model: Transformer, stack: Stack, index: Array, params: Params, base: Params | None) -> Stack:
    return _set(stack, index, Stack(ops.layer_weights(model, params, base), None if base is None else params))


def _loop(
    model: Transformer, weights: Params, order: Array, step: Callable[[Array, Params, Carry], Carry], start: Carry
) -> Carry:
    """Folds `step(index, a layer's whole weights, carry)` over the layers in some order.

    Each turn gathers the next turn's weights, which nothing in it needs, so they travel while it computes.
    """
    if shards(model.mesh, "width") == 1:
        return jax.lax.scan(lambda carry, index: (step(index, _get(weights, index), carry), None), start, order)[0]
    whole = jax.tree.map(gathered, shardings(abstract_params(model)["layers_0"]))

    def gather(index: Array) -> Params:
        return jax.lax.with_sharding_constraint(_get(weights, index), whole)

    def turn(carry: tuple[Params, Carry], indices: tuple[Array, Array]) -> tuple[tuple[Params, Carry], None]:
        (current, inner), (index, following) = carry, indices
        return (gather(following), step(index, current, inner)), None

    return jax.lax.scan(turn, (gather(order[0]), start), (order, jnp.roll(order, -1)))[0][1]


def _forward(
    model: Transformer, tables: tuple, weights: Params, chunk: Chunk, memory: Memory, tape: Tape | None
) -> tuple[Hidden, Memory, Tape | None]:
    params, base = tables
    x, views = ops.embed(model, params, base, chunk)

    def layer(index: Array, own: Params, carry: tuple) -> tuple:
        x, memory, tape = carry
        view = model.of_layer(views, index)
        y, written, saved = ops.layer(model, own, chunk.tree, view, x, _get(memory, index))
        if tape is not None:
            tape = _set(tape, index, (x, {} if model.remat else saved))
        return y, _set(memory, index, written), tape

    return _loop(model, weights, jnp.arange(model.architecture.layers), layer, (x, memory, tape))


def _backward(
    model: Transformer, stack: Stack, chunk: Chunk, memory: Memory, tape: Tape, d_x: Hidden, sums: Sums, d_table: Params
) -> tuple[Sums, Params]:
    views = ops.views(model, chunk)

    def layer(index: Array, own: Params, carry: tuple[Hidden, Sums]) -> tuple[Hidden, Sums]:
        d_x, sums = carry
        (x, saved), (grads, d_memory) = _get(tape, index), _get(sums, index)
        inputs = chunk.tree, model.of_layer(views, index), x, _get(memory, index)
        d_weights, d_x, d_memory = ops.layer_backward(model, own, *inputs, saved, d_x, d_memory)
        d_params = ops.params_gradient(model, _get(stack.adapters, index), d_weights)
        return d_x, _set(sums, index, Sums(jax.tree.map(jnp.add, grads, d_params), d_memory))

    d_x, sums = _loop(model, stack.weights, jnp.arange(model.architecture.layers)[::-1], layer, (d_x, sums))
    return sums, ops.embed_backward(model, d_table, chunk, d_x)


class Scanned:
    """One pass's weights and memory, each as one stack. A pass that is `learning` also sums their gradients."""

    @staticmethod
    def shapes(body: Body, learning: bool) -> tuple[Stack, Memory, dict[int, Tape], Sums | None]:
        """What it holds. There is a tape for each size of chunk."""
        model, params = body.model, body.params["layers_0"]
        stack = Stack(abstract_params(model, model.dtype)["layers_0"], params if body.lora_rank else None)
        tapes = {size: (body.hidden(size), body.saved(size)) for size in body.packer.sizes} if learning else {}
        sums = Sums(params, body.memory(jnp.float32)) if learning else None
        return stacked((stack, body.memory(model.dtype), tapes, sums), model.architecture.layers)

    @staticmethod
    def trace(body: Body, learning: bool) -> Traces:
        """Its programs."""
        model, params = body.model, body.params["layers_0"]
        stack, memory, tapes, sums = held = Scanned.shapes(body, learning)
        tables = part(body.params, "embed_tokens"), part(body.base, "embed_tokens")
        loading = stack, 0, params, of_layer(body.base, "layers_0")
        programs = {
            "empty stacks": trace_zeros(held),
            "load layer": trace(partial(_load, model), loading, stack, "stack"),
        }
        for size in body.packer.sizes:
            chunk, x, tape = body.chunk(size), body.hidden(size), tapes.get(size)
            inputs: tuple = tables, stack.weights, chunk, memory, tape
            programs[f"layers {size}"] = trace(partial(_forward, model), inputs, (x, memory, tape), ("memory", "tape"))
            if sums:
                inputs, outputs = (stack, chunk, memory, tape, x, sums, tables[0]), (sums, tables[0])
                backward = partial(_backward, model)
                programs[f"layers backward {size}"] = trace(backward, inputs, outputs, ("sums", "d_table"))
        if sums:
            programs["unload layer"] = trace(_get, (sums.grads, 0), params)
        return programs

    def __init__(self, network: Network, programs: Programs, learning: bool) -> None:
        params, base = network.params, network.base
        self.programs, self.names = programs, network.body.model.layer_names
        self.tables = part(params, "embed_tokens"), part(base, "embed_tokens")
        self.stack, self.memory, self.tapes, self.sums = programs["empty stacks"]()
        for index, name in enumerate(self.names):
            self.stack = programs["load layer"](self.stack, index, params[name], of_layer(base, name))

    def forward(self, chunk: Chunk) -> Hidden:
        """The last layer's output."""
        inputs = self.tables, self.stack.weights, chunk, self.memory, self.tapes.get(chunk.size)
        x, self.memory, self.tapes[chunk.size] = self.programs[f"layers {chunk.size}"](*inputs)
        return x

    def backward(self, chunk: Chunk, d_x: Hidden, d_table: Params) -> Params:
        """Adds the gradient of the chunk that last went `forward`. Returns that of the embedding, in `d_table`."""
        inputs = self.stack, chunk, self.memory, self.tapes[chunk.size], d_x, self.sums, d_table
        self.sums, d_table = self.programs[f"layers backward {chunk.size}"](*inputs)
        return d_table

    def finish(self) -> Params:
        """Each layer's gradient."""
        stack = self.sums.grads
        del self.stack, self.memory, self.tapes, self.sums  # This makes room for the copies.
        return {name: self.programs["unload layer"](stack, index) for index, name in enumerate(self.names)}
