"""Sketches the gradient of a sampled token's log-prob, from what decoding has already computed.

The gradient with respect to the output head is the outer product of `one_hot(token) - softmax(logits)` and the final
hidden state. A **sketch** is a fixed random projection of it to `SKETCH` numbers: each factor is projected with random
signs, and the two results are multiplied entry by entry. So sketches add up as gradients do, and the inner product of
two estimates that of their gradients.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from models.head import MASKED_LOGIT, project, tempered

SKETCH = 256
"""The numbers in a sketch."""
BUCKETS = 256
"""Ids that are a multiple of this apart are added up before the projection, which then needs no matrix of V columns."""


def token_sketches(
    raw: Float[Array, "B V"],
    hidden: Float[Array, "B W"],
    token: Int[Array, "B"],
    temperature: float,
    tokenizer_size: int,
) -> Float[Array, "B D"]:
    """Returns the sketch of each row's token, whose mean under the sampling distribution is 0.

    Args:
        raw: The output head's logits, before the temperature.
        hidden: The head's input.
        temperature: As in `SamplingParams`, where 0 means 1.
        tokenizer_size: Ids from this one on are padding.
    """
    logits = tempered(raw, jnp.arange(raw.shape[1]), jnp.where(temperature > 0, temperature, 1), tokenizer_size)
    logits = jnp.pad(logits, [(0, 0), (0, -raw.shape[1] % BUCKETS)], constant_values=MASKED_LOGIT)
    weights = jnp.exp(logits - logits.max(1, keepdims=True)).reshape(len(raw), -1, BUCKETS).sum(1)
    slope = jax.nn.one_hot(token % BUCKETS, BUCKETS) - weights / weights.sum(1, keepdims=True)
    return _projected(slope, seed=0) * _projected(hidden, seed=1) * SKETCH**-0.5


def _projected(x: Float[Array, "B N"], seed: int) -> Float[Array, "B D"]:
    """Multiplies by a matrix of random signs. `RandomState` gives the same one in every version of NumPy."""
    signs = 2 * np.random.RandomState(seed).randint(2, size=(SKETCH, x.shape[1])) - 1
    return project(signs.astype(x.dtype), x, jnp.float32)
