"""The device side of sampling: pure functions that `prefill`, `decode` from and `copy` the pages of a KV cache.

Each runs on all the replicas at once. The B rows of a batch are divided evenly among them.
"""

from functools import partial

import flax.struct
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, UInt32

from models.attention.paged import Pool, paged_attention
from models.head import logits
from models.sharding import constrain, shards, spec
from models.transformer import Params, Transformer
from sampling.decoding.distribution import Distribution, choose
from sampling.decoding.stops import STOPPED


@flax.struct.dataclass
class Pieces:
    """Text to prefill. A long text is several pieces with one table of pages; position -1 pads."""

    table: Int[Array, "B N"]
    tokens: Int[Array, "B T"]
    position: Int[Array, "B T"]


@flax.struct.dataclass
class Slots:
    """The rows that decode together.

    Attributes:
        table: Each row's pages.
        token: Its newest token, at `position`, whose keys and values are not in the cache yet.
        index: How many policy tokens its episode has, which with `key` fixes the next one's randomness.
        room: How many tokens it may sample; 0 in an empty slot.
        state: Its state in its replica's stop table.
        script: Tokens to emit in place of sampled ones, or -1.
    """

    table: Int[Array, "B N"]
    token: Int[Array, "B"]
    position: Int[Array, "B"]
    key: UInt32[Array, "B 2"]
    index: Int[Array, "B"]
    room: Int[Array, "B"]
    state: Int[Array, "B"]
    script: Int[Array, "B steps"]


@flax.struct.dataclass
class Decoded:
    """The first `count` tokens of each slot are new, and leave it in `state`."""

    tokens: Int[Array, "B steps"]
    logp: Float[Array, "B steps"]
    entropy: Float[Array, "B steps"]
    count: Int[Array, "B"]
    state: Int[Array, "B"]


def _run(model: Transformer, weights: Params, pool: Pool, pieces: Pieces) -> tuple[Array, Pool]:
    """The last layer's output. The pool holds all the pages of layer 0, then those of layer 1, and so on."""
    a, position = model.architecture, pieces.position
    pages, scan = pool[0].shape[2] // a.layers, model.backend.scan
    real = position >= 0 if a.experts else None
    views = {slides: (model.rotation(position, slides), model.oldest(position, slides)) for slides in set(a.slides)}
    # The loop would copy all of a layer's experts out of their stack, so they stay in it, and are read by `index`.
    stacked = {"experts": weights["layers"]["experts"]} if scan and a.experts else {}

    def layer(carry: tuple[Array, Pool], inputs: tuple[Array, Params]) -> tuple[tuple[Array, Pool], None]:
        (x, pool), (index, own) = carry, inputs
        rotation, oldest = model.of_layer(views, index)
        tables = pieces.table + index * pages
        attend = partial(paged_attention, model.mesh, model.backend, tables, position, oldest=oldest)
        place = index if stacked else 0
        return model.layer(own | stacked, x, rotation, attend, pool, real=real, index=place), None

    carry = model.embed(weights, pieces.tokens), pool
    if scan:
        sliced = {name: stack for name, stack in weights["layers"].items() if name not in stacked}
        return jax.lax.scan(layer, carry, (jnp.arange(a.layers), sliced))[0]
    for index, own in enumerate(weights["layers"]):
        carry, _ = layer(carry, (jnp.int32(index), own))
    return carry


def prefill(model: Transformer, weights: Params, pool: Pool, pieces: Pieces) -> Pool:
    """Writes the keys and values of some text."""
    return _run(model, weights, pool, pieces)[1]


def copy(model: Transformer, pool: Pool, pairs: Int[Array, "B 2"]) -> Pool:
    """Copies the first page of each pair to the second, in every layer, in order. Pairs of -1 pad the end."""

    def replica(pool: Pool, pairs: Array) -> Pool:
        def one(index: Array, halves: list[Array]) -> list[Array]:
            source, target = pairs[index]
            pages = [jax.lax.dynamic_slice_in_dim(half, source, 1, 1) for half in halves]
            # The barrier ends the reads before the writes begin, so that XLA updates the pool in place.
            halves, pages = jax.lax.optimization_barrier((halves, pages))
            return [jax.lax.dynamic_update_slice_in_dim(*both, target, 1) for both in zip(halves, pages, strict=True)]

        by_layer = [half.reshape(half.shape[1] * model.architecture.layers, -1, *half.shape[3:]) for half in pool]
        copied = jax.lax.fori_loop(0, jnp.sum(pairs[:, 0] >= 0), one, by_layer)
        return tuple(half.reshape(pool[0].shape) for half in copied)

    pages = spec("rows", "heads")
    inputs = pages, spec("rows")
    return jax.shard_map(replica, mesh=model.mesh, in_specs=inputs, out_specs=pages, check_vma=False)(pool, pairs)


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
        x, pool = _run(model, weights, pool, Pieces(slots.table, token[:, None], position[:, None]))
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
        )
        return n + 1, token, pool, out

    def unfinished(carry: tuple) -> Array:
        return (carry[0] < slots.script.shape[1]) & (live(carry[3]).sum() >= least)

    zeros = jnp.zeros(slots.script.shape)
    empty = Decoded(zeros.astype(jnp.int32), zeros, zeros, jnp.zeros_like(slots.room), slots.state)
    return jax.lax.while_loop(unfinished, step, (0, slots.token, pool, empty))[2:]
