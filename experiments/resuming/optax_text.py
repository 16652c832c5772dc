"""An optax transformation or schedule as text: its parts and their numbers, which optax keeps in closures."""

import inspect
import re
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np
import optax

WRAPPERS = ("chain", "with_extra_args_support", "init_empty_state")
"""Parts that do nothing themselves."""


def is_optax(value: Any) -> bool:
    """Whether a value is a transformation, or one of optax's own schedules."""
    is_schedule = inspect.isfunction(value) and str(value.__module__).startswith("optax.")
    return is_schedule or isinstance(value, optax.GradientTransformation)


def describe(value: Any) -> str:
    """Such as `scale_by_adam(b1=0.9, b2=0.999), scale(step_size=-0.001)`."""
    parts: dict[str, dict[str, None]] = {}
    for name, numbers in _parts(value, ()):
        parts.setdefault(name, {}).update(dict.fromkeys(numbers))
    return ", ".join(f"{name}({', '.join(numbers)})" for name, numbers in parts.items() if name not in WRAPPERS)


def part_names(text: str) -> list[str]:
    """The parts of a description, without their numbers."""
    return sorted(re.findall(r"(\w+)\(", text))


def _parts(value: Any, inside: tuple) -> Iterator[tuple[str, list[str]]]:
    if any(value is outer for outer in inside):
        return
    if inspect.ismethod(value) or inspect.isfunction(value):
        held = vars(value.__self__) if inspect.ismethod(value) else inspect.getclosurevars(value).nonlocals
        numbers = [f"{name}={plain}" for name in sorted(held) if (plain := _numbers(held[name])) not in (None, {}, [])]
        yield value.__qualname__.partition(".")[0], numbers
        children = list(held.values())
    else:
        is_container = isinstance(value, Mapping | list | tuple)
        children = list(value.values() if isinstance(value, Mapping) else value) if is_container else []
    for child in children:
        yield from _parts(child, (*inside, value))


def _numbers(value: Any) -> Any:
    """A number, or the numbers of a container."""
    if isinstance(value, int | float | np.number | np.ndarray | jax.Array):
        return float(value) if np.ndim(value) == 0 and not str(getattr(value, "dtype", "")).startswith("key") else None
    if isinstance(value, Mapping):
        return {key: plain for key, item in value.items() if (plain := _numbers(item)) not in (None, {}, [])}
    if isinstance(value, list | tuple):
        return [plain for item in value if (plain := _numbers(item)) not in (None, {}, [])]
    return None
