"""What the hardware could do at best: its measured rates, and the least work that a workload needs."""

import timeit
from collections.abc import Callable

import jax
import jax.numpy as jnp

from experiments.benchmark.workloads import Workload
from models.architecture import Architecture
from models.head import precision


def _best_seconds(function: Callable[[jax.Array], jax.Array], x: jax.Array, calls: int) -> float:
    """Several calls are queued together, which hides the time of starting one."""
    compiled = jax.jit(function)
    return min(timeit.repeat(lambda: jax.block_until_ready([compiled(x) for _ in range(calls)]), number=1)) / calls


def matmul_peak(dtype: str) -> float:
    """The best rate, in FLOP/s, of a large square matmul of random numbers, times the number of devices."""
    size = 2048 if jax.default_backend() == "cpu" else 8192
    x = jax.random.normal(jax.random.key(0), (size, size), dtype)
    seconds = _best_seconds(lambda x: jnp.matmul(x, x, precision=precision(x.dtype)), x, calls=8)
    return 2 * size**3 / seconds * jax.device_count()


def bandwidth() -> float:
    """The best rate, in bytes a second, at which one device reads and writes a large array."""
    x = jnp.ones(2**24 if jax.default_backend() == "cpu" else 2**29)
    return 2 * x.nbytes / _best_seconds(jnp.negative, x, calls=4)


def least_flop(a: Architecture, w: Workload) -> float:
    """A forward pass over each distinct token once, with the head at policy tokens and attention free."""
    episodes = w.tasks * w.group
    tokens = w.system + w.tasks * w.task + episodes * w.unshared
    return 2 * (tokens * a.layers * a.layer_weights() + episodes * w.turns * w.reply * a.width * a.vocabulary)


def least_decoding_bytes(a: Architecture, w: Workload, itemsize: int) -> float:
    """With all episodes in one batch, each step reads the weights that it uses and each distinct key and value once."""
    mean_tokens = w.system + w.tasks * w.task + w.tasks * w.group * w.unshared / 2
    weights = a.layers * a.layer_weights(w.tasks * w.group) + a.width * a.vocabulary
    each_step = weights + a.keys_seen(mean_tokens) * 2 * a.kv_heads * a.head_size
    return w.turns * w.reply * each_step * itemsize
