"""Keeps secrets out of what is stored, logged or shown to the policy.

A secret is known by the name that holds it, such as `api_key` or `HF_TOKEN`, or by its place in a URL or a header.
"""

import contextlib
import functools
import inspect
import os
import re
import traceback
import urllib.parse
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

MASK = "[secret]"
SHORTEST = 6
"""A shorter secret is not looked for in a text, where it would match ordinary words."""
LONG = 20
"""A secret of this length is no part of a task."""
DEPTH, WIDTH = 4, 64
"""How far from a function its secrets are looked for, and the most items of a container that is searched."""

_SERVICE = r"(?:api|access|private|secret)[_-]?key|(?:api|auth)[_-]?token|(?:api|client)[_-]?secret|authorization"
_SERVICE_NAME = re.compile(rf"(?:{_SERVICE})$", re.IGNORECASE)
_SURE_NAME = re.compile(
    rf"(?:{_SERVICE}|access[_-]?token|password|passwd|credentials?|cookie|_headers)$", re.IGNORECASE
)
_LIKELY_NAME = re.compile(r"(?:(?<![a-z])(?:key|auth)|token|secret)$", re.IGNORECASE)
"""Games have secrets and tables have keys, so under these names a text must also look made up."""
_MADE_UP = re.compile(r"(?=.{24}|(?=.{8}).*[\d-])[\w.+/=~-]+")
_NAME_IN_CODE = re.compile(r"[\w-]+(?:\.(?:[a-z0-9_]+|_?[A-Z][a-zA-Z]*))+|[a-z]+(?:_(?:[a-z]{1,12}|v?\d{1,4}))+")
_OF_DATA = re.compile(r"(?:answer|sort|split|primary|foreign|group|label|column|text|prompt|question)_key$")
_IN_URL = re.compile(r"://[^/\s:@]{0,256}:([^/\s@]{1,256})@|[?&]([\w-]{1,64})=([^&\s'\"]+)")
_ASSIGNED = re.compile(r"""\b([\w-]{1,64})["']? ?[=:] ?(?=["']?(?:Bearer |Basic )?([^\s"'&,;)}]{1,512}))""")


def is_secret(name: object, value: object) -> bool:
    """Whether a value that goes by this name is a secret.

    Under a name such as `api_key` or `password`, any text is. Under one that only ends in `key`, `token` or `secret`,
    it must be one word of at least 24 characters, or of at least 8 with a digit or a hyphen. Even then it is none if
    it looks like a name in code, such as `fold_number_2`, or stands under a key of data, such as `answer_key`.
    """
    if not (isinstance(name, str) and isinstance(value, str) and value):
        return False
    is_likely = _LIKELY_NAME.search(name) and not _OF_DATA.search(name)
    looks_made_up = _MADE_UP.fullmatch(value) and not _NAME_IN_CODE.fullmatch(value)
    return bool(_SURE_NAME.search(name) or (is_likely and looks_made_up))


def masked(text: str, secrets: Iterable[str]) -> str:
    """The text without these secrets, however a URL spells them."""
    quotings = urllib.parse.quote, urllib.parse.quote_plus, functools.partial(urllib.parse.quote, safe="")
    spellings = {*(secrets := list(secrets)), *(quote(one, errors="replace") for one in secrets for quote in quotings)}
    for spelling in sorted(spellings, key=len, reverse=True):
        text = text.replace(spelling, MASK) if len(spelling) >= SHORTEST else text
    return text


def masked_error(text: str, error: BaseException | None = None) -> str:
    """A text about an error, without the secrets that it names itself or that the code which raised it held."""
    return masked(text, {*secrets_in(text), *_in_frames(error), *secrets_of()})


def secrets_in(text: str) -> set[str]:
    """The secrets that an error's text or some source code gives with their names."""
    return {*(value for name, value in _ASSIGNED.findall(text) if is_secret(name, value)), *_in_urls(text)}


def without_secrets(data: Any, name: object = None) -> Any:
    """JSON data with a mask for each secret."""
    if isinstance(data, Mapping):
        return {key: without_secrets(item, key) for key, item in data.items()}
    if isinstance(data, list):
        return [without_secrets(item, name) for item in data]
    if is_secret(name, data):
        return MASK
    return masked(data, [*_in_urls(data), *keys_of(None)]) if isinstance(data, str) else data


def secrets_of(*holders: Any) -> set[str]:
    """The secrets of the environment's variables, and those that some functions or objects hold or name."""
    return {secret for holder in holders for _, secret in _within(None, holder, DEPTH)} | _in_environment()


def keys_of(holder: Any) -> set[str]:
    """Those of `secrets_of` that no text may show. A short token may be what a task is about, and a password a word."""
    found = _within(None, holder, DEPTH)
    held = {secret for name, secret in found if _SERVICE_NAME.search(str(name)) or len(secret) >= LONG}
    return held | {secret for secret in _in_environment() if not re.fullmatch("[a-zA-Z][a-z]{,13}", secret)}


def bound_arguments(function: functools.partial) -> dict[Any, Any]:
    """A partial's positional arguments by name, or by place where they have none."""
    names: list[str] = []
    with contextlib.suppress(TypeError, ValueError):
        parameters = inspect.signature(function.func).parameters.values() if function.args else ()
        names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return {names[place] if place < len(names) else place: value for place, value in enumerate(function.args)}


def closure_of(function: Any) -> dict[str, Any]:
    """The values that a function holds from the functions around it, by name."""
    values = {}
    for place, cell in enumerate(getattr(function, "__closure__", None) or ()):
        with contextlib.suppress(ValueError):  # A cell may be empty.
            values[function.__code__.co_freevars[place]] = cell.cell_contents
    return values


def _in_environment() -> frozenset[str]:
    return _in_variables(tuple(os.environ.items()))


@functools.lru_cache(maxsize=1)
def _in_variables(variables: tuple[tuple[str, str], ...]) -> frozenset[str]:
    return frozenset(secret for name, value in variables for _, secret in _within(name, value, 0))


def _in_urls(text: str) -> list[str]:
    found = _IN_URL.findall(text) if "://" in text or "?" in text else ()
    return [password or value for password, name, value in found if password or is_secret(name, value)]


def _in_frames(error: BaseException | None) -> Iterator[str]:
    for frame, _ in traceback.walk_tb(None if error is None else error.__traceback__):
        named = {name: frame.f_globals[name] for name in frame.f_code.co_names if name in frame.f_globals}
        for name, value in (named | dict(frame.f_locals)).items():
            yield from (secret for _, secret in _within(name, value, 1))


def _within(name: object, value: Any, depth: int) -> Iterator[tuple[object, str]]:
    """The secrets in a value, each with its name."""
    if isinstance(value, str):
        if is_secret(name, value):  # A header's value has a word before its secret.
            yield from ((name, secret) for secret in (value.strip(), *filter(_MADE_UP.fullmatch, value.split())))
        elif len(value) < 2048:
            yield from (("api_key", secret) for secret in _in_urls(value))
    elif depth:
        for inner_name, inner in _held(name, value):
            yield from _within(inner_name, inner, depth - 1)


def _held(name: object, value: Any) -> Iterable[tuple[object, Any]]:
    """What a value holds, each with its name. A task's data is the policy's business, whatever it is called."""
    if isinstance(value, functools.partial):
        return [(None, value.func), *bound_arguments(value).items(), *value.keywords.items()]
    if inspect.ismethod(value):
        return [(None, value.__func__), *_held(None, value.__self__)]
    if inspect.isfunction(value):
        return _of_function(value)
    if isinstance(value, dict | list | tuple):
        items = value.items() if isinstance(value, dict) else ((name, item) for item in value)
        return list(items) if len(value) <= WIDTH and name != "info" else ()
    if inspect.ismodule(value) or inspect.isclass(value):
        return ()
    return list(getattr(value, "__dict__", {}).items())[:WIDTH]


def _of_function(function: Any) -> list[tuple[object, Any]]:
    code, space = function.__code__, function.__globals__
    held: list[tuple[object, Any]] = [(name, space[name]) for name in code.co_names if name in space]
    held += closure_of(function).items()
    positional = code.co_varnames[: code.co_argcount]
    held += zip(reversed(positional), reversed(function.__defaults__ or ()), strict=False)
    return [*held, *(function.__kwdefaults__ or {}).items()]
