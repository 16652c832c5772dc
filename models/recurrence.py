"""The memory of a layer that holds a state: a pool of states, and spans of tokens that each lead from one to another.

The sampler and the update both use it. A state cannot be cut back to a prefix, so where texts branch, a span leaves
its result in a place of its own, and each branch reads that. In the update, each also hands a gradient back to it.
"""

from collections.abc import Callable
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
from models.modules import Keep
from models.sharding import abstract, shards, spec
from models.stacks import put, take

EMPTY = -1
"""The source of a span that begins a text."""
Output = Float[Array, "B T H group value_size"]


class Spans(NamedTuple):
    """Span `i` takes the state at `source[i]` through `length[i]` tokens from `start[i]`, and puts it at `target[i]`.

    They run in order, so one may read what an earlier one wrote. A length of 0 is padding.
    """

    start: Int[Array, "... P"]
    length: Int[Array, "... P"]
    source: Int[Array, "... P"]
    target: Int[Array, "... P"]


def abstract_states(mesh: Mesh, r: Recurrent, count: int) -> State:
    """The shapes of a pool with `count` states for each row of the mesh, one row's after another's.

    It has no axis for the rows, nor for a key head's group. Around an axis of size 1, XLA copies the whole pool.
    """

    def of_all(*shape: int) -> Any:
        return abstract(mesh, (shards(mesh, "rows") * count, *shape), jnp.float32, "rows", "heads")

    return State(of_all(r.key_heads, r.taps - 1, r.channels), of_all(r.value_heads, r.key_size, r.value_size))


def tree_recurrence(
    mesh: Mesh, backend: Backend, spans: Spans, keep: Keep, filters: Array, qkv: Array, gates: Gates, pool: State
) -> tuple[Output, State]:
    """The update's `attend`. Each row of a chunk has its own spans and pool.

    The results of the forward pass go through `keep`, which lets a backward pass use them.
    """
    inputs = spans, filters, (qkv, gates), pool
    out, written, tape = _sharded(mesh, partial(_in_order, backend.span, taped=True), *jax.lax.stop_gradient(inputs))
    results = jax.lax.stop_gradient((keep("recalled", out), written, keep("tape", tape)))
    return _sharded(mesh, partial(_with_gradient, backend.span), *inputs, *results)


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
) -> tuple[Output, State]:
    """The sampler's `attend`. Each row is one span, whose source and target are its `states`. Position -1 pads."""
    (rows, tokens), replicas = positions.shape, shards(mesh, "rows")
    start = jnp.arange(rows) % (rows // replicas) * tokens
    spans = Spans(start, jnp.sum(positions >= 0, axis=1), *states.T)
    size = max(tokens, 2)  # On a CPU, XLA would turn the matmul of one token into a far slower loop.
    run = _together if backend.batched and tokens == 1 else partial(_in_order, size, taped=False)
    return _sharded(mesh, run, spans, filters, (qkv, gates), pool)[:2]


def _sharded(mesh: Mesh, run: Callable, spans: Spans, filters: Array, text: tuple, pool: State, *results: Any) -> Any:
    """Gives `run` a device's heads, with all its rows as one text. It returns an output, a pool and perhaps a tape."""

    def as_one(x: Array) -> Array:
        return x.reshape(-1, *x.shape[2:])

    def device(spans: Spans, filters: Array, text: tuple, pool: State, *results: Any) -> tuple:
        known = (as_one(results[0]), *results[1:]) if results else ()
        out, *states = run(jax.tree.map(jnp.ravel, spans), filters, jax.tree.map(as_one, text), pool, *known)
        return out.reshape(*text[0].shape[:2], *out.shape[1:]), states

    by_token, by_state = spec("rows", None, "heads"), spec("rows", "heads")
    inputs = spec("rows"), spec("heads"), by_token, by_state, *[by_token, by_state, by_state][: len(results)]
    sharded = jax.shard_map(device, mesh=mesh, in_specs=inputs, out_specs=(by_token, by_state), check_vma=False)
    out, states = sharded(spans, filters, text, pool, *results)
    return out, *states


def _together(spans: Spans, filters: Array, text: tuple, pool: State) -> tuple[Array, State]:
    """Spans of one token, none of which reads another's result."""
    states = jax.vmap(_read, in_axes=(None, 0))(pool, spans.source)
    text = jax.tree.map(lambda x: x[:, None], text)
    out, states = jax.vmap(advance, in_axes=(0, None, 0, 0))(states, filters, text, spans.length)
    return out[:, 0], _scatter(pool, jnp.where(spans.length > 0, spans.target, NOWHERE), states)


def _in_order(size: int, spans: Spans, filters: Array, text: tuple, pool: State, taped: bool) -> tuple:
    """The outputs of spans of up to `size` tokens, the new pool, and if `taped` the state from which each began."""
    (qkv, gates), (spans, count) = text, _real_first(spans)

    # A turn reads the next one's state. XLA would fuse a read of its own into the write, and so copy the whole pool.
    def step(n: Array, carry: tuple) -> tuple:
        state, out, pool, tape = carry
        tokens = _tokens(spans, n, size)
        new, after = advance(state, filters, _gather(text, tokens), spans.length[n])
        pool = put(pool, spans.target[n], after)
        return _read(pool, spans.source[n + 1]), _scatter(out, tokens, new), pool, tape and put(tape, n, state)

    out = jnp.zeros((*gates.strength.shape, pool.matrix.shape[-1]), qkv.dtype)
    tape = jax.tree.map(lambda whole: jnp.zeros((len(spans.start), *whole.shape[1:])), pool) if taped else None
    return jax.lax.fori_loop(0, count, step, (_read(pool, spans.source[0]), out, pool, tape))[1:]


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _with_gradient(
    size: int, spans: Spans, filters: Array, text: tuple, pool: State, out: Array, written: State, tape: State
) -> tuple[Array, State]:
    """The results of `_in_order`, as a function of its inputs."""
    return out, written


def _forward(size: int, *inputs: Any) -> tuple[tuple[Array, State], tuple]:
    spans, filters, text, _, out, written, tape = inputs
    return (out, written), (spans, filters, text, tape)


def _backward(size: int, saved: tuple, cotangents: tuple[Array, State]) -> tuple:
    """The spans from last to first, each computed again. JAX cannot itself reverse a loop whose length is data."""
    (spans, filters, text, tape), (d_out, d_pool) = saved, cotangents
    spans, count = _real_first(spans)

    def step(done: Array, totals: tuple) -> tuple:
        d_after, d_filters, d_text, d_pool = totals
        n = count - 1 - done
        tokens, source, target = _tokens(spans, n, size), spans.source[n], spans.target[n]
        _, pull = jax.vjp(partial(advance, length=spans.length[n]), take(tape, n), filters, _gather(text, tokens))
        d_state, d_own, d_tokens = pull((_gather(d_out, tokens), d_after))
        d_pool = put(d_pool, target, jax.tree.map(jnp.zeros_like, d_state))  # The span replaced what was there.
        place = jnp.where(source == EMPTY, NOWHERE, source)
        d_pool = jax.tree.map(lambda total, more: total.at[place].add(more, mode="drop"), d_pool, d_state)
        return take(d_pool, spans.target[n - 1]), d_filters + d_own, _scatter(d_text, tokens, d_tokens), d_pool

    start = take(d_pool, spans.target[count - 1]), *jax.tree.map(jnp.zeros_like, (filters, text)), d_pool
    return None, *jax.lax.fori_loop(0, count, step, start)[1:], None, None, None


_with_gradient.defvjp(_forward, _backward)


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
