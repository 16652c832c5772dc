"""From a file and flags to a `ConfigDict`, and from that to the frozen settings that code takes."""

import ast
import dataclasses
import difflib
import inspect
import os
import pkgutil
import runpy
import sys
import traceback
import types
import typing
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from flax.traverse_util import flatten_dict
from ml_collections import ConfigDict

from envs.runtime.user_code import summary
from experiments import configs
from rl.settings import Settings

__all__ = ["load_config"]


def default_config() -> ConfigDict:
    """Every key at its default."""

    def section(record: Any) -> Any:
        values = vars(record) if dataclasses.is_dataclass(record) else record
        return (
            ConfigDict({k: section(v) for k, v in values.items()}, type_safe=False)
            if isinstance(values, dict)
            else record
        )

    return section(Settings())


def load_config(name: str, overrides: Iterable[tuple[str, str]] = ()) -> ConfigDict:
    """A shipped config by name, or any file with a `get_config()`, with (key, text) pairs from the command line."""
    known = [module.name for module in pkgutil.iter_modules(configs.__path__)]
    path = Path(configs.__file__).with_name(f"{name}.py") if name in known else Path(name).expanduser()
    if not path.is_file():
        raise ValueError(f"--config={name} is neither a file nor one of {', '.join(known)}.")
    if name not in known and (folder := str(path.resolve().parent)) not in sys.path:
        sys.path.insert(0, folder)  # As for a script. Its functions may import later, so the folder stays.
    try:
        module = f"{configs.__name__}.{name}" if name in known else path.stem
        config = runpy.run_path(str(path), run_name=module)["get_config"]()
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        raise ValueError(f"{path}{f', line {lines[-1]}' if lines else ''}: {summary(error)}") from None
    if not isinstance(config, ConfigDict):
        raise ValueError(f"{path}: get_config() returned {type(config).__name__}; expected a ConfigDict.")
    optional = {key for key, value in flatten_dict(default_config().to_dict(), sep=".").items() if value is None}
    for key, text in overrides:
        *parents, last = key.split(".")
        with config.unlocked(), config.ignore_type():
            section = config
            for parent in parents:
                if parent not in section:
                    section[parent] = ConfigDict()
                section = section[parent]
                if not isinstance(section, ConfigDict):
                    raise ValueError(f"--config.{key} is not a key: {parent} has no keys of its own.")
            is_text = isinstance(section.get(last), str) or last in ("path", "init", "revision", "metric")
            unsets = text.lower() == "none" and key in optional
            section[last] = text if is_text and not unsets else _literal(text)
    return config


def _literal(text: str) -> Any:
    try:
        return ast.literal_eval(text.capitalize() if text.lower() in ("true", "false", "none") else text)
    except (ValueError, SyntaxError):
        return text


def to_settings(config: ConfigDict) -> Settings:
    """Checks every key and value."""
    return _record(Settings, config.to_dict(), "")


def _record(kind: Any, values: Any, prefix: str) -> Any:
    hints = typing.get_type_hints(kind)
    if not isinstance(values, dict):
        raise ValueError(f"{prefix[:-1]}={values!r} is not valid: it is a section, with the keys {', '.join(hints)}.")
    fields = {}
    for key, value in values.items():
        if key not in hints:
            close = difflib.get_close_matches(key, hints, 1)
            hint = f"Did you mean {prefix}{close[0]}? " if close else ""
            if prefix + key in ("sampling.top_k", "sampling.top_p"):
                hint = (
                    f"Training samples the full distribution, since anything else biases the gradient; use eval.{key}. "
                )
            raise ValueError(f"{prefix}{key} is not a config key. {hint}Known here: {', '.join(hints)}.")
        value = tuple(value) if isinstance(value, list) else os.fspath(value) if isinstance(value, Path) else value
        if dataclasses.is_dataclass(hints[key]):
            value = _record(hints[key], value, f"{prefix}{key}.")
        elif key == "transform" and callable(value):
            raise ValueError(f"{prefix}{key} is a function; expected what it returns, as in optax.lion(1e-5).")
        elif not _fits(value, hints[key]):
            raise ValueError(f"{prefix}{key}={value!r} is not valid: expected {inspect.formatannotation(hints[key])}.")
        fields[key] = value
    return kind(**fields)


def _fits(value: Any, hint: Any) -> bool:
    if typing.get_origin(hint) in (types.UnionType, typing.Union):
        return any(_fits(value, option) for option in typing.get_args(hint))
    if typing.get_origin(hint) is tuple:
        return isinstance(value, tuple) and all(_fits(item, typing.get_args(hint)[0]) for item in value)
    if hint in (int, float):
        return isinstance(value, int | hint) and not isinstance(value, bool)
    return isinstance(value, typing.get_origin(hint) or hint)
