"""One block of queries meeting one block of keys: the arithmetic that `xla` and `triton` repeat.

Queries lie in Q blocks of R, and keys in K blocks of P. The heads that share a key head count as further queries, so
arrays are [kv_heads, Q, R, D] and [kv_heads, K, P, D].
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from models.attention.kernel import in_spans
from models.head import IMPOSSIBLE, precision


class Softmax(NamedTuple):
    """A softmax in progress: each query's highest score, its total weight, and its weighted values."""

    peak: Float[Array, "... R 1"]
    total: Float[Array, "... R 1"]
    values: Float[Array, "... R D"]


class Queries(NamedTuple):
    """What the backward pass knows of each query. `mean` is the product of its output and that output's gradient."""

    q: Float[Array, "... R D"]
    d_out: Float[Array, "... R D"]
    log_total: Float[Array, "... R 1"]
    mean: Float[Array, "... R 1"]


def _dot(a: Array, b: Array, axes: tuple[int, int]) -> Array:
    """Contracts one of the last two axes of each, in the type of `b`, giving float32."""
    batch = tuple(range(a.ndim - 2))
    contracted = (a.ndim + axes[0],), (b.ndim + axes[1],)
    return jax.lax.dot_general(a.astype(b.dtype), b, (contracted, (batch, batch)), precision(b.dtype), jnp.float32)


def visible(marks: Sequence[Array], spans: Sequence[Array], visit: Any, size: int) -> Bool[Array, "... R P"]:
    """Which of the `size` keys of its `visit`-th block each query sees."""
    if spans:
        return in_spans(tuple(marks), tuple(spans))
    position = visit * size + jax.lax.broadcasted_iota(jnp.int32, (1, size), 1)
    seen = position <= marks[0]
    return seen & (marks[1] <= position) if len(marks) > 1 else seen


def _scores(q: Array, k: Array, seen: Array, scale: float) -> Array:
    return jnp.where(seen, _dot(q, k, (-1, -1)) * scale, IMPOSSIBLE)


def begin(shape: Sequence[int]) -> Softmax:
    """The softmax over no keys, for queries of this shape."""
    column = (*shape[:-1], 1)
    return Softmax(jnp.full(column, IMPOSSIBLE, jnp.float32), jnp.zeros(column), jnp.zeros(shape))


def absorb(state: Softmax, q: Array, k: Array, v: Array, seen: Array, scale: float) -> Softmax:
    """Adds a block of keys to a softmax."""
    scores = _scores(q, k, seen, scale)
    peak = jnp.maximum(state.peak, scores.max(-1, keepdims=True))
    weights = jnp.exp(scores - peak)
    decay = jnp.exp(state.peak - peak)
    total = decay * state.total + weights.sum(-1, keepdims=True)
    return Softmax(peak, total, decay * state.values + _dot(weights, v, (-1, -2)))


def finish(state: Softmax) -> tuple[Array, Array]:
    """Each query's output, and the log of its total weight."""
    total = jnp.maximum(state.total, 1)  # Only a block of padding, which visits nothing, has less.
    return state.values / total, state.peak + jnp.log(total)


def pull(queries: Queries, k: Array, v: Array, seen: Array, scale: float) -> tuple[Array, Array]:
    """The weights of a block, computed again, and the gradient of its products of query and key."""
    weights = jnp.exp(_scores(queries.q, k, seen, scale) - queries.log_total)
    d_weights = _dot(queries.d_out, v, (-1, -1))
    return weights, weights * (d_weights - queries.mean) * scale


def query_gradient(k: Array, d_scores: Array) -> Array:
    """A block's share of the gradient of its queries."""
    return _dot(d_scores, k, (-1, -2))


def key_gradients(queries: Queries, weights: Array, d_scores: Array) -> tuple[Array, Array]:
    """A block's share of the gradients of its keys and values."""
    return _dot(d_scores, queries.q, (-2, -2)), _dot(weights, queries.d_out, (-2, -2))


def pad(x: Array, axis: int, size: int, value: int = 0) -> Array:
    """Lengthens an axis to `size`."""
    widths = [(0, 0)] * x.ndim
    widths[axis] = 0, size - x.shape[axis]
    return jnp.pad(x, widths, constant_values=value)


def fold(q: Float[Array, "... T H D"], kv_heads: int, size: int) -> Float[Array, "kv_heads ... T group size"]:
    """Gathers the queries of each key head, and pads them to the size of a stored key."""
    grouped = q.reshape(*q.shape[:-2], kv_heads, -1, q.shape[-1])
    return pad(jnp.moveaxis(grouped, -3, 0), -1, size)


def unfold(folded: Array, shape: Sequence[int]) -> Array:
    """The inverse of `fold`, for queries of this shape."""
    return jnp.moveaxis(folded[..., : shape[-1]], 0, -3).reshape(shape)
