"""The engine's programs for the devices: the pure functions `prefill`, `decode` and `copy`, on a paged KV cache.

A replica is one tensor-parallel copy of the model, with its own cache. Each function runs on all the replicas at once,
and the B rows of a batch are divided evenly among them.
"""

from functools import partial
from typing import Any

import flax.struct
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, UInt32

from models import stacks
from models.architecture import ATTENTION, STATE
from models.attention.kernel import NOWHERE
from models.attention.paged import paged_attention
from models.delta_net.layer import row_recurrence
from models.experts import Choices, Routing
from models.head import project
from models.sharding import constrain, shards, spec
from models.transformer import Params, Transformer
from sampling.engine.next_token import STOPPED, TOP, SamplingParams, sample, top_logprobs
from sampling.engine.sketch import SKETCH, token_sketches

Pool = dict[str, list[Any]]
"""The cache: for each kind of layer, a list with each such layer's pages of keys and values, or its recurrent states.

If the sampler scans over the layers, the list has one entry, in which the layers' pages or states are concatenated.
"""
Routes = Int[Array, "B T layers active"]
"""The experts that each token was routed to. A model with no experts has None instead."""
COPIES = 16
"""The pages that an accelerator copies at once."""


@flax.struct.dataclass
class ForwardBatch:
    """Holds the input of a forward pass. In a prefill, a long prompt takes several rows with the same page table.

    Attributes:
        page_table: The pages of each row's sequence.
        state_indices: The recurrent state that each row reads, and the one that it writes, as if the rows ran in order.
            A model with no such states ignores them.
        tokens: The token ids.
        position: Each token's position in its sequence, or -1 for padding.
    """

    page_table: Int[Array, "B N"]
    state_indices: Int[Array, "B 2"]
    tokens: Int[Array, "B T"]
    position: Int[Array, "B T"]


@flax.struct.dataclass
class DecodeBatch:
    """Holds the sequences that decode together, one in each row.

    Attributes:
        page_table: Each row's pages, including those for the tokens that it will sample.
        state_indices: The recurrent state that its first step reads, and the one that it uses from then on.
        token: Its newest token, whose key and value are not in the cache yet.
        position: That token's position.
        key: Its episode's random key.
        num_sampled: How many tokens its episode has sampled. With `key`, this fixes the next token's randomness.
        max_tokens: How many tokens it may sample in this call, or 0 in an empty row.
        stop_state: Its state in the automaton of `stop_table`.
        scripted: For each step, a token to emit in place of the sampled one, or -1.
    """

    page_table: Int[Array, "B N"]
    state_indices: Int[Array, "B 2"]
    token: Int[Array, "B"]
    position: Int[Array, "B"]
    key: UInt32[Array, "B 2"]
    num_sampled: Int[Array, "B"]
    max_tokens: Int[Array, "B"]
    stop_state: Int[Array, "B"]
    scripted: Int[Array, "B steps"]


@flax.struct.dataclass
class DecodeOutput:
    """Holds what `decode` sampled. Only the first `count` steps of each row are valid.

    Attributes:
        tokens: The sampled ids.
        logp: Their log-probs at the sampling temperature, before any top-k or top-p.
        entropy: The entropy of the same distribution.
        count: How many tokens each row sampled.
        stop_state: Each row's state in the stop automaton afterwards, which is `STOPPED` if its turn has ended.
        sketch: The sum of the `token_sketches` of each row's tokens.
        routes: The experts of each step's input token, in a mixture of experts.
        top: The ids and log-probs of each step's `TOP` likeliest tokens, if they were asked for.
    """

    tokens: Int[Array, "B steps"]
    logp: Float[Array, "B steps"]
    entropy: Float[Array, "B steps"]
    count: Int[Array, "B"]
    stop_state: Int[Array, "B"]
    sketch: Float[Array, "B D"]
    routes: Routes | None
    top: tuple[Int[Array, "B steps K"], Float[Array, "B steps K"]] | None


def _empty_routes(model: Transformer, shape: tuple[int, ...]) -> Routes | None:
    """Returns zeros [*shape, layers, active] to collect routes in, or None if the model has no experts."""
    a = model.architecture
    return jnp.zeros((*shape, a.layers, a.experts.active), jnp.int16) if a.experts else None


@partial(jax.jit, static_argnums=(0, 1))
def _layer(
    model: Transformer, kind: str, own: Params, x: Array, memory: Any, batch: ForwardBatch, view: tuple, nth: Any
) -> tuple[Array, Any, Choices | None]:
    """Runs one layer on a batch, reading and writing its cache `memory`. It is traced once for each kind of layer.

    Args:
        own: The layer's weights.
        view: The RoPE rotation of the batch's positions, and the start of each token's sliding window.
        nth: The layer's index among those of its kind, if `memory` holds the caches of them all, and else None.

    Returns:
        The output [B, T, W], the new memory, and the experts that the router chose or None.
    """
    (rotation, window_start), position, count = view, batch.position, model.architecture.counts[kind]
    if kind == STATE:
        first = 0 if nth is None else nth * (len(memory.matrix) // shards(model.mesh, "rows") // count)
        states = jnp.where(batch.state_indices < 0, batch.state_indices, batch.state_indices + first)
        attend = partial(row_recurrence, model.mesh, model.backend, states, position)
    else:
        tables = batch.page_table if nth is None else batch.page_table + nth * (memory[0].shape[2] // count)
        attend = partial(paged_attention, model.mesh, model.backend, tables, position, window_start=window_start)
    routing = Routing(position >= 0, layer=0 if nth is None else nth)
    return model.layer(kind, own, x, rotation, attend, memory, routing=routing)


def _forward(model: Transformer, weights: Params, pool: Pool, batch: ForwardBatch) -> tuple[Array, Pool, Routes | None]:
    """Runs all the layers on a batch. Returns the last layer's output [B, T, W], the new cache, and any routes."""
    a, position = model.architecture, batch.position
    views = {s: (model.rotation(position, s), model.window_start(position, s)) for s in set(a.slides)}
    x = model.embed(weights, batch.tokens)

    def stacked_layer(kind: str, index: Array, nth: Array, carry: tuple) -> tuple:
        (x, pool, routes), stack = carry, weights["layers"][kind]
        # Slicing a layer's experts out of their stack would copy them all, so they are read in place.
        own = {name: whole if name == "experts" else stacks.take(whole, nth) for name, whole in stack.items()}
        view = model.select_by_window(views, index)
        x, memory, choices = _layer(model, kind, own, x, pool[kind][0], batch, view, nth)
        if choices is not None:
            routes = routes.at[:, :, index].set(choices.astype(routes.dtype))
        return x, pool | {kind: [memory]}, routes

    if model.scans_sampler:
        return stacks.loop(a, stacked_layer, (x, pool, _empty_routes(model, position.shape)), reverse=False)
    pool, chosen = {kind: list(memories) for kind, memories in pool.items()}, []
    for kind, nth, slides, own in zip(a.kinds, a.index_in_kind, a.slides, weights["layers"], strict=True):
        x, pool[kind][nth], choices = _layer(model, kind, own, x, pool[kind][nth], batch, views[slides], None)
        chosen.append(choices)
    return x, pool, jnp.stack(chosen, axis=2).astype(jnp.int16) if a.experts else None


def prefill(model: Transformer, weights: Params, pool: Pool, batch: ForwardBatch) -> tuple[Pool, Routes | None]:
    """Writes the keys and values of a batch's tokens to the cache. Returns the new cache, and any routes.

    It computes no logits. A prompt's last token is left for `decode` to take as its first input.
    """
    return _forward(model, weights, pool, batch)[1:]


def copy(model: Transformer, pool: Pool, pairs: Int[Array, "B 2"]) -> Pool:
    """Copies pages in every layer, so that a sequence can go on from a page that it shares only in part.

    Args:
        pairs: The source and target page of each copy, padded at the end with -1. Several are copied at once, so no
            source may be another pair's target.

    Returns:
        The new cache.
    """
    layers = model.architecture.counts[ATTENTION] // len(pool[ATTENTION])
    size = COPIES if model.backend.batched else 1

    def replica(kv: list, pairs: Array) -> list:
        count, pairs = jnp.sum(pairs[:, 0] >= 0), jnp.pad(pairs, [(0, -len(pairs) % size), (0, 0)], constant_values=-1)
        shape = _, heads, pages, *page = kv[0][0].shape
        firsts = jnp.arange(0, heads * pages, pages // layers)[:, None]

        def one_round(index: Array, flat: list) -> list:
            source, target = jax.lax.dynamic_slice_in_dim(pairs, index * size, size).T
            read = jax.tree.map(lambda x: x[firsts + jnp.maximum(source, 0)], flat)
            # The barrier ends the reads before the writes begin, so that XLA updates the pool in place.
            flat, read = jax.lax.optimization_barrier((flat, read))
            targets = jnp.where(target < 0, NOWHERE, firsts + target)
            return jax.tree.map(lambda x, new: x.at[targets].set(new, mode="drop"), flat, read)

        flat = jax.tree.map(lambda x: x.reshape(-1, *page), kv)
        return jax.tree.map(lambda x: x.reshape(shape), jax.lax.fori_loop(0, -(-count // size), one_round, flat))

    pages = spec("rows", "heads")
    inputs = pages, spec("rows")
    sharded = jax.shard_map(replica, mesh=model.mesh, in_specs=inputs, out_specs=pages, check_vma=False)
    return pool | {ATTENTION: sharded(pool[ATTENTION], pairs)}


def decode(
    model: Transformer,
    weights: Params,
    pool: Pool,
    batch: DecodeBatch,
    stops: Array,
    sampling: SamplingParams,
    with_top: bool,
) -> tuple[Pool, DecodeOutput]:
    """Samples several tokens for each row, in one loop on the device.

    The loop ends after as many steps as `batch.scripted` has columns, or once a quarter of the rows have stopped or
    reached their `max_tokens`. Waiting for so many gives the next prefill enough to fill its batch.

    Args:
        stops: Each replica's `stop_table`, as [replicas, STOP_STATES, V].
        sampling: The temperature, top-k and top-p of all the rows.
        with_top: Whether to record each step's likeliest tokens too.

    Returns:
        The new cache, and the sampled tokens with their log-probs.
    """
    replicas, least = shards(model.mesh, "rows"), 3 * jnp.sum(batch.max_tokens > 0) // 4 + 1

    def is_active(out: DecodeOutput) -> Array:
        return (out.count < batch.max_tokens) & (out.stop_state != STOPPED)

    def next_state(state: Array, token: Array) -> Array:
        found = jax.vmap(lambda table, *at: table[at])(stops, state.reshape(replicas, -1), token.reshape(replicas, -1))
        return found.ravel()

    def step(carry: tuple) -> tuple:
        n, token, pool, out = carry
        active = is_active(out)
        position = jnp.where(active, batch.position + n, -1)
        state_indices = jnp.where(n == 0, batch.state_indices, batch.state_indices[:, 1:])
        inputs = ForwardBatch(batch.page_table, state_indices, token[:, None], position[:, None])
        x, pool, routes = _forward(model, weights, pool, inputs)
        hidden = model.norm(weights, x[:, 0])
        logits = project(weights[model.head_name], hidden, jnp.float32)
        logits = constrain(model.mesh, constrain(model.mesh, logits, "rows", "vocabulary"), "rows")
        # A flat array fixes the layout. Otherwise XLA transposes the logits once for each reader.
        logits = jax.lax.optimization_barrier(logits.ravel()).reshape(logits.shape)
        episode_keys = jax.random.wrap_key_data(batch.key, impl="threefry2x32")
        keys = jax.vmap(jax.random.fold_in)(episode_keys, batch.num_sampled + n)
        token, logp, entropy = sample(keys, logits, model.tokenizer_size, sampling, batch.scripted[:, n])
        sketch = token_sketches(logits, hidden, token, sampling.temperature, model.tokenizer_size)
        top = top_logprobs(logits, model.tokenizer_size, sampling) if with_top else None
        out = DecodeOutput(
            tokens=out.tokens.at[:, n].set(token),
            logp=out.logp.at[:, n].set(logp),
            entropy=out.entropy.at[:, n].set(entropy),
            count=out.count + active,
            stop_state=jnp.where(active, next_state(out.stop_state, token), out.stop_state),
            sketch=out.sketch + jnp.where(active[:, None], sketch, 0),
            routes=jax.tree.map(lambda so_far, new: so_far.at[:, n].set(new[:, 0]), out.routes, routes),
            top=jax.tree.map(lambda so_far, new: so_far.at[:, n].set(new), out.top, top),
        )
        return n + 1, token, pool, out

    def unfinished(carry: tuple) -> Array:
        return (carry[0] < batch.scripted.shape[1]) & (is_active(carry[3]).sum() >= least)

    zeros = jnp.zeros(batch.scripted.shape)
    routes = _empty_routes(model, zeros.shape)
    top = (jnp.zeros((*zeros.shape, TOP), jnp.int32), jnp.zeros((*zeros.shape, TOP))) if with_top else None
    tokens, count = zeros.astype(jnp.int32), jnp.zeros_like(batch.max_tokens)
    empty = DecodeOutput(tokens, zeros, zeros, count, batch.stop_state, jnp.zeros((len(count), SKETCH)), routes, top)
    return jax.lax.while_loop(unfinished, step, (0, batch.token, pool, empty))[2:]
