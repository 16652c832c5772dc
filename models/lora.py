"""LoRA as a function from base weights and adapters to ordinary weights, so the model needs no second form."""

import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict, unflatten_dict

from models.head import precision
from models.transformer import Params


def initialise(base: Params, rank: int, key: jax.Array) -> Params:
    """Adapters for every projection of every layer, but for experts and their router. They start as no change."""
    adapters = {}
    for index, (path, weight) in enumerate(sorted(flatten_dict(base).items())):
        if len(path) > 1 and weight.ndim == 2 and "router" not in path:
            outputs, inputs = weight.shape
            down = jax.random.normal(jax.random.fold_in(key, index), (rank, inputs)) * inputs**-0.5
            adapters[path] = {"down": down, "up": jnp.zeros((outputs, rank))}
    return unflatten_dict(adapters)


def merge(base: Params | None, params: Params) -> Params:
    """`base + up @ down`. With no base, `params` are the weights themselves."""
    if base is None:
        return params
    merged, adapters = flatten_dict(base), flatten_dict(params)
    for path in sorted({path[:-1] for path in adapters}):
        change = jnp.matmul(adapters[*path, "up"], adapters[*path, "down"], precision=precision(jnp.float32))
        merged[path] = merged[path] + change
    return unflatten_dict(merged)
