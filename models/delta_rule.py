"""The gated delta rule of one key head, over a span of C tokens at once. All of it is in float32.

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
    """All that a head remembers of a text: the convolution's last inputs, and the rule's `S` for each value head."""

    recent: Float[Array, "... taps-1 channels"]
    matrix: Float[Array, "... group key_size value_size"]


def advance(
    state: State,
    filters: Float[Array, "taps channels"],
    qkv: Float[Array, "C channels"],
    gates: Gates,
    length: Int[Array, ""],
) -> tuple[Float[Array, "C group value_size"], State]:
    """The outputs of a span's first `length` tokens, and the state after them. The others give 0 and change nothing."""
    tokens, (group, key_size, _) = len(qkv), state.matrix.shape
    history = jnp.concatenate([state.recent, qkv.astype(jnp.float32)])

    def convolved(channels: slice) -> Array:
        return jax.nn.silu(sum(history[t : t + tokens, channels] * tap[channels] for t, tap in enumerate(filters)))

    q, k, v = map(convolved, (slice(key_size), slice(key_size, 2 * key_size), slice(2 * key_size, None)))

    real = jnp.arange(tokens)[:, None] < length
    q = jnp.where(real, _unit(q) * key_size**-0.5, 0)
    gates = Gates(*(jnp.where(real, gate, 0) for gate in gates))
    each_value_head = jax.vmap(delta_rule, in_axes=(0, None, None, 1, 1), out_axes=(1, 0))
    out, matrix = each_value_head(state.matrix, q, _unit(k), v.reshape(tokens, group, -1), gates)
    recent = jax.lax.dynamic_slice_in_dim(history, length, len(state.recent))
    return out.astype(qkv.dtype), State(recent, matrix)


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
