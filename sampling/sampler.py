"""Samples episodes on all the devices, from a copy of the weights."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax

from models.stopwatch import Spent
from models.transformer import Params
from sampling.chat.tokens import Chat
from sampling.decoding.distribution import Distribution
from sampling.decoding.layout import Layout
from sampling.decoding.stops import stop_table
from sampling.episode import Episode
from sampling.flight import Flight
from sampling.settings import SHARED, Request, Sampling


@dataclass(frozen=True)
class Sampler:
    """Plays episodes with a model."""

    layout: Layout
    chat: Chat = field(compare=False)

    @property
    def settings(self) -> Sampling:
        return self.layout.settings

    def sample(
        self,
        params: Params,
        requests: Sequence[Request],
        how: Distribution | None = None,
        interrupted: Callable[[], bool] = bool,
        others: Mapping[str, Params] | None = None,
    ) -> tuple[list[Episode], Spent]:
        """This host's share of the episodes and their forks, in order of group, seat, sample and branch.

        `others` are the weights of seats that have their own. Every host of the mesh must call this together, with the
        same requests.
        """
        with contextlib.closing(Flight(self, interrupted)) as flight:
            flight.add(requests)
            _, spent = flight.advance({SHARED: params, **(others or {})}, how)
            return flight.take({request.group for request in requests}), spent

    @functools.cached_property
    def stop_table_on(self) -> Callable[[Any, frozenset[str] | None], jax.Array]:
        """The automaton of some stop strings, on a device."""

        @functools.lru_cache(32 * len(self.layout.model.mesh.local_devices))
        def build(device: Any, stops: frozenset[str] | None) -> jax.Array:
            table = self.layout.empty_stops()
            if stops is not None:
                table[0] = stop_table(self.chat.spellings, stops, self.chat.end_ids, table.shape[-1])
            return jax.device_put(table[None], device)

        return build
