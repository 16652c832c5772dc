"""The memory of a credit that has one: a part of the state, which learns from each step's groups."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from rl.credit import Group
from rl.credit.levels import first_memory, updated_memory
from rl.credit.presets import resolve
from rl.groups import by_group, largest_shape, padded_shape, to_group
from rl.run import hosts
from rl.run.metrics import Metrics
from rl.settings import Settings
from rl.sketches import turn_sketches
from rl.state import State
from sampling.episode import Episode
from sampling.settings import player_of


class Remember:
    """Starts and updates `State.memory`. In a game, each seat that learns has a memory of its own."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self._credit = settings, resolve(settings.credit)
        self._shape = largest_shape(settings.batch.group, settings.forks, settings.sampling)
        self._seats = settings.seats_played_by("policy", "own")
        self._update = jax.jit(lambda memory, groups: updated_memory(self._credit, memory, groups))

    def start(self) -> Any:
        """The memory of step 0, or None if the credit has none."""
        if self._credit.init is None:
            return None
        memory = hosts.on_first(lambda: jax.device_get(first_memory(self._credit)))
        return dict.fromkeys(self._seats, memory) if self._seats else memory

    def check(self, memory: Any) -> None:
        """Refuses to go on without a memory that the credit needs, since it would act as at step 0."""
        if self._credit.init and memory is None:
            raise ValueError("This credit has a memory, which a state holds. Call advantages(episodes, state).")

    def __call__(self, state: State, episodes: Sequence[Episode]) -> tuple[State, Metrics]:
        """The state with a memory that has seen some episodes, which its weights must have sampled."""
        if self._credit.init is None:
            return state, {}
        self.check(state.memory)
        if not self._seats:
            memory = self._learned(state, state.memory, episodes)
            return state.replace(memory=memory), self._metrics("", memory)
        memories, metrics = {}, Metrics()
        for seat in self._seats:
            memories[seat] = self._learned(state, state.memory[seat], [e for e in episodes if e.seat == seat])
            metrics |= self._metrics(f"seat/{seat}/", memories[seat])
        return state.replace(memory=memories), metrics

    def _learned(self, state: State, memory: Any, episodes: Sequence[Episode]) -> Any:
        if not (groups := by_group(episodes)):
            return memory
        policy = state.players[player_of(self._settings.seats, episodes[0].seat)].policy
        size, shape = self._credit.sketch, padded_shape(episodes, self._shape)
        sketches = turn_sketches(policy, episodes, size) if size else {}

        def padded(group: Sequence[Episode]) -> Group:
            plain = to_group(group, shape)
            sketch = {"sketch": _table(group, sketches, (*shape[:2], size))} if size else {}
            return plain.replace(annotations={**plain.annotations, **sketch})

        def update() -> Any:
            learned = jax.device_get(self._update(memory, _stacked(list(map(padded, groups)))))
            if any(np.isnan(leaf).any() for leaf in jax.tree.leaves(learned)):
                raise ValueError(f"The credit's memory has NaN at step {state.step + 1}. Try rl.credit.check_credit.")
            return learned

        return hosts.on_first(update)

    def _metrics(self, prefix: str, memory: Any) -> Metrics:
        shown = self._credit.metrics(memory) if self._credit.metrics else {}
        return {f"{prefix}credit/{name}": float(value) for name, value in shown.items()}


def _table(group: Sequence[Episode], sketches: Mapping[Episode, np.ndarray], shape: tuple[int, ...]) -> np.ndarray:
    table = np.zeros(shape, np.float32)
    for row, episode in zip(table, group, strict=False):
        if episode in sketches:
            row[: len(sketches[episode])] = sketches[episode]
    return table


def _stacked(groups: Sequence[Group]) -> Group:
    """Some groups with one more leading axis. What only some of them have by name is 0 in the others."""
    for field in ("turn_rewards", "outcome_rewards", "turn_info", "annotations"):
        zeros = {name: np.zeros_like(x) for group in groups for name, x in getattr(group, field).items()}
        groups = [group.replace(**{field: zeros | getattr(group, field)}) for group in groups]
    return jax.tree.map(lambda *arrays: np.stack(arrays), *groups)
