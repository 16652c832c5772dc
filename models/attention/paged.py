"""The sampler's attention: each row reads the pages that its table names, in a pool that all rows share."""

from functools import partial

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from models.attention import blocks
from models.attention.kernel import Blocks, Pages
from models.backend import Backend
from models.sharding import spec

Pool = tuple[Float[Array, "replicas kv_heads pages P D"], ...]
"""Keys and values."""


@partial(jax.jit, static_argnums=(0, 1))
def paged_attention(
    mesh: Mesh,
    backend: Backend,
    tables: Int[Array, "B N"],
    positions: Int[Array, "B T"],
    q: Float[Array, "B T H D"],
    k: Float[Array, "B T kv_heads D"],
    v: Float[Array, "B T kv_heads D"],
    pool: Pool,
    oldest: Int[Array, "B T"] | None = None,
) -> tuple[Array, Pool]:
    """Writes keys and values at `positions` of each row, then attends up to each position. Position -1 is padding.

    Rows are divided evenly among the replicas. All writes come before all reads, so one text may be several rows.
    Under a window, each token sees nothing before its `oldest` position.
    """

    def replica(
        tables: Array, positions: Array, oldest: Array | None, q: Array, k: Array, v: Array, pool: Pool
    ) -> tuple[Array, Pool]:
        keys, values = (_write(half[0], tables, positions, new) for half, new in zip(pool, (k, v), strict=True))
        return read(backend, Pages(tables, positions, oldest), q, keys, values), (keys[None], values[None])

    rows, heads, pages = spec("rows"), spec("rows", None, "heads"), spec("rows", "heads")
    inputs = rows, rows, rows, heads, heads, heads, pages
    sharded = jax.shard_map(replica, mesh=mesh, in_specs=inputs, out_specs=(heads, pages), check_vma=False)
    return sharded(tables, positions, oldest, q, k, v, pool)


def read(backend: Backend, pages: Pages, q: Float[Array, "B T H D"], keys: Blocks, values: Blocks) -> Array:
    """One device's attention over its pages. Decoding has one token in each row."""
    kernel = backend.kernel("decode" if q.shape[1] == 1 else "prefill", q.shape[-1])
    out = kernel.paged(pages, blocks.fold(q, len(keys), keys.shape[-1]), keys, values)
    return blocks.unfold(out, q.shape)


def _write(half: Float[Array, "kv_heads pages P D"], tables: Array, positions: Array, new: Array) -> Array:
    """Scatters rows of a flat view. Any other form lets XLA choose a new layout, and copy the whole pool to get it."""
    kv_heads, pages, page, stored = half.shape
    place = jnp.take_along_axis(tables, positions // page, axis=1) * page + positions % page
    rows = place[..., None] + jnp.arange(kv_heads) * pages * page
    rows = jnp.where(positions[..., None] < 0, kv_heads * pages * page, rows)
    flat = half.reshape(-1, stored).at[rows].set(blocks.pad(new, -1, stored).astype(half.dtype), mode="drop")
    return flat.reshape(half.shape)
