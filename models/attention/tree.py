"""The update's attention: a chunk of tokens joins a memory that holds their ancestors, and each sees its own path."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import flax.struct
import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int

from models.attention import blocks
from models.attention.kernel import NOWHERE, Kernel, Sight
from models.backend import Backend
from models.sharding import spec

Memory = tuple[Float[Array, "B kv_heads K P D"], ...]
"""Keys and values, with a place for each token of a `Tree`."""


@flax.struct.dataclass
class Tree:
    """The tokens in a memory, numbered depth first. Those from `enter` up to `leave` are a token and its descendants.

    Attributes:
        start: Where the chunk that is being computed begins.
    """

    enter: Int[Array, "... S"]
    leave: Int[Array, "... S"]
    start: Int[Array, "..."]


class Window(NamedTuple):
    """The `oldest` position that each token of a chunk sees, and the `position` of each token in the memory."""

    oldest: Int[Array, "... T"]
    position: Int[Array, "... S"]


def depths(tree: Tree) -> Int[Array, "B S"]:
    """Each token's position, or -1 for padding. Its ancestors are the tokens that were entered and not yet left."""

    def row(enter: Array, leave: Array) -> Array:
        padding = enter == NOWHERE
        entered = jnp.searchsorted(jnp.sort(enter), enter, side="right")
        left = jnp.searchsorted(jnp.sort(jnp.where(padding, NOWHERE, leave)), enter, side="right")
        return jnp.where(padding, -1, entered - left - 1)

    return jax.vmap(row)(tree.enter, tree.leave)


def real_tokens(tree: Tree, tokens: int) -> Bool[Array, "B T"]:
    """Which tokens of the chunk are not padding."""
    places = tree.start[:, None] + jnp.arange(tokens)
    return jnp.take_along_axis(tree.enter, places, axis=1) != NOWHERE


def tree_attention(
    mesh: Mesh,
    backend: Backend,
    tree: Tree,
    keep: Callable[[str, Any], Any],
    q: Float[Array, "B T H D"],
    k: Float[Array, "B T kv_heads D"],
    v: Float[Array, "B T kv_heads D"],
    memory: Memory,
    window: Window | None = None,
) -> tuple[Array, Memory]:
    """Writes the chunk's keys and values to the memory, and attends. Each shard has one row.

    The kernel's results pass through `keep`, which lets a backward pass use those of the forward pass.
    """
    tokens, kv_heads, stored = q.shape[1], k.shape[2], memory[0].shape[-1]
    kernel = backend.kernel("update", q.shape[-1])

    def each_row(function: Callable, by_row: Any, *arrays: Any) -> Any:
        """Maps a function of one row's arrays [kv_heads, ...] over the mesh."""

        def row(*inputs: Any) -> Any:
            return jax.tree.map(lambda x: x[None], function(*jax.tree.map(lambda x: x[0], inputs)))

        heads = spec("rows", "heads")
        inputs = spec("rows"), *[heads] * len(arrays)
        return jax.shard_map(row, mesh=mesh, in_specs=inputs, out_specs=heads, check_vma=False)(by_row, *arrays)

    def write(tree: Tree, half: Array, new: Array) -> Array:
        by_token, new = half.reshape(len(half), -1, stored), blocks.pad(new, -1, stored).astype(half.dtype)
        return jax.lax.dynamic_update_slice_in_dim(by_token, new, tree.start, 1).reshape(half.shape)

    def sight(tree: Tree, window: Window | None) -> Sight:
        marks = [jax.lax.dynamic_slice_in_dim(tree.enter, tree.start, tokens)]
        spans = [tree.enter, tree.leave]
        if window is not None:
            marks.append(window.oldest)
            spans.append(window.position)
        return Sight(tuple(marks), tuple(span.reshape(-1, backend.block) for span in spans))

    def attend(view: tuple, *qkv: Array) -> tuple[Array, ...]:
        return kernel.attend(sight(*view), *qkv)

    def differentiable(view: tuple, qkv: tuple, results: tuple) -> Array:
        return _with_gradient(kernel, sight(*view), qkv, results)

    memory = tuple(each_row(write, tree, half, new.swapaxes(1, 2)) for half, new in zip(memory, (k, v), strict=True))
    qkv = blocks.fold(q, kv_heads, stored).swapaxes(0, 1), *(half.astype(q.dtype) for half in memory)
    results = keep("attention", each_row(attend, (tree, window), *jax.lax.stop_gradient(qkv)))
    out = each_row(differentiable, (tree, window), qkv, jax.lax.stop_gradient(results))
    return blocks.unfold(out.swapaxes(0, 1), q.shape), memory


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _with_gradient(kernel: Kernel, sight: Sight, qkv: tuple, results: tuple) -> Array:
    """The output among the kernel's `results`, as a function of the queries, keys and values."""
    return results[0]


def _forward(kernel: Kernel, sight: Sight, qkv: tuple, results: tuple) -> tuple[Array, tuple]:
    return results[0], (sight, qkv, results)


def _backward(kernel: Kernel, saved: tuple, d_out: Array) -> tuple:
    sight, qkv, results = saved
    gradients = kernel.pull(sight, qkv, results, d_out)
    return None, tuple(gradient.astype(d_out.dtype) for gradient in gradients), None


_with_gradient.defvjp(_forward, _backward)
