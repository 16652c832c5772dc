"""Continuous batching, on the host: which episodes decode next, and what the KV cache must do for them first.

A `Replica` keeps the queues and the cache of one copy of the model. The `Scheduler` moves a host's episodes between its
replicas and their environments, so that no tool holds up the device. An episode goes from waiting to parked (its
reset), ready, pending and the batch, and then to parked again (its step), from where it is ready or finished.
"""

import itertools
import math
import queue
import threading
import time
from array import array
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from models.stopwatch import count
from sampling.driver import Driver, Job
from sampling.engine.forward import DecodeBatch, DecodeOutput, ForwardBatch
from sampling.engine.kv_cache import CachedSequence, PrefixCache, RouteLog, common_prefix
from sampling.engine.layout import Layout
from sampling.engine.next_token import STOPPED
from sampling.engine.state_cache import StateCache
from sampling.episode import Episode
from sampling.settings import Sampling
from sampling.token_rollout import TokenRollout

FEW_STEPS = 16
"""The most tokens that a row decodes before the host looks again, if another episode may be ready to join it."""
WORTH_WAITING = 8
"""An episode waits for another's prefill only to save at least this many tokens."""
SLOW = 1.0
"""An episode that has waited so many seconds for its environment is evicted from a full cache, to admit a new one."""
GRACE = 0.01
"""Seconds that a batch with free slots waits for one more result: a quick tool is worth it, a slow one is not."""
PATIENCE = 5.0
"""Seconds that a deterministic batch waits for an environment which may itself be waiting for that batch."""


class Interrupted(Exception):
    """Sampling was asked to stop, as on a preemption."""


class Piece(NamedTuple):
    """One row of a prefill batch: consecutive tokens of one sequence.

    Attributes:
        start: The position of the first token. `table` is the sequence's page table.
        states: For a model with recurrent layers, the cache entries that it reads its state from and writes it to.
    """

    start: int
    tokens: list[int]
    table: array
    states: tuple[int, int]


class Replica:
    """The queues and the KV cache of one copy of the model.

    `choose` picks a batch from the ready episodes. Each `prepare` then lists the page `copies` and prefill `pieces`
    that bring some of them into the cache, until none is `pending`. That takes several rounds if they share a prefix.

    Attributes:
        waiting: The episodes that have not been admitted yet.
        parked: Those whose environment is at work, with the time at which each began to wait, longest ago first.
        ready: Those that need tokens. `batch` has the ones among them that are in the cache, with room to decode.
        sequences: The pages of each episode that has any.
    """

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.waiting: deque[TokenRollout] = deque()
        self.parked: dict[TokenRollout, float] = {}
        self.ready: dict[TokenRollout, None] = {}
        self.begin(None)

    def begin(self, version: int | None) -> None:
        """Empties the cache for a new set of weights. New tokens are marked with its `version`, if it has one.

        The episodes stay in their queues, and their contexts will be prefilled again. Any planned batch is dropped.
        """
        self.version = version
        layout, a, page = self.layout, self.layout.model.architecture, self.layout.model.backend.page
        self.cache = PrefixCache(layout.pages, page)
        self.states = StateCache(*layout.states) if a.recurrent else None
        self.routes = RouteLog(a, layout.pages, page) if a.experts and layout.settings.replay_routes else None
        self.sequences: dict[TokenRollout, CachedSequence] = {}
        self.pending: list[TokenRollout] = []
        self.batch: dict[TokenRollout, None] = {}
        self.copies: list[tuple[int, int]] = []
        self.pieces: deque[Piece] = deque()
        self._prefilling: list[list[Piece]] = []
        self._resident: set[TokenRollout] = set()  # Those that have been in a batch, and not released since.
        self._crowded = False  # Whether an allocation has found the cache full.

    def unfinished(self) -> list[TokenRollout]:
        """Returns its parked, ready and waiting episodes, as a new list."""
        return [*self.parked, *self.ready, *self.waiting]

    def can_admit(self) -> bool:
        """Returns whether an episode is waiting, and fewer than `Layout.rows` are parked or ready."""
        return bool(self.waiting) and len(self.parked) + len(self.ready) < self.layout.rows

    def choose(self, player: str) -> None:
        """Sets `pending` to the ready episodes of `player` that fill the free slots of the batch.

        A lower `Request.rank` goes first, and then fewer turns. Only those are chosen that have the stop strings of the
        batch, or of the first in that order if the batch is empty. The rest stay ready.
        """
        # Earlier turns go first: their tools start sooner, and the episodes finish together. But once the cache has
        # been full, those in it go before all others, or each would push out the next.
        own = (rollout for rollout in self.ready if rollout.player == player and rollout not in self.batch)
        order = sorted(own, key=lambda r: (self._crowded and r not in self._resident, r.request.rank, len(r.turns)))
        alike = [rollout for rollout in order if rollout.stops == next(iter(self.batch or order)).stops]
        self.pending = alike[: self.layout.slots - len(self.batch)]

    def uncached(self, rollout: TokenRollout) -> int:
        """Returns an upper bound on how many of a ready episode's tokens must be prefilled."""
        sequence = self.sequences.get(rollout)
        return len(rollout.context) - (sequence.length if sequence and sequence.tokens is rollout.context else 0)

    def prepare(self) -> None:
        """Moves pending episodes to the batch, and lists the `copies` and `pieces` that their contexts still need.

        Each reuses the longest prefix that the cache has. One that shares new tokens with another stays pending until
        that one has been prefilled, so each distinct token is computed once. The last token is left for decoding.

        One for which no room can be made leaves `pending` and stays ready, for a later `choose`. Making room may evict
        other episodes. The pieces count as cached at once, so the caller must run the copies and then all the pieces
        before it calls this again or decodes.
        """
        # Maps a prefix that is being prefilled to its owner, and to offsets where waiting sequences diverge from it.
        prefilling: dict[tuple, tuple[CachedSequence, list[int]]] = {}
        later, filled, full = [], [], False
        self.copies = []
        for rollout in self.pending:
            if full and rollout not in self._resident:
                continue
            sequence, length = self._cached_sequence(rollout), len(rollout.context) - 1
            source, reused = self.cache.match_prefix(sequence, length) if sequence.length < length else (None, length)
            page_start = sequence.length - sequence.length % self.cache.page_size
            prefix = (
                self.cache.last_full_page(sequence),
                *sequence.tokens[page_start : min(reused + WORTH_WAITING, length)],
            )
            if reused < length and prefix in prefilling:
                first, branch_offsets = prefilling[prefix]
                branch_offsets.append(reused + common_prefix(first.tokens[reused:-1], sequence.tokens[reused:-1]))
                later.append(rollout)
            elif self._make_room(rollout, length + min(rollout.room(), self.layout.model.backend.steps)):
                if source is not None and reused > sequence.length:
                    self.copies.append((source.index, sequence.page_table[reused // self.cache.page_size]))
                # Others that share this whole context, such as the rest of its group, may be admitted only later.
                is_shared = not rollout.turns or rollout.request.branches
                branch_offsets = [length] if is_shared else []
                if reused < length:
                    prefilling[prefix] = sequence, branch_offsets
                filled.append((sequence, reused, length, branch_offsets))
                self.batch[rollout] = None
                self._resident.add(rollout)
            else:
                full = True
        pieces: list[Piece] = []
        for sequence, reused, length, branch_offsets in filled:
            marks = (
                self.states.plan(sequence, reused, length, branch_offsets)
                if self.states
                else [(reused, 0), (length, 0)]
            )
            pieces += self._split_into_pieces(sequence, marks)
        # Only now, or an episode would copy a page before the device has filled it.
        for sequence, _, length, _ in filled:
            self.cache.commit(sequence, length)
        self.pending = later
        # A call's attention runs as far as its furthest piece, and a piece needs those before it.
        self.pieces = deque(sorted(pieces, key=lambda piece: piece.start))

    def page_pairs(self) -> np.ndarray:
        """Returns `copies` as the padded array of (source, target) pages that the copy program takes.

        If routes are recorded, it also copies those of each page, so call it once for each run of that program.
        """
        pairs = self.layout.empty_copies()
        pairs[: len(self.copies)] = np.reshape(self.copies, (-1, 2))
        if self.routes:
            for source, target in self.copies:
                self.routes.copy(source, target)
        return pairs

    def next_pieces(self, size: int) -> ForwardBatch:
        """Removes up to `size` of the queued pieces, and returns them as the input of a prefill, padded to `size` rows.

        The batch is remembered for `prefilled`, even if it is all padding.
        """
        batch: Any = self.layout.empty_prefill_batch(size)
        offsets = np.arange(batch.tokens.shape[1])
        taken = [self.pieces.popleft() for _ in range(min(size, len(self.pieces)))]
        self._prefilling.append(taken)
        for index, (start, tokens, table, states) in enumerate(taken):
            batch.page_table[index, : len(table)], batch.state_indices[index] = table, states
            batch.tokens[index, : len(tokens)] = tokens
            batch.position[index, : len(tokens)] = start + offsets[: len(tokens)]
            count("tokens/prefill", len(tokens))
        return batch

    def prefilled(self, results: Sequence[Any]) -> None:
        """Stores which experts the prefilled tokens chose, given the result of each batch of `next_pieces`.

        `results` has one entry for each batch since the last call, in order. It is ignored if routes are not recorded.
        """
        batches, self._prefilling = self._prefilling, []
        if self.routes:
            for pieces, routes in zip(batches, results, strict=True):
                for piece, own in zip(pieces, routes, strict=False):
                    self.routes.write(piece.table, piece.start, own[: len(piece.tokens)])

    def decode_batch(self, size: int) -> DecodeBatch:
        """Returns the batch as the input of the decode program, padded to `size` rows.

        `size` must be at least the batch's length. A row may decode `backend.steps` tokens if the batch holds all of
        the replica's episodes, and otherwise `FEW_STEPS`, but never more than its `room`.
        """
        slots: Any = self.layout.empty_decode_batch(size)
        is_everyone = not (self.parked or self.waiting) and len(self.batch) == len(self.ready)
        steps = self.layout.model.backend.steps if is_everyone else FEW_STEPS
        for slot, rollout in enumerate(self.batch):
            table, script = self.sequences[rollout].page_table, rollout.script(steps)
            slots.page_table[slot, : len(table)] = table
            if self.states:
                slots.state_indices[slot] = self.states.entries(self.sequences[rollout])
            slots.scripted[slot, : len(script)] = script
            slots.token[slot], slots.position[slot] = rollout.context[-1], len(rollout.context) - 1
            slots.key[slot], slots.num_sampled[slot] = rollout.request.key(rollout.branch), rollout.sampled
            slots.max_tokens[slot], slots.stop_state[slot] = min(rollout.room(), steps), rollout.stop_state
        return slots

    def record(self, out: DecodeOutput) -> list[TokenRollout]:
        """Gives each episode of the batch its decoded tokens, commits them to the cache, and empties the batch.

        Args:
            out: The decode program's output for `decode_batch`, on the host. Its rows of padding are ignored.

        Returns:
            The episodes whose turn is over. They keep their pages but are now in no queue, so the caller must `park`
                them. The others stay ready.
        """
        columns = (column.tolist() for column in (out.count, out.stop_state, out.tokens, out.logp, out.entropy))
        over = []
        if self.routes:
            self._pass_on_routes(self.routes, out)
        if out.top is not None:
            for rollout, length, ids, top_logp in zip(self.batch, out.count, *out.top, strict=False):
                rollout.add_top(ids[:length], top_logp[:length])
        for rollout, sketch, length, state, tokens, logp, entropy in zip(
            self.batch, out.sketch, *columns, strict=False
        ):
            rollout.add_sketch(sketch)
            rollout.stop_state = 0 if state == STOPPED else state
            if rollout.extend(tokens[:length], logp[:length], entropy[:length], state == STOPPED, self.version):
                over.append(rollout)
                del self.ready[rollout]
            self.cache.commit(self.sequences[rollout], self.sequences[rollout].length + length)
            count("tokens/decode", length)
        if self.states:
            self.states.decoded(self.sequences[rollout] for rollout in self.batch)
        self.batch = {}
        return over

    def release(self, rollout: TokenRollout) -> None:
        """Frees an episode's pages and recurrent state, if it has any. It stays in whichever queue it is in."""
        if rollout in self.sequences:
            if self.states:
                self.states.free(self.sequences[rollout])
            self.cache.free(self.sequences.pop(rollout))
            self._resident.discard(rollout)

    def _cached_sequence(self, rollout: TokenRollout) -> CachedSequence:
        """Returns an episode's entry in the cache. It makes one if there is none, or if a new segment has begun."""
        if rollout not in self.sequences or self.sequences[rollout].tokens is not rollout.context:
            self.release(rollout)
            self.sequences[rollout] = CachedSequence(rollout.context, cache_salt=rollout.player)
        return self.sequences[rollout]

    def _split_into_pieces(self, sequence: CachedSequence, marks: Sequence[tuple[int, int]]) -> Iterator[Piece]:
        """Yields the prefill pieces between consecutive `marks`, each a (position, state entry) pair."""
        size, table = self.layout.piece, sequence.page_table[:]
        for (start, first), (end, target) in itertools.pairwise(marks):
            for at in range(start, end, size):
                source = first if at == start else target
                yield Piece(at, sequence.tokens[at : min(at + size, end)], table, (source, target))

    def _pass_on_routes(self, log: RouteLog, out: Any) -> None:
        """Gives each episode of the batch the experts' routes that it lacks, up to its newest input token."""
        for rollout, length, routes in zip(self.batch, out.count, out.routes, strict=False):
            sequence = self.sequences[rollout]
            log.write(sequence.page_table, sequence.length, routes[:length])
            rollout.add_routes(partial(log.read, sequence.page_table, end=sequence.length + length), self.version)

    def _make_room(self, rollout: TokenRollout, length: int) -> bool:
        """Allocates pages for `length` tokens of an episode, evicting others if need be. Returns whether it could.

        It also allocates a recurrent state, if the model has them. The first episode of a batch always succeeds, so
        sampling never fails for lack of cache. A failure does not undo its evictions, and an episode that was not in
        the cache before also loses the prefix that it had matched.
        """
        sequence, victims = self.sequences[rollout], self._eviction_order(rollout)
        while not ((not self.states or self.states.allocate(sequence)) and self.cache.allocate(sequence, length)):
            self._crowded = True
            if (victim := next(victims, None)) is None:
                if rollout not in self._resident:
                    self.release(rollout)
                return False
            count("tokens/evicted", self.sequences[victim].length)
            self.release(victim)
        return True

    def _eviction_order(self, rollout: TokenRollout) -> Iterator[TokenRollout]:
        """Yields the episodes that may be evicted to make room for `rollout`, and never one that is in the batch.

        First come those that are neither parked nor ready, then the parked ones, longest ago first, and then the ready
        ones, most turns first. If `rollout` is not in the cache yet and the batch is not empty, it may evict only the
        first kind, and those that have been parked for over `SLOW` seconds.
        """
        urgent = rollout in self._resident or not self.batch
        candidates = [other for other in self.sequences if other not in self.parked and other not in self.ready]
        candidates += [other for other, since in self.parked.items() if urgent or time.monotonic() - since > SLOW]
        if urgent:
            candidates += sorted(self.ready, key=lambda other: len(other.turns))[::-1]
        for other in candidates:
            if other in self.sequences and other is not rollout and other not in self.batch:
                yield other


class Scheduler:
    """Admits a host's episodes to its replicas, and parks each while its environment works in the background.

    Args:
        play: Makes the coroutine that plays a new rollout.
        interrupted: It is asked often. Once it returns true, `gather` raises `Interrupted`.

    Attributes:
        finished: The episodes that have ended.
    """

    def __init__(
        self,
        replicas: Sequence[Replica],
        settings: Sampling,
        play: Callable[[TokenRollout], Job],
        interrupted: Callable[[], bool],
    ) -> None:
        self.replicas, self.settings, self.interrupted, self._play = replicas, settings, interrupted, play
        self.finished: list[Episode] = []
        self._driver = Driver(settings.timeout)
        self._recent: set[TokenRollout] = set()  # Those parked so lately that a batch may wait for them.

    def busy(self) -> bool:
        """Returns whether any episode is unfinished."""
        return any(replica.waiting or replica.parked or replica.ready for replica in self.replicas)

    def park(self, replica: Replica, rollout: TokenRollout) -> None:
        """Runs a rollout's coroutine in the background, to open its environment or have it answer a reply.

        It returns at once. The rollout must be in none of the replica's queues, and is parked until `gather` takes it
        back. One that has no `job` gets a new one from `play`.
        """
        replica.parked[rollout] = time.monotonic()
        self._recent.add(rollout)
        job, rollout.job = rollout.job or self._play(rollout), None
        self._driver.run(rollout, job)

    def gather(self, idle: bool) -> bool:
        """Admits waiting episodes, and makes those ready whose environment has answered. Ended ones go to `finished`.

        It waits at most `GRACE` for each result, but under `sampling.deterministic` it waits for the parked episodes.

        Args:
            idle: Whether the devices have nothing to do, so that even a slow environment is worth a short wait.

        Returns:
            Whether more results are about to arrive. An accelerator does not wait for them all: once there is a whole
                prefill batch, it runs that while the host tokenises the rest.

        Raises:
            Interrupted: `interrupted` returned true. An error that a job raised is also raised here.
        """
        while True:
            for replica in self.replicas:
                self._admit(replica)
            self._collect(idle)
            if not any(replica.can_admit() for replica in self.replicas):
                return bool(self._recent)

    def close(self) -> None:
        """Closes the environments of unfinished episodes, all at once, and waits. Nothing can run afterwards."""
        self._driver.close()
        unfinished = [rollout.env for replica in self.replicas for rollout in replica.unfinished()]
        closers = []
        for env in {own for parent in unfinished for own in (parent, *parent.copies)}:
            if env.thread is None:  # It has nothing to close, but its job may be about to open it.
                env.abort(self.settings.timeout)
            else:
                closers.append(threading.Thread(target=env.abort, args=[self.settings.timeout], daemon=True))
        for closer in closers:
            closer.start()
        for closer in closers:
            closer.join()

    def _admit(self, replica: Replica) -> None:
        """Takes episodes from a replica's queue while it has room. One that has no context yet is opened first."""
        while replica.can_admit():
            rollout = replica.waiting.popleft()
            if rollout.segments:
                replica.ready[rollout] = None
            else:
                self.park(replica, rollout)

    def _collect(self, idle: bool) -> None:
        """Takes back the parked episodes whose jobs have stopped, and raises any error of theirs, or `Interrupted`.

        Under `sampling.deterministic` it waits for as long as `_expects_more`. Otherwise it waits `GRACE` at a time,
        while a newly parked episode could fill a free slot, or while the devices are `idle` and none has come back. It
        leaves `_recent` non-empty only if it stopped early so that a whole prefill batch can run.
        """
        arrived: dict[TokenRollout, list[TokenRollout]] = {}
        parked = sum(len(replica.parked) for replica in self.replicas)
        free_slots = sum(max(replica.layout.slots - len(replica.ready), 0) for replica in self.replicas)
        layouts = [replica.layout for replica in self.replicas]
        overlaps = not self.settings.deterministic and any(layout.model.backend.batched for layout in layouts)
        tokens_to_fill_prefill = (
            sum(layout.prefill_sizes[-1] * layout.piece for layout in layouts) if overlaps else math.inf
        )
        arriving = False
        try:
            while len(arrived) < parked and not self.interrupted():
                worth_waiting = (self._recent and len(arrived) < free_slots) or (idle and not arrived)
                waits = (bool(worth_waiting) and tokens_to_fill_prefill > 0) or self.settings.deterministic
                try:
                    rollout, job, result = self._driver.stopped.get(waits, GRACE)
                except queue.Empty:
                    arriving = bool(worth_waiting) and not waits
                    if self.settings.deterministic and self._expects_more(arrived):
                        continue
                    break
                if isinstance(result, BaseException):
                    raise result
                arrived[rollout] = result
                if result and result[0].episode is None:  # The job has paused at a `Decode` of these rollouts.
                    result[0].job = job
                self._recent.discard(rollout)
                if overlaps and rollout.job:
                    tokens_to_fill_prefill -= next(
                        own.uncached(rollout) for own in self.replicas if rollout in own.parked
                    )
        finally:
            if not arriving:
                self._recent.clear()
            for replica in self.replicas:  # In the order of parking, which owes nothing to timing.
                for rollout in [rollout for rollout in replica.parked if rollout in arrived]:
                    self._requeue(replica, rollout, arrived[rollout])
        if self.interrupted():
            raise Interrupted

    def _expects_more(self, arrived: Collection[TokenRollout]) -> bool:
        """Returns whether a parked episode that has not `arrived` is still worth waiting for.

        Each is, unless its environment sets `waits_for_others` and has been parked for `PATIENCE` seconds. Such a one
        may not come back until another's turn has been sampled.
        """
        return any(
            not getattr(rollout.env.env, "waits_for_others", False) or time.monotonic() - since < PATIENCE
            for replica in self.replicas
            for rollout, since in replica.parked.items()
            if rollout not in arrived
        )

    def _requeue(self, replica: Replica, rollout: TokenRollout, changed: list[TokenRollout]) -> None:
        """Takes back a parked rollout. `changed` are the rollouts that its job finished, or left ready to decode.

        A finished one goes to `finished` and frees its pages, and `rollout` itself becomes ready. Any others go to the
        front of `waiting`, while the prefix that they share is still in the cache. If `rollout` is not among `changed`,
        it keeps its pages and is in no queue until a job returns it.
        """
        del replica.parked[rollout]
        for one in changed:
            if one.episode:
                self.finished.append(one.episode)
                replica.release(one)
            elif one is rollout:
                replica.ready[rollout] = None
            else:
                replica.waiting.appendleft(one)
