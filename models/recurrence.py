"""The memory of a layer that holds a state: a pool of states, and spans of tokens that each lead from one to another.

The sampler and the update both use it. A state cannot be cut back to a prefix, so where texts branch, a span leaves
its result in a place of its own, and each branch reads that. In the update, each also hands a gradient back to it.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from models.architecture import Recurrent
from models.attention.kernel import NOWHERE
from models.backend import Backend
from models.delta_rule import Gates, State, advance
from models.sharding import abstract, spec
from models.stacks import put, take

EMPTY = -1
"""The source of a span that begins a text."""


class Spans(NamedTuple):
    """Span `i` takes the state at `source[i]` through `length[i]` tokens from `start[i]`, and puts it at `target[i]`.

    They run in order, so one may read what an earlier one wrote. A length of 0 is padding.
    """

    start: Int[Array, "... P"]
    length: Int[Array, "... P"]
    source: Int[Array, "... P"]
    target: Int[Array, "... P"]


def abstract_states(mesh: Mesh, r: Recurrent, rows: int, count: int) -> State:
    """The shapes of a pool of `count` states for each row of the mesh."""

    def of_all(*shape: int) -> Any:
        return abstract(mesh, (rows, count, r.key_heads, *shape), jnp.float32, "rows", None, "heads")

    return State(of_all(r.taps - 1, r.channels), of_all(r.group, r.key_size, r.value_size))


def tree_recurrence(
    mesh: Mesh, backend: Backend, spans: Spans, filters: Array, qkv: Array, gates: Gates, pool: State
) -> tuple[Float[Array, "B T H group value_size"], State]:
    """The update's `attend`. Each row of a chunk has its own spans and pool."""
    return _sharded(mesh, partial(_in_order, backend.span), spans, filters, qkv, gates, pool)


@partial(jax.jit, static_argnums=(0, 1))
def row_recurrence(
    mesh: Mesh,
    backend: Backend,
    states: Int[Array, "B 2"],
    positions: Int[Array, "B T"],
    filters: Array,
    qkv: Array,
    gates: Gates,
    pool: State,
) -> tuple[Float[Array, "B T H group value_size"], State]:
    """The sampler's `attend`. Each row is one span, whose source and target are its `states`. Position -1 pads."""
    (rows, tokens), replicas = positions.shape, len(pool.matrix)
    start = jnp.arange(rows) % (rows // replicas) * tokens
    columns = start, jnp.sum(positions >= 0, axis=1), *states.T
    spans = Spans(*(column.reshape(replicas, -1) for column in columns))
    qkv, gates = jax.tree.map(lambda x: x.reshape(replicas, -1, *x.shape[2:]), (qkv, gates))
    size = max(tokens, 2)  # XLA would turn the matmul of one token into a far slower loop.
    run = _together if backend.batched and tokens == 1 else partial(_in_order, size)
    out, pool = _sharded(mesh, run, spans, filters, qkv, gates, pool)
    return out.reshape(rows, tokens, *out.shape[2:]), pool


def _sharded(mesh: Mesh, run: Any, spans: Spans, filters: Array, qkv: Array, gates: Gates, pool: State) -> Any:
    """Maps `run` over the mesh. Each device has one row, and its share of the heads."""

    def device(filters: Array, *by_row: Any) -> Any:
        spans, text, pool = jax.tree.map(lambda x: x[0], by_row)
        return jax.tree.map(lambda x: x[None], run(spans, filters, text, pool))

    heads = spec("rows", None, "heads")
    inputs = spec("heads"), spec("rows"), heads, heads
    sharded = jax.shard_map(device, mesh=mesh, in_specs=inputs, out_specs=heads, check_vma=False)
    return sharded(filters, spans, (qkv, gates), pool)


def _all_heads(state: State, filters: Array, text: tuple, length: Array) -> tuple[Array, State]:
    """One span. `text` is its tokens' `qkv` and gates."""
    qkv, gates = text
    return jax.vmap(advance, in_axes=(0, 0, 1, 1, None), out_axes=(1, 0))(state, filters, qkv, gates, length)


def _together(spans: Spans, filters: Array, text: tuple, pool: State) -> tuple[Array, State]:
    """Spans of one token, none of which reads another's result."""
    states = jax.vmap(_read, in_axes=(None, 0))(pool, spans.source)
    text = jax.tree.map(lambda x: x[:, None], text)
    out, states = jax.vmap(_all_heads, in_axes=(0, None, 0, 0))(states, filters, text, spans.length)
    return out[:, 0], _scatter(pool, jnp.where(spans.length > 0, spans.target, NOWHERE), states)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _in_order(size: int, spans: Spans, filters: Array, text: tuple, pool: State) -> tuple[Array, State]:
    """Spans of up to `size` tokens, one after another."""
    return _sweep(size, spans, filters, text, pool, None)[:2]


def _sweep(size: int, spans: Spans, filters: Array, text: tuple, pool: State, tape: State | None) -> tuple:
    """The outputs and the new pool. A `tape` is filled with the state from which each span began."""
    (qkv, gates), (spans, count) = text, _real_first(spans)

    # A turn reads the next one's state. XLA would fuse a read of its own into the write, and so copy the whole pool.
    def step(n: Array, carry: tuple) -> tuple:
        state, out, pool, tape = carry
        tokens = _tokens(spans, n, size)
        new, after = _all_heads(state, filters, _gather(text, tokens), spans.length[n])
        pool = put(pool, spans.target[n], after)
        return _read(pool, spans.source[n + 1]), _scatter(out, tokens, new), pool, tape and put(tape, n, state)

    out = jnp.zeros((*gates.strength.shape, pool.matrix.shape[-1]), qkv.dtype)
    return jax.lax.fori_loop(0, count, step, (_read(pool, spans.source[0]), out, pool, tape))[1:]


def _forward(size: int, *inputs: Any) -> tuple[tuple[Array, State], tuple]:
    return _in_order(size, *inputs), inputs


def _backward(size: int, inputs: tuple, cotangents: tuple[Array, State]) -> tuple:
    """The spans from last to first, each computed again. JAX cannot itself reverse a loop whose length is data."""
    (spans, filters, text, pool), (d_out, d_pool) = inputs, cotangents
    tape = jax.tree.map(lambda whole: jnp.zeros((len(spans.start), *whole.shape[1:])), pool)
    *_, tape = _sweep(size, spans, filters, text, pool, tape)
    spans, count = _real_first(spans)

    def step(done: Array, totals: tuple) -> tuple:
        d_after, d_filters, d_text, d_pool = totals
        n = count - 1 - done
        tokens, source, target = _tokens(spans, n, size), spans.source[n], spans.target[n]
        _, pull = jax.vjp(partial(_all_heads, length=spans.length[n]), take(tape, n), filters, _gather(text, tokens))
        d_state, d_own, d_tokens = pull((_gather(d_out, tokens), d_after))
        d_pool = put(d_pool, target, jax.tree.map(jnp.zeros_like, d_state))  # The span replaced what was there.
        place = jnp.where(source == EMPTY, NOWHERE, source)
        d_pool = jax.tree.map(lambda total, more: total.at[place].add(more, mode="drop"), d_pool, d_state)
        return take(d_pool, spans.target[n - 1]), d_filters + d_own, _scatter(d_text, tokens, d_tokens), d_pool

    start = take(d_pool, spans.target[count - 1]), *jax.tree.map(jnp.zeros_like, (filters, text)), d_pool
    return None, *jax.lax.fori_loop(0, count, step, start)[1:]


_in_order.defvjp(_forward, _backward)


def _real_first(spans: Spans) -> tuple[Spans, Array]:
    """The spans with all padding at the end, and how many come before it."""
    order = jnp.argsort(spans.length == 0, stable=True)
    return Spans(*(column[order] for column in spans)), jnp.sum(spans.length > 0)


def _read(pool: State, place: Array) -> State:
    return jax.tree.map(lambda whole: jnp.where(place == EMPTY, 0, whole[place]), pool)


def _tokens(spans: Spans, n: Array, size: int) -> Int[Array, "size"]:
    """The places of a span's tokens. Its spare ones are out of bounds, so they read 0 and write nothing."""
    offsets = jnp.arange(size)
    return jnp.where(offsets < spans.length[n], spans.start[n] + offsets, NOWHERE)


def _gather(arrays: Any, places: Array) -> Any:
    return jax.tree.map(lambda whole: jnp.take(whole, places, axis=0, fill_value=0), arrays)


def _scatter(arrays: Any, places: Array, rows: Any) -> Any:
    return jax.tree.map(lambda whole, new: whole.at[places].set(new, mode="drop"), arrays, rows)
