"""The memory of a credit that has one: a part of the state, which learns from each step's groups.

Such a credit may also ask for a sketch of each turn's gradient, which the sampler makes: see `sampling.engine.sketch`.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from envs.protocol import Suite
from models.devices import host_device
from models.stopwatch import timing
from rl import hosts
from rl.credit import Credit, Group
from rl.credit.levels import first_memory, is_spoilt, updated_memory
from rl.credit.presets import resolve
from rl.groups import MemoryOf, Shape, by_group, largest_shape, padded_shape, tight_shape, to_group
from rl.metrics import Metrics
from rl.settings import Settings
from rl.state import State
from sampling.episode import Episode

FEW_TURNS = 64
"""Under a limit that allows more, `update` gets turns padded to a power of two, to keep the sketches small."""


class CreditMemory:
    """Starts and updates `State.memory`.

    Each seat of a game and each suite of a mixture has rewards of its own, and so a memory under its name.
    """

    def __init__(self, settings: Settings, suite: Suite) -> None:
        self._settings, self._credit = settings, resolve(settings.credit)
        self._shape = largest_shape(settings.largest_group, settings.sampling)
        self._update = _preset_update(settings.credit) if isinstance(settings.credit, str) else _update(self._credit)
        seats = settings.seats_played_by("policy", "own") or [""]
        suites = sorted({str(task.info.get("suite", "")) for task in suite.train})
        self._names = [_name(seat, own) for seat in seats for own in suites]
        self._last: tuple[list, dict[str, Any]] = [], {}

    def start(self) -> Any:
        """Returns the memory of step 0."""
        first = hosts.on_first(lambda: jax.device_get(first_memory(self._credit)))
        return self._as_one(dict.fromkeys(self._names, first))

    def lookup(self, state: State | None, episodes: Sequence[Episode]) -> MemoryOf | None:
        """Returns a function that gives the memory with which to credit each episode of a batch.

        That is the state's, or under `Credit.updates_first` what `update` will make of it, in which case all hosts must
        call this together. With no state, the default credit gets None, and so is its unbiased fallback.
        """
        if state is None and self._settings.credit == Settings.credit:
            return None
        by_name = self._learned(state, episodes) if self._credit.updates_first else self._by_name(state)
        return lambda episode: (
            by_name[name] if (name := _name(*episode.kind)) in by_name else first_memory(self._credit)
        )

    def update(self, state: State, episodes: Sequence[Episode]) -> tuple[State, Metrics]:
        """Lets the memory learn from a batch that the state's weights sampled. Returns the new state and metrics."""
        memories, metrics = self._learned(state, episodes), Metrics()
        for name, memory in memories.items():
            with jax.default_device(host_device()):
                shown = self._credit.metrics(memory) if self._credit.metrics else {}
            metrics |= {"/".join(filter(None, ("credit", name, key))): float(value) for key, value in shown.items()}
        return state.replace(memory=self._as_one(memories)), metrics

    def _by_name(self, state: State | None) -> dict[str, Any]:
        if state is None or state.memory is None:
            raise ValueError("This credit has a memory, which a state holds. Call advantages(episodes, state).")
        return {name: state.memory if self._names == [""] else state.memory[name] for name in self._names}

    def _as_one(self, by_name: dict[str, Any]) -> Any:
        return by_name[""] if self._names == [""] else by_name

    @timing("credit_memory")
    def _learned(self, state: State | None, episodes: Sequence[Episode]) -> dict[str, Any]:
        """Returns each of a state's memories, by name, after it has seen its own episodes of a batch.

        Under `Credit.updates_first` a step asks twice, the second time with copies of the episodes that have their
        advantages. Those share their parts with the originals, and get the first answer again.
        """
        memories = self._by_name(state)
        asked = [*memories.values(), *(part for episode in episodes for part in _parts(episode))]
        before, learned = self._last
        if not (len(asked) == len(before) and all(map(operator.is_, asked, before))):
            by_name = {name: [episode for episode in episodes if _name(*episode.kind) == name] for name in memories}
            learned = {name: self._after(memory, by_name[name]) for name, memory in memories.items()}
            self._last = (asked, learned) if self._credit.updates_first else ([], {})
        else:
            self._last = [], {}  # So that the batch's memory is freed.
        return learned

    def _after(self, memory: Any, episodes: Sequence[Episode]) -> Any:
        """Returns one memory after it has seen some episodes. The first host computes it for all."""
        if not (groups := by_group(episodes)):
            return memory
        # A user's own loop may bring larger groups than the config's.
        episodes_most, turns_most, _ = tight_shape(groups)
        turns = min(self._shape[1], max(FEW_TURNS, 1 << turns_most.bit_length()))
        largest = max(self._shape[0], episodes_most), turns, self._shape[2]
        size, shape = self._credit.sketch, padded_shape(episodes, largest)

        def padded(group: Sequence[Episode]) -> Group:
            plain = to_group(group, shape)
            sketch = {"sketch": _sketches(group, shape, size)} if size else {}
            return plain.replace(annotations={**plain.annotations, **sketch})

        def update() -> Any:
            with jax.default_device(host_device()):
                learned = jax.device_get(self._update(memory, _stacked(list(map(padded, groups)))))
            if is_spoilt(memory, learned):
                raise ValueError("The credit's memory is not finite after this batch. Try check_credit.")
            return learned

        return hosts.on_first(update)


def _update(credit: Credit) -> Callable[[Any, Group], Any]:
    """Jits a new closure, so that a function whose globals changed in a notebook is traced again."""
    return jax.jit(lambda memory, groups: updated_memory(credit, memory, groups))


@functools.cache
def _preset_update(name: str) -> Callable[[Any, Group], Any]:
    """Returns the jitted update of a preset's name, which all trainers in a process share."""
    return _update(resolve(name))


def _parts(episode: Episode) -> list[Any]:
    """Lists the objects from which an episode's row of a group is made, apart from its advantages."""
    annotations = (own for name, own in episode.annotations.items() if name != "advantage")
    return [episode.group, episode.segments, episode.turns, episode.rewards, episode.error, *annotations]


def _name(seat: str | None, suite: str) -> str:
    return "/".join(filter(None, (seat, suite)))


def _sketches(group: Sequence[Episode], shape: Shape, size: int) -> Float[np.ndarray, "G K D"]:
    """Returns a group's sketches, cut or padded to `size` numbers so that their inner products keep their mean.

    An episode that was read from a file has none, and gets zeros.
    """
    table = np.zeros((*shape[:2], size), np.float32)
    for row, episode in zip(table, group, strict=False):
        if episode.valid and episode.sketches is not None:
            own = episode.sketches[: len(episode.turns), :size]
            row[: len(own), : own.shape[1]] = own * np.sqrt(episode.sketches.shape[1] / own.shape[1])
    return table


def _stacked(groups: Sequence[Group]) -> Group:
    """Stacks some groups on a new leading axis. A name that only some of them have is 0 in the others."""
    for field in ("turn_rewards", "outcome_rewards", "turn_info", "annotations"):
        zeros = {name: np.zeros_like(x) for group in groups for name, x in getattr(group, field).items()}
        groups = [group.replace(**{field: zeros | getattr(group, field)}) for group in groups]
    return jax.tree.map(lambda *arrays: np.stack(arrays), *groups)
