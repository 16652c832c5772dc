"""The host's side of one copy of the model: which episodes decode next, and what its cache must do for them first."""

import time
from array import array
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from models.stopwatch import count
from sampling.decoding.engine import Decoded, Pieces, Slots
from sampling.decoding.kv_cache import Lease, Prefixes
from sampling.decoding.layout import STEPS, Layout
from sampling.decoding.stops import STOPPED
from sampling.playing.rollout import Rollout

WORTH_WAITING = 8
"""An episode waits for another's prefill only to save at least this many tokens."""
SLOW = 1.0
"""Seconds after which an episode that waits for its environment must leave a full cache to one that could begin."""


class Piece(NamedTuple):
    """Tokens to prefill from position `start`, into the pages of `table`."""

    start: int
    tokens: list[int]
    table: array


class Replica:
    """Each of its episodes is waiting to be admitted, parked while its environment works, or ready to decode.

    A batch is chosen from the ready ones. Each `prepare` then lists the `copies` and `pieces` that bring some of them
    into the cache, until none is `pending`. It takes several rounds when they share a prefix.

    Attributes:
        parked: When each began to wait, longest ago first.
        leases: The pages of each admitted episode that has any.
        batch: Those that are in the cache, with room to decode.
    """

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.waiting: deque[Rollout] = deque()
        self.parked: dict[Rollout, float] = {}
        self.ready: dict[Rollout, None] = {}
        self.begin(None)

    def begin(self, version: int | None) -> None:
        """Starts on a set of weights, with an empty cache."""
        self.version = version
        self.cache = Prefixes(self.layout.pages, self.layout.model.backend.page)
        self.leases: dict[Rollout, Lease] = {}
        self.pending: list[Rollout] = []
        self.batch: dict[Rollout, None] = {}
        self.copies: list[tuple[int, int]] = []
        self.pieces: deque[Piece] = deque()
        self._resident: set[Rollout] = set()
        self._crowded = False

    def unfinished(self) -> list[Rollout]:
        """All of its episodes."""
        return [*self.parked, *self.ready, *self.waiting]

    def can_admit(self) -> bool:
        """Whether an episode waits for a place that is free."""
        return bool(self.waiting) and len(self.parked) + len(self.ready) < self.layout.rows

    def choose(self, player: str) -> None:
        """Begins a batch, of one player's episodes with the same stop strings."""
        # Earlier turns go first: their tools start sooner, and the episodes finish together. But once the cache has
        # been full, those in it go before all others, or each would push out the next.
        own = (rollout for rollout in self.ready if rollout.player == player)
        order = sorted(own, key=lambda r: (self._crowded and r not in self._resident, r.request.rank, len(r.turns)))
        self.pending = [rollout for rollout in order if rollout.stops == order[0].stops][: self.layout.slots]

    def prepare(self) -> None:
        """Moves pending episodes to the batch, reusing the longest prefix that the cache has of each."""
        claims, later, pieces, filled, full = set[tuple](), [], [], [], False
        self.copies = []
        for rollout in self.pending:
            if full and rollout not in self._resident:
                continue
            lease, length = self._lease(rollout), len(rollout.context) - 1
            source, have = self.cache.match(lease, length) if lease.length < length else (None, length)
            page_start = lease.length - lease.length % self.cache.size
            claim = self.cache.parent(lease), *lease.text[page_start : min(have + WORTH_WAITING, length)]
            if have < length and claim in claims:
                later.append(rollout)
            elif self._make_room(rollout, length + min(rollout.room(), STEPS)):
                if source is not None and have > lease.length:
                    self.copies.append((source.number, lease.table[have // self.cache.size]))
                if have < length:
                    claims.add(claim)
                    pieces += self._cut(lease, have, length)
                filled.append((lease, length))
                self.batch[rollout] = None
                self._resident.add(rollout)
            else:
                full = True
        for lease, length in filled:  # Only now, or an episode would copy a page before the device has filled it.
            self.cache.commit(lease, length)
        self.pending = later
        # A call's attention runs as far as its furthest piece, and a piece needs those before it.
        self.pieces = deque(sorted(pieces, key=lambda piece: piece.start))

    def page_pairs(self) -> np.ndarray:
        """The copies for the device."""
        pairs = self.layout.empty_copies()
        pairs[: len(self.copies)] = np.reshape(self.copies, (-1, 2))
        return pairs

    def next_pieces(self, size: int) -> Pieces:
        """Takes up to `size` pieces for the device."""
        batch: Any = self.layout.empty_pieces(size)
        offsets = np.arange(batch.tokens.shape[1])
        for index in range(min(size, len(self.pieces))):
            start, tokens, table = self.pieces.popleft()
            batch.table[index, : len(table)] = table
            batch.tokens[index, : len(tokens)] = tokens
            batch.position[index, : len(tokens)] = start + offsets[: len(tokens)]
            count("tokens/prefill", len(tokens))
        return batch

    def slots(self, size: int) -> Slots:
        """The batch for the device."""
        slots: Any = self.layout.empty_slots(size)
        for slot, rollout in enumerate(self.batch):
            table, script = self.leases[rollout].table, rollout.script(STEPS)
            slots.table[slot, : len(table)] = table
            slots.script[slot, : len(script)] = script
            slots.token[slot], slots.position[slot] = rollout.context[-1], len(rollout.context) - 1
            slots.key[slot], slots.index[slot] = rollout.request.key(rollout.branch), rollout.sampled
            slots.room[slot], slots.state[slot] = rollout.room(), rollout.stop_state
        return slots

    def record(self, out: Decoded) -> list[Rollout]:
        """Ends the batch with what it decoded. Returns the episodes whose turn is over, which are no longer ready."""
        columns = (column.tolist() for column in (out.count, out.state, out.tokens, out.logp, out.entropy))
        over = []
        for rollout, length, state, tokens, logp, entropy in zip(self.batch, *columns, strict=False):
            rollout.stop_state = 0 if state == STOPPED else state
            if rollout.extend(tokens[:length], logp[:length], entropy[:length], state == STOPPED, self.version):
                over.append(rollout)
                del self.ready[rollout]
            self.cache.commit(self.leases[rollout], self.leases[rollout].length + length)
            count("tokens/decode", length)
        self.batch = {}
        return over

    def release(self, rollout: Rollout) -> None:
        """Takes back an episode's pages."""
        if rollout in self.leases:
            self.cache.release(self.leases.pop(rollout))
            self._resident.discard(rollout)

    def _lease(self, rollout: Rollout) -> Lease:
        if rollout not in self.leases or self.leases[rollout].text is not rollout.context:  # It began a new segment.
            self.release(rollout)
            self.leases[rollout] = Lease(rollout.context, player=rollout.player)
        return self.leases[rollout]

    def _cut(self, lease: Lease, start: int, end: int) -> list[Piece]:
        size, table = self.layout.model.backend.piece, lease.table[:]
        return [Piece(at, lease.text[at : min(at + size, end)], table) for at in range(start, end, size)]

    def _make_room(self, rollout: Rollout, length: int) -> bool:
        """Reserves pages, evicting others if need be. The first of a batch always succeeds, so sampling never fails."""
        victims = self._victims(rollout)
        while not self.cache.reserve(self.leases[rollout], length):
            self._crowded = True
            if (victim := next(victims, None)) is None:
                if rollout not in self._resident:
                    self.release(rollout)
                return False
            count("tokens/evicted", self.leases[victim].length)
            self.release(victim)
        return True

    def _victims(self, rollout: Rollout) -> Iterator[Rollout]:
        """Who gives up pages for an episode, in order. One that is not in the cache yet displaces only the slow."""
        urgent = rollout in self._resident or not self.batch
        candidates = [other for other, since in self.parked.items() if urgent or time.monotonic() - since > SLOW]
        if urgent:
            candidates += sorted(self.ready, key=lambda other: len(other.turns))[::-1]
        for other in candidates:
            if other in self.leases and other is not rollout and other not in self.batch:
                yield other
