"""Drawing a token from a distribution over the vocabulary."""

import flax.struct
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from models.head import IMPOSSIBLE


@flax.struct.dataclass
class Distribution:
    """What to sample from. Temperature 0 is greedy, and records log-probs at temperature 1. `top_k` 0 is off."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0


def choose(keys: Array, logp: Float[Array, "B V"], how: Distribution) -> Int[Array, "B"]:
    """One token for each row."""
    logp = jax.lax.cond((how.top_k > 0) | (how.top_p < 1), _truncate, lambda logp, _: logp, logp, how)
    return jax.lax.cond(how.temperature > 0, lambda: jax.vmap(_draw)(keys, logp), lambda: logp.argmax(1))


def _draw(key: Array, logp: Float[Array, "V"], width: int = 256) -> Array:
    """Draws a stretch of the vocabulary, then a token in it: exact, with noise for far fewer than V entries."""
    stretches = jnp.pad(logp, (0, -len(logp) % width), constant_values=IMPOSSIBLE).reshape(-1, width)
    outer, inner = jax.random.split(key)
    stretch = jax.random.categorical(outer, jnp.log(jnp.exp(stretches).sum(1)))
    return stretch * width + jax.random.categorical(inner, stretches[stretch])


def _truncate(logp: Float[Array, "B V"], how: Distribution) -> Array:
    """Keeps a token if fewer than `top_k` are likelier and those hold less than `top_p`, found by bisection."""

    def halve(_: Array, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = (bounds[0] + bounds[1]) / 2
        above = logp >= middle
        enough = (how.top_k > 0) & (above.sum(1, keepdims=True) >= how.top_k)
        enough |= jnp.sum(jnp.exp(logp) * above, axis=1, keepdims=True) >= jnp.where(how.top_p < 1, how.top_p, 2)
        return jnp.where(enough, middle, bounds[0]), jnp.where(enough, bounds[1], middle)

    floor, _ = jax.lax.fori_loop(0, 32, halve, (jnp.full((len(logp), 1), -1000.0), jnp.ones((len(logp), 1))))
    return jnp.where(logp >= floor, logp, IMPOSSIBLE)
