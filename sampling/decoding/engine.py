"""The device side of sampling: pure functions that `prefill`, `decode` from and `copy` the pages of a cache.

Each runs on all the replicas at once. The B rows of a batch are divided evenly among them.
"""

from functools import partial
from typing import Any

import flax.struct
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, UInt32

from models import stacks
from models.architecture import ATTENTION, STATE
from models.attention.paged import paged_attention
from models.experts import Routing
from models.head import logits
from models.recurrence import row_recurrence
from models.sharding import constrain, shards, spec
from models.transformer import Params, Transformer
from sampling.decoding.distribution import Distribution, choose
from sampling.decoding.stops import STOPPED

Pool = dict[str, Any]
"""By kind of layer, its pages or its states: all those of the first such layer, then those of the second, and so on."""
Routes = Int[Array, "B T layers active"]
"""The experts that each token went to. A model that has none gives None."""


@flax.struct.dataclass
class Pieces:
    """Text to prefill. A long text is several pieces with one table of pages; position -1 pads.

    A piece takes the state in the first of its `states` to the second, after all the pieces before it.
    """

    table: Int[Array, "B N"]
    states: Int[Array, "B 2"]
    tokens: Int[Array, "B T"]
    position: Int[Array, "B T"]


@flax.struct.dataclass
class Slots:
    """The rows that decode together.

    Attributes:
        table: Each row's pages.
        states: Where its recurrent state is, and where that goes from its first step on.
        token: Its newest token, at `position`, whose keys and values are not in the cache yet.
        index: How many policy tokens its episode has, which with `key` fixes the next one's randomness.
        room: How many tokens it may sample; 0 in an empty slot.
        state: Its state in its replica's stop table.
        script: Tokens to emit in place of sampled ones, or -1.
    """

    table: Int[Array, "B N"]
    states: Int[Array, "B 2"]
    token: Int[Array, "B"]
    position: Int[Array, "B"]
    key: UInt32[Array, "B 2"]
    index: Int[Array, "B"]
    room: Int[Array, "B"]
    state: Int[Array, "B"]
    script: Int[Array, "B steps"]


@flax.struct.dataclass
class Decoded:
    """The first `count` tokens of each slot are new, and leave it in `state`. `routes` are each step's input's."""

    tokens: Int[Array, "B steps"]
    logp: Float[Array, "B steps"]
    entropy: Float[Array, "B steps"]
    count: Int[Array, "B"]
    state: Int[Array, "B"]
    routes: Routes | None


def _no_routes(model: Transformer, shape: tuple[int, ...]) -> Routes | None:
    a = model.architecture
    return jnp.zeros((*shape, a.layers, a.experts.active), jnp.int16) if a.experts else None


def _run(model: Transformer, weights: Params, pool: Pool, pieces: Pieces) -> tuple[Array, Pool, Routes | None]:
    """The last layer's output, the new pool, and the routes."""
    a, position = model.architecture, pieces.position
    views = {slides: (model.rotation(position, slides), model.oldest(position, slides)) for slides in set(a.slides)}

    def layer(kind: str, index: Array, place: Array, own: Params, routing: Routing, carry: tuple) -> tuple:
        x, pool, routes = carry
        rotation, oldest = model.of_layer(views, index)
        if kind == STATE:
            first = place * (len(pool[kind].matrix) // shards(model.mesh, "rows") // a.counts[kind])
            states = jnp.where(pieces.states < 0, pieces.states, pieces.states + first)
            attend = partial(row_recurrence, model.mesh, model.backend, states, position)
        else:
            tables = pieces.table + place * (pool[kind][0].shape[2] // a.counts[kind])
            attend = partial(paged_attention, model.mesh, model.backend, tables, position, oldest=oldest)
        x, memory, choices = model.layer(kind, own, x, rotation, attend, pool[kind], routing=routing)
        if choices is not None:
            routes = routes.at[:, :, index].set(choices.astype(routes.dtype))
        return x, pool | {kind: memory}, routes

    def stacked_layer(kind: str, index: Array, place: Array, carry: tuple) -> tuple:
        # Taking a layer's experts out of their stack would copy them all, so they are read where they are.
        stack = weights["layers"][kind]
        own = {name: whole if name == "experts" else stacks.take(whole, place) for name, whole in stack.items()}
        return layer(kind, index, place, own, Routing(position >= 0, layer=place), carry)

    carry = model.embed(weights, pieces.tokens), pool, _no_routes(model, position.shape)
    if model.backend.scan_sampler:
        return stacks.loop(a, stacked_layer, carry, reverse=False)
    for index, (kind, place, own) in enumerate(zip(a.kinds, a.places, weights["layers"], strict=True)):
        carry = layer(kind, jnp.int32(index), jnp.int32(place), own, Routing(position >= 0), carry)
    return carry


def prefill(model: Transformer, weights: Params, pool: Pool, pieces: Pieces) -> tuple[Pool, Routes | None]:
    """Brings some text into the cache."""
    return _run(model, weights, pool, pieces)[1:]


def copy(model: Transformer, pool: Pool, pairs: Int[Array, "B 2"]) -> Pool:
    """Copies the first page of each pair to the second, in every layer, in order. Pairs of -1 pad the end."""
    layers = model.architecture.counts[ATTENTION]

    def replica(pool: tuple, pairs: Array) -> tuple:
        def one(index: Array, halves: list[Array]) -> list[Array]:
            source, target = pairs[index]
            pages = [jax.lax.dynamic_slice_in_dim(half, source, 1, 1) for half in halves]
            # The barrier ends the reads before the writes begin, so that XLA updates the pool in place.
            halves, pages = jax.lax.optimization_barrier((halves, pages))
            return [jax.lax.dynamic_update_slice_in_dim(*both, target, 1) for both in zip(halves, pages, strict=True)]

        by_layer = [half.reshape(half.shape[1] * layers, -1, *half.shape[3:]) for half in pool]
        copied = jax.lax.fori_loop(0, jnp.sum(pairs[:, 0] >= 0), one, by_layer)
        return tuple(half.reshape(pool[0].shape) for half in copied)

    pages = spec("rows", "heads")
    inputs = pages, spec("rows")
    sharded = jax.shard_map(replica, mesh=model.mesh, in_specs=inputs, out_specs=pages, check_vma=False)
    return pool | {ATTENTION: sharded(pool[ATTENTION], pairs)}


def decode(
    model: Transformer, weights: Params, pool: Pool, slots: Slots, stops: Array, how: Distribution
) -> tuple[Pool, Decoded]:
    """Samples until the chunk is full, or a quarter of the rows have stopped or used their room.

    Returning then gives the next prefill enough to fill its batch. `stops` has a table for each replica.
    """
    replicas, least = shards(model.mesh, "rows"), 3 * jnp.sum(slots.room > 0) // 4 + 1

    def live(out: Decoded) -> Array:
        return (out.count < slots.room) & (out.state != STOPPED)

    def next_state(state: Array, token: Array) -> Array:
        found = jax.vmap(lambda table, *at: table[at])(stops, state.reshape(replicas, -1), token.reshape(replicas, -1))
        return found.ravel()

    def step(carry: tuple) -> tuple:
        n, token, pool, out = carry
        going = live(out)
        position = jnp.where(going, slots.position + n, -1)
        states = jnp.where(n == 0, slots.states, slots.states[:, 1:])
        x, pool, routes = _run(model, weights, pool, Pieces(slots.table, states, token[:, None], position[:, None]))
        temperature = jnp.where(how.temperature > 0, how.temperature, 1)
        scores = logits(weights[model.head_name], model.norm(weights, x[:, 0]), temperature, model.known)
        scores = constrain(model.mesh, constrain(model.mesh, scores, "rows", "vocabulary"), "rows")
        # A flat array fixes the layout. Otherwise XLA transposes the scores once for each reader.
        logp = jax.nn.log_softmax(jax.lax.optimization_barrier(scores.ravel()).reshape(scores.shape))
        keys = jax.vmap(jax.random.fold_in)(jax.random.wrap_key_data(slots.key, impl="threefry2x32"), slots.index + n)
        token = jnp.where(slots.script[:, n] < 0, choose(keys, logp, how), slots.script[:, n])
        out = Decoded(
            tokens=out.tokens.at[:, n].set(token),
            logp=out.logp.at[:, n].set(jnp.take_along_axis(logp, token[:, None], 1)[:, 0]),
            entropy=out.entropy.at[:, n].set(-jnp.sum(jnp.exp(logp) * logp, axis=1)),
            count=out.count + going,
            state=jnp.where(going, next_state(out.state, token), out.state),
            routes=jax.tree.map(lambda so_far, new: so_far.at[:, n].set(new[:, 0]), out.routes, routes),
        )
        return n + 1, token, pool, out

    def unfinished(carry: tuple) -> Array:
        return (carry[0] < slots.script.shape[1]) & (live(carry[3]).sum() >= least)

    zeros = jnp.zeros(slots.script.shape)
    routes = _no_routes(model, zeros.shape)
    empty = Decoded(zeros.astype(jnp.int32), zeros, zeros, jnp.zeros_like(slots.room), slots.state, routes)
    return jax.lax.while_loop(unfinished, step, (0, slots.token, pool, empty))[2:]
