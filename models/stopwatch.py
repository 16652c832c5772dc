"""Where the time goes."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping

import jax

from models.programs import Programs, Traces, compiled

Spent = dict[str, float]
"""The seconds (`time/...`) and the tokens (`tokens/...`) that a call took. Functions return it with their result."""


class Stopwatch(defaultdict):
    """Gathers what one call spends."""

    def __init__(self) -> None:
        super().__init__(float)

    def add(self, spent: Mapping[str, float]) -> None:
        """Counts what an inner call spent."""
        for name, amount in spent.items():
            self[name] += amount

    @contextlib.contextmanager
    def timing(self, name: str) -> Iterator[None]:
        """Adds a block's duration to `time/NAME`, and labels it in a profiler trace."""
        started = time.perf_counter()
        try:
            with jax.profiler.TraceAnnotation(name):
                yield
        finally:
            self[f"time/{name}"] += time.perf_counter() - started

    def programs(self, trace_all: Callable[..., Traces], *arguments: Hashable) -> Programs:
        """`models.programs.compiled`, which adds to `time/compile` only if it does compile."""
        misses, clock = compiled.cache_info().misses, Stopwatch()
        with clock.timing("compile"):
            programs = compiled(trace_all, *arguments)
        if compiled.cache_info().misses > misses:
            self.add(clock)
        return programs


def added(*parts: Mapping[str, float]) -> Spent:
    """What several calls spent together."""
    total = Stopwatch()
    for spent in parts:
        total.add(spent)
    return dict(total)
