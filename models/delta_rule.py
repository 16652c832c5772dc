"""The gated delta rule, over a span of C tokens at once. All of it is in float32.

Token by token, the rule is `S ← a S`, then `S ← S + k uᵀ` with `u = b (v - Sᵀk)`, and the output is `Sᵀq`. Each `u`
depends linearly on the earlier ones, so one triangular system gives a whole span's, and the rest is matmuls.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from models.head import precision

_matmul = partial(jnp.matmul, precision=precision(jnp.float32))


class Gates(NamedTuple):
    """For each token and value head, the log of the rule's `a`, and its `b`."""

    log_decay: Float[Array, "... group"]
    strength: Float[Array, "... group"]


class State(NamedTuple):
    """All that a layer remembers of a text: the convolution's last inputs, and the rule's `S` for each value head."""

    recent: Float[Array, "... H taps-1 channels"]
    matrix: Float[Array, "... value_heads key_size value_size"]


def advance(
    state: State,
    filters: Float[Array, "H taps channels"],
    text: tuple[Float[Array, "C H channels"], Gates],
    length: Int[Array, ""],
) -> tuple[Float[Array, "C H group value_size"], State]:
    """The outputs of a span's first `length` tokens, and the state after them. The others change nothing.

    H counts key heads, and `text` has each token's query, key and values before the convolution.
    """
    (qkv, gates), (value_heads, key_size, _) = text, state.matrix.shape
    tokens, key_heads, group = gates.strength.shape
    history = jnp.concatenate([state.recent, qkv.swapaxes(0, 1).astype(jnp.float32)], axis=1)

    def convolved(part: slice) -> Float[Array, "H C size"]:
        taps = range(filters.shape[1])
        return jax.nn.silu(sum(history[:, tap : tap + tokens, part] * filters[:, tap, None, part] for tap in taps))

    q, k, v = map(convolved, (slice(key_size), slice(key_size, 2 * key_size), slice(2 * key_size, None)))
    q, k = (jnp.repeat(x, group, axis=0) for x in (_unit(q) * key_size**-0.5, _unit(k)))
    v = v.reshape(key_heads, tokens, group, -1).swapaxes(1, 2).reshape(value_heads, tokens, -1)
    real = jnp.arange(tokens) < length
    gates = Gates(*(jnp.where(real, gate.reshape(tokens, value_heads).T, 0) for gate in gates))

    out, matrix = jax.vmap(delta_rule, out_axes=(1, 0))(state.matrix, q, k, v, gates)
    recent = jax.lax.dynamic_slice_in_dim(history, length, state.recent.shape[1], axis=1)
    return out.reshape(tokens, key_heads, group, -1).astype(qkv.dtype), State(recent, matrix)


def delta_rule(
    matrix: Float[Array, "K V"], q: Float[Array, "C K"], k: Float[Array, "C K"], v: Float[Array, "C V"], gates: Gates
) -> tuple[Float[Array, "C V"], Float[Array, "K V"]]:
    """One value head's outputs, and its matrix after the span."""
    log_decay, strength = (gate[:, None] for gate in gates)
    so_far, before = jnp.tri(len(q)), jnp.tri(len(q), k=-1)
    # What is left at token i of the old matrix, and of what token j wrote. Differences of running sums would cancel.
    from_start = jnp.exp(jnp.sum(so_far * log_decay.T, axis=1, keepdims=True))
    between = so_far * jnp.exp(_matmul(so_far, log_decay * before))

    both = jnp.concatenate([q, k])
    q_old, k_old = jnp.split(_matmul(both, matrix), 2)
    q_new, k_new = jnp.split(_matmul(both, k.T), 2)
    overlap = strength * before * between * k_new
    u = _matmul(_inverse(overlap), strength * (v - from_start * k_old))
    out = from_start * q_old + _matmul(between * q_new, u)
    return out, from_start[-1] * matrix + _matmul(k.T, between[-1, :, None] * u)


def _unit(x: Array) -> Array:
    return x * jax.lax.rsqrt(jnp.sum(x**2, axis=-1, keepdims=True) + 1e-6)


@jax.custom_jvp
def _inverse(lower: Float[Array, "C C"]) -> Float[Array, "C C"]:
    """The inverse of `1 + lower`, which is strictly lower triangular. Each round doubles the blocks that are done.

    The shorter product of `1 + (-lower)**2**n` loses all its digits when the keys are alike.
    """
    index = jnp.arange(len(lower))
    apart = index[:, None] ^ index
    inverse = jnp.eye(len(lower)) - jnp.where(apart == 1, lower, 0)
    for level in range(1, (len(lower) - 1).bit_length()):
        joining = jnp.where(apart >> level == 1, lower, 0)
        inverse -= _matmul(inverse, _matmul(joining, inverse))
    return inverse


@_inverse.defjvp
def _inverse_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    inverse = _inverse(*primals)
    return inverse, -_matmul(inverse, _matmul(*tangents, inverse))
