"""Reads a function's name with any arguments, such as `reward_to_go(gamma=0.9)`. Nothing in the text is run."""

import ast
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple


class NamedCall(NamedTuple):
    """`args` is None for a bare name."""

    name: str
    args: list[Any] | None
    keywords: dict[str, Any]

    def apply(self, function: Callable[..., Any], key: str) -> Any:
        """What the function returns for these arguments."""
        try:
            inspect.signature(function).bind(*self.args or (), **self.keywords)
        except TypeError as error:
            known = ", ".join(inspect.signature(function).parameters) or "no arguments"
            raise ValueError(f"{key}: {self.name} takes {known}, and {error}.") from None
        return function(*self.args or (), **self.keywords)


def read_call(text: str, key: str) -> NamedCall:
    """The name may have dots, and the arguments must be literals."""
    try:
        called = tree = ast.parse(text.strip(), mode="eval").body
        args, keywords = None, {}
        if isinstance(tree, ast.Call):
            called, args = tree.func, list(map(ast.literal_eval, tree.args))
            keywords = {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in tree.keywords}
        if all(map(str.isidentifier, (name := ast.unparse(called)).split("."))):
            return NamedCall(name, args, keywords)
    except (SyntaxError, ValueError, TypeError, RecursionError):
        pass
    raise ValueError(
        f"{key}={text!r:.80} is not valid: expected NAME, NAME(ARGUMENT=VALUE) or MODULE.NAME, with any text in quotes."
    )


def call_preset(text: str, presets: Mapping[str, Callable[..., Any]], key: str) -> Any:
    """What the preset that a text names returns."""
    call = read_call(text, key)
    if call.name not in presets:
        raise ValueError(f"Unknown {key}={text!r}; expected your own, or one of: {', '.join(presets)}.")
    return call.apply(presets[call.name], key)
