"""The host loop: admits episodes, decodes those that can go on, and parks those whose environment is at work."""

import queue
import threading
from collections import deque
from collections.abc import Callable, Iterable

import jax

from envs.deadline import in_background
from sampling.engine import Distribution
from sampling.episode import Episode
from sampling.replica import STEPS, Replica, empty_slots
from sampling.rollout import Rollout
from sampling.stops import STOPPED

GRACE = 0.01
"""Seconds that a batch with free slots waits for one more result: a quick tool is worth it, a slow one is not."""


class Interrupted(Exception):
    """Sampling was asked to stop."""


class Scheduler:
    """Plays rollouts to their ends on one replica. Each is waiting, parked, ready or finished."""

    def __init__(self, replica: Replica, stop_table: Callable[[frozenset[str]], jax.Array], how: Distribution) -> None:
        self.replica, self.stop_table, self.how, self.settings = replica, stop_table, how, replica.settings
        self.waiting: deque[Rollout] = deque()
        self.parked: list[Rollout] = []
        self.ready: list[Rollout] = []
        self.finished: list[Episode] = []
        self.rows: dict[Rollout, int] = {}
        self.free = deque(range(self.settings.cache_rows))
        self.results: queue.SimpleQueue[tuple[Rollout, list[Rollout] | BaseException]] = queue.SimpleQueue()

    def run(self, rollouts: Iterable[Rollout], interrupted: Callable[[], bool]) -> list[Episode]:
        """The episodes, forks included, in the order they finished."""
        self.waiting.extend(rollouts)
        try:
            while self.waiting or self.rows:
                self._admit()
                self._collect(interrupted)
                if self.ready and not (self.waiting and self.free):
                    self._decode()
        finally:
            closers = [threading.Thread(target=r.close, daemon=True) for r in (*self.rows, *self.waiting) if r.env]
            for closer in closers:
                closer.start()
            for closer in closers:
                closer.join()
        if interrupted():  # A host that was given no episode must still be heard.
            raise Interrupted
        return self.finished

    def _admit(self) -> None:
        while self.waiting and self.free:
            rollout = self.waiting.popleft()
            self.rows[rollout] = self.free.popleft()
            if rollout.env:
                self.ready.append(rollout)
            else:
                self._park(rollout)

    def _park(self, rollout: Rollout) -> None:
        def work() -> None:
            try:
                self.results.put((rollout, rollout.advance()))
            except BaseException as error:
                self.results.put((rollout, error))

        self.parked.append(rollout)
        in_background(work)

    def _collect(self, interrupted: Callable[[], bool]) -> None:
        """Takes back parked rollouts: all of them when deterministic, and otherwise those that are done."""
        arrived: dict[Rollout, list[Rollout]] = {}
        with self.replica.spent.timing("tools"):
            while not interrupted() and len(arrived) < len(self.parked):
                have = len(self.ready) + len(arrived)
                must = self.settings.deterministic or not have
                try:
                    rollout, result = self.results.get(timeout=GRACE if must or have < self.settings.slots else 0)
                except queue.Empty:
                    if must:
                        continue
                    break
                if isinstance(result, BaseException):
                    self.waiting.extend(fork for forks in arrived.values() for fork in forks)
                    raise result
                arrived[rollout] = result
        for rollout in [rollout for rollout in self.parked if rollout in arrived]:
            self.parked.remove(rollout)
            self.waiting.extendleft(arrived[rollout])  # Forks go first, while their prefix is in the cache.
            if rollout.episode is None:
                self.ready.append(rollout)
            else:
                self.finished.append(rollout.episode)
                self.free.append(self.rows.pop(rollout))
        if interrupted():
            raise Interrupted

    def _decode(self) -> None:
        # Earlier turns go first: their tools start sooner, and the episodes finish together.
        self.ready.sort(key=lambda rollout: len(rollout.turns))
        stops = self.ready[0].stops
        batch = [rollout for rollout in self.ready if rollout.stops == stops][: self.settings.slots]
        self.replica.prefill({self.rows[rollout]: rollout.context[:-1] for rollout in batch})

        slots = empty_slots(min(size for size in self.replica.sizes("decode") if size >= len(batch)))
        for slot, rollout in enumerate(batch):
            script = rollout.script()[:STEPS]
            slots.script[slot, : len(script)] = script
            slots.row[slot], slots.token[slot] = self.rows[rollout], rollout.context[-1]
            slots.position[slot], slots.room[slot] = len(rollout.context) - 1, rollout.room()
            slots.key[slot], slots.index[slot] = rollout.request.key(rollout.branch), rollout.sampled
            slots.state[slot] = rollout.stop_state
        # Returning once a quarter of the rows have stopped gives the next prefill enough to fill its batch.
        out = self.replica.decode(slots, self.stop_table(stops), self.how, least=3 * len(batch) // 4 + 1)

        for slot, rollout in enumerate(batch):
            paused = bool(out.state[slot] == STOPPED)
            rollout.stop_state = 0 if paused else int(out.state[slot])
            tokens, logp, entropy = (x[slot, : out.count[slot]].tolist() for x in (out.tokens, out.logp, out.entropy))
            if rollout.extend(tokens, logp, entropy, paused):
                self.ready.remove(rollout)
                self._park(rollout)
