"""Where the time goes. Code that spends says so, and only a caller that is `measuring` hears it."""

import contextlib
import contextvars
import time
from collections import defaultdict
from collections.abc import Iterator

import jax

Spent = dict[str, float]
"""Seconds (`time/...`) and counts (`tokens/...`), by name."""

_SPENT = contextvars.ContextVar[Spent]("spent")


@contextlib.contextmanager
def measuring(whole: str | None = None) -> Iterator[Spent]:
    """Gathers what a block spends on this thread, and its duration as `time/WHOLE`. An outer one hears nothing."""
    spent, started = defaultdict[str, float](float), time.perf_counter()
    outer = _SPENT.set(spent)
    try:
        yield spent
    finally:
        _SPENT.reset(outer)
    if whole:
        spent[f"time/{whole}"] = time.perf_counter() - started


def count(name: str, amount: float) -> None:
    """Adds to what is being measured."""
    spent = _SPENT.get({})
    spent[name] = spent.get(name, 0.0) + amount


@contextlib.contextmanager
def timing(name: str) -> Iterator[None]:
    """Counts a block or a function as `time/NAME`, less any compiling within it, and labels it for the profiler."""

    def clock() -> float:
        return time.perf_counter() - _SPENT.get({}).get("time/compile", 0.0)

    started = clock()
    with jax.profiler.TraceAnnotation(name):
        yield
    count(f"time/{name}", clock() - started)
