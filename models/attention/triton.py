"""Attention for NVIDIA GPUs, in Pallas on Triton. A program keeps one block and loops over those that it visits.

No library's kernel reads a cache of shared pages there, or skips a tree's hidden blocks.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array

from models.attention import blocks
from models.attention.blocks import Queries, Softmax
from models.attention.kernel import Blocks, Unsuited
from models.attention.plans import Plan, Planned, Visits

try:
    from jax.experimental.pallas import triton
except ImportError:
    raise Unsuited(f"JAX {jax.__version__} has no Triton") from None

ROWS = 64
"""The queries that a program of the update keeps."""
PROGRAMS = 512
"""Programs that keep a large GPU busy. Where there are fewer blocks, several programs share one block's visits."""
SHARES = 8
"""The most programs that share one block."""


def _own(x: Any) -> pl.BlockSpec:
    """A program's own block of an array [kv_heads, blocks, ...]."""
    return pl.BlockSpec((None, None, *x.shape[2:]), lambda block, head, share: (head, block, 0, 0))


def _head(x: Any) -> pl.BlockSpec:
    """All the blocks of a program's head."""
    return pl.BlockSpec((None, *x.shape[1:]), lambda block, head, share: (head, 0, 0, 0))


def _whole(x: Any) -> pl.BlockSpec:
    return pl.BlockSpec(x.shape, lambda *_: (0,) * x.ndim)


def _launch(kernel: Callable, inputs: list[tuple[Any, Callable]], outputs: list, interpret: bool) -> list[Array]:
    """Runs a program for each share of each block of `outputs`, which are [shares, kv_heads, blocks, ...]."""
    shares, heads, count = outputs[0].shape[:3]
    arrays = jax.tree.leaves([tree for tree, _ in inputs])
    vectors = [x for x in arrays if jnp.issubdtype(x.dtype, jnp.floating) and x.shape[-1] > 1]
    wide = any(x.dtype == jnp.float32 or x.shape[-1] > 128 for x in vectors)

    def share_of(x: Any) -> pl.BlockSpec:
        return pl.BlockSpec((None, None, None, *x.shape[3:]), lambda block, head, share: (share, head, block, 0, 0))

    return pl.pallas_call(
        kernel,
        out_shape=outputs,
        grid=(count, heads, shares),
        in_specs=[jax.tree.map(spec, tree) for tree, spec in inputs],
        out_specs=[share_of(x) for x in outputs],
        # Blocks of float32, or of heads of 256, are too large for shared memory to hold the next ones as well.
        compiler_params=triton.CompilerParams(num_warps=4, num_stages=1 if wide else 3),
        interpret=interpret,
        name=kernel.__name__,
    )(*(tree for tree, _ in inputs))


def _loop(visits: Visits, shares: int, step: Callable, start: Any) -> Any:
    """Folds `step(n, block, state)` over this program's share of its block's visits."""
    own, share = pl.program_id(0), pl.program_id(2)

    def body(turn: Array, state: Any) -> Any:
        n = turn * shares + share
        return step(n, visits.order[own, n], state)

    return jax.lax.fori_loop(0, jax.lax.div(visits.length[own] - share + shares - 1, shares), body, start)


class Kernel(Planned):
    def rows(self, group: int) -> int:
        return ROWS

    def forward(self, plan: Plan, q: Array, k: Blocks, v: Blocks) -> tuple[Array, Array]:
        heads, count, rows, _ = q.shape
        shares = max(1, min(PROGRAMS // (heads * count), SHARES, plan.visits.order.shape[1]))
        padded = max(16, pl.next_power_of_2(rows))
        q = blocks.pad(q, 2, padded)
        plan = plan._replace(marks=tuple(blocks.pad(mark, 1, padded) for mark in plan.marks))

        def attention(plan: Plan, q: Any, k: Any, v: Any, out: Any, log_total: Any) -> None:
            marks, q = [mark[pl.program_id(0)] for mark in plan.marks], q[...]

            def visit(n: Array, block: Array, state: Softmax) -> Softmax:
                seen = blocks.visible(marks, [span[block] for span in plan.spans], n, k.shape[1])
                return blocks.absorb(state, q, k[block], v[block], seen, self.scale)

            values, log_total[...] = blocks.finish(_loop(plan.visits, shares, visit, blocks.begin(q.shape)))
            out[...] = values.astype(out.dtype)

        outputs = [
            jax.ShapeDtypeStruct((shares, *q.shape), q.dtype if shares == 1 else jnp.float32),
            jax.ShapeDtypeStruct((shares, *q.shape[:-1], 1), jnp.float32),
        ]
        inputs: list = [(plan, _whole), (q, _own), (k, _head), (v, _head)]
        out, log_total = (x[:, :, :, :rows] for x in _launch(attention, inputs, outputs, self.backend.interpret))
        if shares == 1:
            return out[0], log_total[0]
        merged = jnp.sum(jax.nn.softmax(log_total, axis=0) * out, axis=0)
        return merged.astype(q.dtype), jax.nn.logsumexp(log_total, axis=0)

    def backward(self, plan: Plan, visitors: Visits, queries: Queries, k: Blocks, v: Blocks) -> tuple[Array, ...]:
        # A shared prefix has far more visitors than other keys, and one program for it would end long after the rest.
        shares, interpret = SHARES // 2, self.backend.interpret

        def attention_dq(plan: Plan, queries: Queries, k: Any, v: Any, d_q: Any) -> None:
            marks = [mark[pl.program_id(0)] for mark in plan.marks]
            own = Queries(*(ref[...] for ref in queries))

            def visit(n: Array, block: Array, total: Array) -> Array:
                seen = blocks.visible(marks, [span[block] for span in plan.spans], n, k.shape[1])
                keys = k[block]
                _, d_scores = blocks.pull(own, keys, v[block], seen, self.scale)
                return total + blocks.query_gradient(keys, d_scores)

            d_q[...] = _loop(plan.visits, 1, visit, jnp.zeros(d_q.shape)).astype(d_q.dtype)

        def attention_dkv(plan: Plan, queries: Queries, k: Any, v: Any, d_k: Any, d_v: Any) -> None:
            spans = [span[pl.program_id(0)] for span in plan.spans]
            k, v = k[...], v[...]

            def visit(n: Array, block: Array, totals: tuple[Array, Array]) -> tuple[Array, Array]:
                visitor = Queries(*(ref[block] for ref in queries))
                seen = blocks.visible([mark[block] for mark in plan.marks], spans, n, len(k))
                more_k, more_v = blocks.key_gradients(visitor, *blocks.pull(visitor, k, v, seen, self.scale))
                return totals[0] + more_k, totals[1] + more_v

            d_k[...], d_v[...] = _loop(plan.visits, shares, visit, (jnp.zeros(k.shape), jnp.zeros(v.shape)))

        inputs: list = [(plan, _whole), (queries, _own), (k, _head), (v, _head)]
        (d_q,) = _launch(attention_dq, inputs, [jax.ShapeDtypeStruct((1, *queries.q.shape), k.dtype)], interpret)
        inputs = [(plan._replace(visits=visitors), _whole), (queries, _head), (k, _own), (v, _own)]
        d_k, d_v = _launch(
            attention_dkv, inputs, [jax.ShapeDtypeStruct((shares, *k.shape), jnp.float32)] * 2, interpret
        )
        return d_q[0], d_k.sum(0), d_v.sum(0)
