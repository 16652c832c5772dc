"""One copy of the model with its KV cache. It knows what each row holds, so no prefix is computed twice."""

import contextlib
import functools
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from models.sharding import abstract, shardings
from models.transformer import Params, Transformer, abstract_params
from sampling import engine
from sampling.memory import release_memory
from sampling.settings import Sampling
from sampling.stops import STATES

STEPS = 16
"""The most tokens that a row decodes before the host looks again."""
PIECE = 16
"""Prefill cuts text into pieces this long, so that short and long texts fill one shape."""
WORTH_WAITING = 8
"""A row waits for another's prefill only to save at least this many tokens."""


def _sizes(largest: int, smallest: int, factor: int) -> list[int]:
    return sorted({largest, *(size for n in (1, 2) if (size := largest // factor**n) >= smallest)})


def empty_slots(width: int) -> engine.Slots:
    """A decode batch with nothing in it."""
    row, token, position, index, room, state = np.zeros((6, width), np.int32)
    key, script = np.zeros((width, 2), np.uint32), np.full((width, STEPS), -1, np.int32)
    return engine.Slots(row, token, position, key, index, room, state, script)  # type: ignore[arg-type]


def lower(model: Transformer, settings: Sampling) -> dict[tuple[str, int], jax.stages.Lowered]:
    """Every program that sampling runs, by name and batch size."""
    params = abstract_params(model, model.dtype)
    cache = engine.abstract_cache(model, settings.cache_rows, settings.max_context)
    jit = functools.partial(jax.jit, out_shardings=shardings(cache))
    stops = abstract(model.mesh, (STATES, model.architecture.vocabulary), jnp.int8)
    programs = {
        ("empty", 0): jit(lambda: jax.tree.map(jnp.zeros_like, cache)).lower(),
        ("fork", 0): jit(engine.fork, donate_argnums=0).lower(cache, 0, 0, 0),
    }
    append = jit(functools.partial(engine.append, model), donate_argnums=1)
    for size in _sizes(settings.prefill_tokens // PIECE, 4, 4):
        pieces = np.zeros((size, PIECE), np.int32)
        programs["append", size] = append.lower(params, cache, pieces[:, 0], pieces, pieces)
    decode = jit(functools.partial(engine.decode, model), donate_argnums=1, out_shardings=(shardings(cache), None))
    for size in _sizes(settings.slots, 8, 2):
        programs["decode", size] = decode.lower(params, cache, empty_slots(size), stops, engine.Distribution(), 0)
    return programs


@functools.lru_cache(maxsize=8)  # The arms of a comparison would each trace the same programs.
def _compiled(model: Transformer, settings: Sampling) -> dict[tuple[str, int], jax.stages.Compiled]:
    """Compiles programs two at a time. A compiled program refuses any other shape, so none can compile later."""
    programs = lower(model, settings)
    with ThreadPoolExecutor(2) as pool:
        return dict(zip(programs, pool.map(lambda program: program.compile(), programs.values()), strict=True))


class Stopwatch(defaultdict):
    """Seconds and counts by name."""

    def __init__(self) -> None:
        super().__init__(float)

    @contextlib.contextmanager
    def timing(self, name: str) -> Iterator[None]:
        """Adds a block's duration to `time/NAME`, and labels it in a profiler trace."""
        started = time.perf_counter()
        try:
            with jax.profiler.TraceAnnotation(name):
                yield
        finally:
            self[f"time/{name}"] += time.perf_counter() - started


class Replica:
    """The engine's compiled programs, on the devices of one model's mesh."""

    def __init__(self, model: Transformer, settings: Sampling) -> None:
        self.model, self.settings, self.spent = model, settings, Stopwatch()
        self._programs: dict[tuple[str, int], jax.stages.Compiled] = {}

    @contextlib.contextmanager
    def loaded(self, params: Params) -> Iterator[None]:
        """Holds weights and an empty cache, and frees both afterwards."""
        if not self._programs:
            with self.spent.timing("compile"):
                self._programs = _compiled(self.model, self.settings)
        release_memory()
        self._params, self._cache = params, self._programs["empty", 0]()
        self._held = np.full((self.settings.cache_rows, self.settings.max_context + 1), -1)
        try:
            yield
        finally:
            del self._params, self._cache
            release_memory()

    def sizes(self, program: str) -> list[int]:
        """The batch sizes for which a program is compiled, smallest first."""
        return [size for name, size in self._programs if name == program]

    def prefill(self, wanted: Mapping[int, Sequence[int]]) -> None:
        """Makes each row hold its tokens, copying the longest prefix that any row has and computing the rest."""
        pending = {row: np.array(tokens, int) for row, tokens in wanted.items()}
        with self.spent.timing("prefill"):
            while pending:
                starts: dict[int, int] = {}
                coming: list[bytes] = []
                for row, tokens in pending.items():
                    have = self._copy_prefix(row, tokens)
                    worth = tokens[: have + WORTH_WAITING].tobytes()
                    if have == len(tokens) or not any(other.startswith(worth) for other in coming):
                        starts[row] = have
                        coming.append(tokens.tobytes())
                self._append({row: (start, pending.pop(row)) for row, start in starts.items()})
            jax.block_until_ready(self._cache)

    def decode(self, slots: engine.Slots, stops: jax.Array, how: engine.Distribution, least: int) -> engine.Decoded:
        """Decodes a chunk, and brings it to the host."""
        with self.spent.timing("decode"):
            self._cache, out = self._programs["decode", len(slots.row)](
                self._params, self._cache, slots, stops, how, least
            )
            out = jax.device_get(out)
        for slot in np.flatnonzero(out.count):
            start, count = slots.position[slot], out.count[slot]
            self._held[slots.row[slot], start : start + count] = [slots.token[slot], *out.tokens[slot, : count - 1]]
        self.spent["tokens/decode"] += int(out.count.sum())
        return out

    def _copy_prefix(self, row: int, tokens: np.ndarray) -> int:
        common = (self._held[:, : len(tokens) + 1] == [*tokens, -2]).argmin(1)
        source, length = int(common.argmax()), int(common.max())
        if length > common[row]:
            self._cache = self._programs["fork", 0](self._cache, source, row, length)
        self._held[row, :length], self._held[row, length:] = tokens[:length], -1
        return length

    def _append(self, texts: Mapping[int, tuple[int, np.ndarray]]) -> None:
        pieces = [(row, at) for row, (start, tokens) in texts.items() for at in range(start, len(tokens), PIECE)]
        pieces.sort(key=lambda piece: piece[1])  # A call's attention runs as far as its furthest piece.
        while pieces:
            size = max(
                size for size in self.sizes("append") if size <= max(len(pieces) + size // 4, self.sizes("append")[0])
            )
            rows, tokens = np.zeros(size, np.int32), np.zeros((size, PIECE), np.int32)
            positions = np.full_like(tokens, -1)
            for index, (row, at) in enumerate(pieces[:size]):
                piece = texts[row][1][at : at + PIECE]
                rows[index], tokens[index, : len(piece)] = row, piece
                positions[index, : len(piece)] = range(at, at + len(piece))
                self._held[row, at : at + len(piece)] = piece
            self._cache = self._programs["append", size](self._params, self._cache, rows, tokens, positions)
            self.spent["tokens/prefill"] += int((positions >= 0).sum())
            pieces = pieces[size:]


def common_prefix(a: Any, b: Any) -> int:
    """How many tokens two sequences begin with alike."""
    length = min(len(a), len(b))
    return int(np.append(np.equal(a[:length], b[:length]), False).argmin())
