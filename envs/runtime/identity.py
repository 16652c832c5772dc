"""Tells functions apart through the partials, closures and bound methods that each episode makes of them."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

DEPTH = 6
"""How many wrappers deep to look. A function can hold itself."""


def identity(fn: Callable[..., Any]) -> tuple:
    """A name, then the code of a function and of all the functions that it wraps."""
    codes = list(_parts(fn, DEPTH))
    names = [name for name, _ in codes]
    return next((name for name in names if not name.startswith("_")), names[0]), *codes


def _parts(fn: Any, depth: int) -> Iterator[tuple[str, object]]:
    held: list[Any] = []
    if isinstance(fn, functools.partial):
        yield from _parts(fn.func, depth)
        held = [*fn.args, *fn.keywords.values()]
    else:
        yield (
            getattr(fn, "__name__", type(fn).__name__),
            getattr(fn, "__code__", fn if inspect.isclass(fn) else type(fn)),
        )
        for cell in getattr(fn, "__closure__", None) or ():
            with contextlib.suppress(ValueError):  # A cell may be empty.
                held.append(cell.cell_contents)
        if not inspect.isclass(fn):
            held += list(getattr(fn, "__dict__", {}).values())
    for item in held if depth else ():
        if callable(item):
            yield from _parts(item, depth - 1)
