"""Lists all that decides what a user's code does: its instructions, and the values and code that it names."""

import ast
import contextlib
import dis
import functools
import hashlib
import importlib.util
import inspect
import re
import sys
import types
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from envs.masking import masked, secrets_in, secrets_of
from envs.runtime.user_code import PACKAGES, is_users

CONSTANTS = (bool, int, float, complex, str, bytes, type(None), type(...))
CHANGING = {"append", "extend", "insert", "add", "update", "setdefault", "pop", "popitem", "remove", "clear", "discard"}
DEEPEST = 30
_first_seen: dict[Any, tuple[Any, list[Any]]] = {}
"""The facts of each piece of state, from before the code ran. The state is kept too, so that no other gets its id."""


def facts(value: Any) -> str:
    """The facts of the user's code that a value of a config leads to. They are the same in every process."""
    walk = _Walk()
    found = list(walk.follow(value, 0, counts=False))
    return masked(repr(found), walk.secrets | secrets_of(value)) if found else ""


class _Walk:
    """What the code itself changes is state, such as a cache or a count of calls. It counts as it was first seen."""

    def __init__(self) -> None:
        self._seen: dict[int, Any] = {}
        self._state: dict[int, set[str]] = {}
        self.secrets: set[str] = set()

    def follow(self, value: Any, depth: int, counts: bool) -> Iterator[Any]:
        """Plain values and the names of library functions are facts where `counts`: if the user's code names them."""
        if (constant := _constant(value)) is not None:
            yield from [constant] * counts
        elif id(value) not in self._seen and depth < DEEPEST:
            self._seen[id(value)] = value
            with contextlib.suppress(Exception):  # Looking into an object can run its own code.
                yield from self._look_into(value, depth + 1, counts)

    def _look_into(self, value: Any, depth: int, counts: bool) -> Iterator[Any]:
        if inspect.isfunction(value) and is_users(value.__globals__.get("__name__"), value.__code__.co_filename):
            yield from self._function(value, depth)
        elif inspect.isclass(value):
            yield from self._class(value, depth) if _is_own_module(value.__module__) else ()
        elif isinstance(value, np.ndarray | np.generic | jax.Array):
            yield from [_digest(value)] * counts
        elif isinstance(value, types.SimpleNamespace) or _is_own_module(type(value).__module__):
            yield from self._class(type(value), depth) if _is_own_module(type(value).__module__) else ()
            fields = value._asdict() if isinstance(value, tuple) else _attributes(value)  # type: ignore[attr-defined]
            yield from self._named(fields, self._state_of_class(type(value)), depth, id(value))
        else:
            if counts and inspect.isfunction(value) and not value.__name__.startswith("_"):
                yield value.__name__
            fixed, changing = _held(value)
            for held in fixed:
                yield from self.follow(held, depth, counts)
            for held in changing:
                is_data = isinstance(value, functools.partial)
                yield from self._as_first_seen(id(held), held, depth) if is_data else self.follow(held, depth, False)

    def _function(self, function: types.FunctionType, depth: int) -> Iterator[Any]:
        codes = list(_nested(function.__code__))
        with contextlib.suppress(OSError, TypeError, SyntaxError):
            self.secrets |= secrets_of(function) | secrets_in(inspect.getsource(function))
        for code in codes:
            yield from _instructions(code)
        names = [name for code in codes for name in code.co_names if not name.startswith("__")]
        spaces = [function.__globals__]
        for space in spaces:
            named = {name: space[name] for name in names if name in space}
            modules = [
                vars(value) for value in named.values() if inspect.ismodule(value) and _is_own_module(value.__name__)
            ]
            spaces += [module for module in modules if not any(module is known for known in spaces)]
            yield from self._named(named, self._state_of(space), depth, id(space))
        defaults = dict(enumerate(function.__defaults__ or ())) | (function.__kwdefaults__ or {})
        state = self._state_of(function.__globals__) | _changed_names(codes)
        yield from self._named(_closure(function), state, depth, id(function))
        yield from self._named(vars(function), {name.lstrip(".") for name in state}, depth, id(function))
        # A list or a dict as a default is usually a cache.
        caches = {name for name, value in defaults.items() if isinstance(value, list | dict | set)}
        yield from self._named(defaults, caches, depth, id(function))

    def _class(self, kind: type, depth: int) -> Iterator[Any]:
        members = {name: m for name, m in vars(kind).items() if inspect.isfunction(m) or not name.startswith("__")}
        yield from self._named(members | dict(enumerate(kind.__bases__)), self._state_of_class(kind), depth, id(kind))

    def _named(self, values: Mapping[Any, Any], state: set, depth: int, owner: int) -> Iterator[Any]:
        """`state` has the names that may change. An attribute's begins with a dot, and says nothing of a variable."""
        for name, value in values.items():
            if name not in state or callable(value):
                yield from self.follow(value, depth, counts=True)
            else:
                is_container = isinstance(value, list | dict | set | np.ndarray) and (owner, name) not in _first_seen
                yield from self._as_first_seen(id(value) if is_container else (owner, name), value, depth)

    def _as_first_seen(self, key: Any, value: Any, depth: int) -> list[Any]:
        if key not in _first_seen:
            _first_seen[key] = (self._seen, value), list(self.follow(value, depth, counts=True))
        return _first_seen[key][1]

    def _state_of_class(self, kind: type) -> set[str]:
        methods = [member for base in kind.__mro__ for member in vars(base).values() if inspect.isfunction(member)]
        return {name.lstrip(".") for method in methods for name in self._state_of(method.__globals__)}

    def _state_of(self, space: dict[str, Any]) -> set[str]:
        """The names that any function or method of a module may change."""
        if id(space) not in self._state:
            values = list(space.values())
            values += [member for kind in values if isinstance(kind, type) for member in vars(kind).values()]
            own = [f for f in values if isinstance(f, types.FunctionType) and f.__globals__ is space]
            running = [function for function in own if function.__name__ not in ("__init__", "__post_init__")]
            self._state[id(space)] = _changed_names(code for f in running for code in _nested(f.__code__))
        return self._state[id(space)]


def _changed_names(codes: Iterable[types.CodeType]) -> set[str]:
    """Names that are assigned, or whose items are, or on which a method such as `append` is called."""
    changed: set[str] = set()
    for code in codes:
        steps = list(dis.get_instructions(code))
        for before, step in zip([steps[0], *steps], steps, strict=False):
            is_cell = step.opname == "STORE_DEREF" and step.argval in code.co_freevars
            if step.opname == "STORE_GLOBAL" or is_cell:
                changed.add(step.argval)
            elif step.opname == "STORE_ATTR":
                changed.add(f".{step.argval}")
            elif step.opname in ("LOAD_ATTR", "LOAD_METHOD") and step.argval in CHANGING:
                changed.add(str(before.argval))
            elif step.opname in ("STORE_SUBSCR", "DELETE_SUBSCR") and step.positions:
                start = step.positions.lineno, step.positions.col_offset
                changed |= {
                    str(s.argval)
                    for s in steps
                    if s.positions and (s.positions.lineno, s.positions.col_offset) == start
                }
    return changed


def _instructions(code: types.CodeType) -> Iterator[Any]:
    """With no trace of lines or of a docstring."""
    steps = [step for step in dis.get_instructions(code) if step.opname not in ("NOP", "EXTENDED_ARG")]
    for step in steps:
        if step.opcode in dis.hasjrel:
            yield step.opname, sum(other.offset < step.argval for other in steps)
        else:
            yield step.opname, _constant(step.argval)
        if step.opname == "IMPORT_NAME":
            yield _own_source(step.argval)


def _own_source(module: str) -> str | None:
    """The syntax of a user's module that a function imports only when it runs."""
    with contextlib.suppress(ImportError, ValueError, OSError, SyntaxError):
        for name in dict.fromkeys([module.partition(".")[0], module]):
            spec = importlib.util.find_spec(name)
            if not spec or not (spec.origin or "").endswith(".py") or not is_users(name, spec.origin or ""):
                return None
        assert spec and spec.origin
        source = ast.unparse(ast.parse(Path(spec.origin).read_bytes()))
        return masked(source, secrets_in(source))
    return None


def _held(value: Any) -> tuple[list[Any], list[Any]]:
    """What a value holds: what is fixed, and what may be its state."""
    if isinstance(value, functools.partial):
        arguments = [*value.args, *value.keywords.values()]
        containers = [argument for argument in arguments if isinstance(argument, list | dict | set)]
        return [value.func, *(a for a in arguments if not isinstance(a, list | dict | set))], containers
    if isinstance(value, dict | ConfigDict):
        return [item for pair in value.items() for item in pair], []
    if isinstance(value, list | tuple):
        return list(value), []
    if inspect.ismethod(value):
        return [value.__func__], [value.__self__]
    if isinstance(value, property):
        return [value.fget], []
    if inspect.isfunction(value):
        return [], [*_closure(value).values(), *vars(value).values()]
    if callable(value) and hasattr(value, "__wrapped__"):  # Under jax.jit, functools.cache or staticmethod.
        return [value.__wrapped__], []
    module = type(value).__module__
    if module.partition(".")[0] in PACKAGES:
        return [], list(getattr(value, "__dict__", {}).values())
    return [], []


def _attributes(value: Any) -> dict[str, Any]:
    slots = {name: getattr(value, name, None) for name in getattr(value, "__slots__", ())}
    return {name: item for name, item in (getattr(value, "__dict__", {}) | slots).items() if not name.startswith("__")}


def _digest(array: Any) -> str:
    is_key = jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)
    values = np.asarray(jax.random.key_data(array) if is_key else array)
    data = repr(values.tolist()).encode() if values.dtype == object else values.tobytes()
    return f"{values.shape} {hashlib.sha256(data).hexdigest()}"


def _closure(function: Any) -> dict[str, Any]:
    return dict(inspect.getclosurevars(function).nonlocals)


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _nested(constant)


def _constant(value: Any) -> str | None:
    """A text for a value that holds nothing but numbers and texts, or else None."""
    if type(value) in (tuple, frozenset, set):
        items = [item for item in map(_constant, value) if item is not None]
        return repr(items if type(value) is tuple else sorted(items)) if len(items) == len(value) else None
    return repr(value) if type(value) in (*CONSTANTS, re.Pattern) else None


def _is_own_module(name: str) -> bool:
    """A config file's module is not among the imported ones, and a notebook's has no file."""
    if name.partition(".")[0] in sys.stdlib_module_names:
        return False
    return is_users(name, getattr(sys.modules.get(name), "__file__", None) or "")
