"""Each kernel against dense attention in float64. A CPU interprets those of other devices."""

import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from models.attention.kernel import NOWHERE, Unsuited
from models.attention.paged import paged_attention
from models.attention.tree import Tree, Window, depths, tree_attention
from models.backend import BACKENDS, XLA
from models.sharding import make_mesh

SHAPES = [
    pytest.param(12, 2, 128, jnp.bfloat16, 1e-2, None, id="bf16", marks=pytest.mark.slow),
    pytest.param(9, 3, 24, jnp.float32, 1e-5, None, id="f32"),
    pytest.param(4, 2, 24, jnp.float32, 1e-5, 23, id="window", marks=pytest.mark.slow),
    pytest.param(4, 1, 256, jnp.bfloat16, 1e-2, 70, id="window, wide heads", marks=pytest.mark.slow),
]
every_shape = pytest.mark.parametrize(("heads", "kv_heads", "size", "dtype", "tolerance", "window"), SHAPES)


def every_kernel(*jobs):
    """Each device's XLA path and candidates for these jobs."""
    cases = [
        pytest.param(dataclasses.replace(backend, interpret=True).using(**{job: name}), job, id=f"{kind} {job} {name}")
        for kind, backend in BACKENDS.items()
        for job in jobs
        for name in (XLA, *backend.candidates[job])
    ]
    return pytest.mark.parametrize(("backend", "job"), cases)


def unless_unsuited(function, *arguments):
    try:
        return function(*arguments)
    except Unsuited as reason:
        pytest.skip(str(reason))


def error(found, expected):
    return np.linalg.norm(np.float64(found) - expected) / np.linalg.norm(expected)


def dense(visible, q, k, v, d_out):
    """The output of attention under a mask [T, S], and the gradients of q, k and v, by the textbook's formulas."""
    group, scale = q.shape[1] // k.shape[1], q.shape[-1] ** -0.5
    q, k, v, d_out = (np.float64(x).swapaxes(0, 1) for x in (q, k.repeat(group, 1), v.repeat(group, 1), d_out))
    weights = np.exp(q @ k.mT * scale) * visible
    weights /= np.maximum(weights.sum(-1, keepdims=True), 1e-300)
    d_weights = d_out @ v.mT
    d_scores = weights * (d_weights - (weights * d_weights).sum(-1, keepdims=True)) * scale
    d_k, d_v = (x.reshape(-1, group, *x.shape[1:]).sum(1) for x in (d_scores.mT @ q, weights.mT @ d_out))
    return [x.swapaxes(0, 1) for x in (weights @ v, d_scores @ k, d_k, d_v)]


def forest(runs, parents):
    """Runs of tokens in depth-first order, each below the end of its parent run. Returns who is whose ancestor."""
    ends = np.cumsum(runs)
    ancestors = np.eye(ends[-1], dtype=bool)
    for length, end, parent in zip(runs, ends, parents, strict=True):
        for token in range(end - length, end):
            if token > end - length or parent is not None:
                ancestors[token] |= ancestors[token - 1 if token > end - length else ends[parent] - 1]
    return ancestors


@every_kernel("update")
@every_shape
def test_tree_attention_and_its_gradients(backend, job, heads, kv_heads, size, dtype, tolerance, window):
    # The memory holds two blocks, and the chunk four: full, partial and hidden ones, and one that is all padding.
    block, random = backend.block, np.random.default_rng(0)
    runs = [block + 9, block - 9, block + 20, 5, block // 2, block - 7]
    ancestors = forest(runs, [None, 0, 1, 1, 0, None])
    padding = 6 * block - len(ancestors)
    enter = np.r_[np.arange(len(ancestors)), [NOWHERE] * padding]
    leave = np.r_[np.arange(len(ancestors)) + ancestors.sum(0), [0] * padding]
    tree = Tree(*(np.int32(x)[None] for x in (enter, leave, 2 * block)))
    visible = np.pad(ancestors, (0, padding))[2 * block :]
    position = np.pad(ancestors.sum(1), (0, padding)) - 1
    if window:
        visible &= position[2 * block :, None] - position < window
    real = visible.any(1)[:, None, None]
    q, d_out = random.standard_normal((2, 4 * block, heads, size)).astype(dtype)
    k, v = random.standard_normal((2, 6 * block, kv_heads, size)).astype(dtype)

    def attend(tree, q, k, v):
        widths = (0, 0), (0, 0), (0, backend.stored_size(size) - size)
        memory = [jnp.pad(x, widths).swapaxes(0, 1).reshape(1, kv_heads, 6, block, -1) for x in (k, v)]
        stale = [half.at[:, :, 2:].set(7) for half in memory]
        own = q[None], k[None, 2 * block :], v[None, 2 * block :]
        near = window and Window(np.int32(position[None, 2 * block :] - window + 1), depths(tree))
        out, _ = tree_attention(make_mesh(fsdp=1), backend, tree, lambda name, value: value, *own, stale, near)
        return out[0] * real

    @jax.jit
    def both_ways(tree, d_out, *qkv):
        out, pull = jax.vjp(partial(attend, tree), *qkv)
        return out, *pull(d_out)

    results = unless_unsuited(both_ways, tree, d_out, q, k, v)
    for found, expected in zip(results, dense(visible, q, k, v, d_out), strict=True):
        assert error(found, expected) < tolerance


@every_kernel("prefill", "decode")
@every_shape
def test_paged_attention(backend, job, heads, kv_heads, size, dtype, tolerance, window):
    page, width, random = backend.page, 1 if job == "decode" else backend.piece, np.random.default_rng(0)
    # Rows 0 and 1 share their first page, row 1 crosses into a new page, row 2 is mostly padding, and row 3 wholly.
    tables = np.int32([[5, 2, 7, 0], [5, 3, 8, 0], [1, 0, 0, 0], [0, 0, 0, 0]])
    positions = np.int32([2 * page + 5, 2 * page - width // 2, 0, 0])[:, None] + np.arange(width, dtype=np.int32)
    positions[2, 3:] = positions[3] = -1
    q = random.standard_normal((4, width, heads, size)).astype(dtype)
    new = random.standard_normal((2, 4, width, kv_heads, size)).astype(dtype)
    pool = np.zeros((2, 1, kv_heads, 9, page, backend.stored_size(size)), dtype)
    pool[..., :size] = random.standard_normal((2, 1, kv_heads, 9, page, size))

    oldest = np.maximum(positions - (window or 4 * page) + 1, 0)
    inputs = tables, positions, q, *new, tuple(pool), window and oldest
    out, written = unless_unsuited(paged_attention, make_mesh(fsdp=1), backend, *inputs)

    for row, at in np.argwhere(positions >= 0):
        number, offset = divmod(positions[row, at], page)
        pool[:, 0, :, tables[row, number], offset, :size] = new[:, row, at]
    np.testing.assert_array_equal(np.stack(written), pool)
    for row in range(3):
        k, v = (half[0][:, tables[row]].reshape(kv_heads, 4 * page, -1)[..., :size].swapaxes(0, 1) for half in pool)
        visible = (oldest[row, :, None] <= np.arange(4 * page)) & (np.arange(4 * page) <= positions[row, :, None])
        expected = dense(visible, q[row], k, v, q[row])[0]
        real = positions[row] >= 0
        assert error(out[row][real], expected[real]) < tolerance
    assert np.isfinite(np.float32(out)).all()


def test_the_xla_path_keeps_to_a_window():
    """The one case of a window that is quick. The kernels share the arithmetic that it checks."""
    shape = 2, 1, 8, jnp.float32, 1e-5, 40
    test_tree_attention_and_its_gradients(BACKENDS["cpu"], "update", *shape)
    test_paged_attention(BACKENDS["cpu"], "prefill", *shape)
