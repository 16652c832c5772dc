"""Checks the parts of a request against its maker's own models, and refuses each field that nothing here reads."""

import functools
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import pydantic

from envs.api.requests import PENALTIES, SAMPLING, ApiError
from envs.runtime.extras import require

SHARED = {*SAMPLING, *PENALTIES, "stream", "metadata", "chat_template_kwargs", "enable_thinking"}
"""Fields that mean in every API what they mean in a chat completion. Clients send those it lacks as `extra_body`."""


@dataclass(frozen=True)
class Record:
    """One kind of JSON object in a request.

    Attributes:
        model: The dotted name of its type in its maker's package.
        taken: The fields that are obeyed, or that cannot change the reply.
        neutral: Fields that cannot be obeyed, with the values at which they ask for nothing.
        unchecked: Values that the model is shown in place of the client's. They are for fields that are read apart,
            and those that the model demands and its maker's server does not.
    """

    model: str
    taken: Collection[str]
    neutral: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)
    unchecked: Mapping[str, Any] = field(default_factory=dict)

    def read(self, given: Any, place: str = "") -> dict[str, Any]:
        """The `taken` fields of the object at a place in a request. One that is null counts as absent."""
        if not isinstance(given, dict):
            raise invalid(place, given, "Expected an object.")
        opening = f"{place}." if place else ""
        fields = {name: value for name, value in given.items() if value is not None}
        for name, value in fields.items():
            if name in self.neutral and value not in self.neutral[name]:
                raise unsupported(opening + name, value)
            if name not in self.neutral and name not in self.taken:
                raise unknown(opening + name)
        try:
            _adapter(self.model).validate_python({**fields, **self.unchecked}, strict=True)
        except pydantic.ValidationError as error:
            first = error.errors()[0]
            name = str(first["loc"][0])
            raise invalid(opening + name, fields.get(name), f"{first['msg']}.") from None
        return {name: value for name, value in fields.items() if name in self.taken}


def one_of(kinds: Mapping[str, Record], given: Any, place: str, default: str | None = None) -> dict[str, Any]:
    """An object, as the record that its `type` names. With no `type` it has the `default`."""
    if not isinstance(given, dict):
        raise invalid(place, given, "Expected an object.")
    kind = given.get("type") or default
    if not isinstance(kind, str) or kind not in kinds:
        raise unsupported(f"{place}.type", kind, f" Expected one of: {', '.join(kinds)}.")
    return kinds[kind].read(given | {"type": kind}, place)


def entries(given: Any, place: str) -> Iterator[tuple[Any, str]]:
    """Each entry of a list, with its place."""
    if not isinstance(given, list):
        raise invalid(place, given, "Expected a list.")
    return ((entry, f"{place}[{number}]") for number, entry in enumerate(given))


def text_of(content: Any, place: str) -> str:
    """Text, or parts of text. As in any chat, those stand on lines of their own."""
    if isinstance(content, str):
        return content
    return "\n".join(_text_of_part(part, at) for part, at in entries(content, place))


def invalid(place: str, value: Any, reason: str) -> ApiError:
    return ApiError(400, f"{place}={value!r:.40} is not valid. {reason}", param=place)


def unsupported(place: str, value: Any, hint: str = "") -> ApiError:
    return ApiError(400, f"{place}={value!r:.40} is not supported.{hint}", param=place)


def unknown(place: str) -> ApiError:
    """The field's value is not repeated, since it could be anything, such as a key."""
    return ApiError(400, f"{place:.120} is not supported.", param=f"{place:.120}")


def _text_of_part(part: Any, place: str) -> str:
    match part:
        case {"type": "text" | "input_text" | "output_text" | "reasoning_text" | "summary_text", "text": str(text)}:
            return text
        case {"type": "refusal", "refusal": str(text)}:
            return text
    raise unsupported(place, part, " Only text is.")


@functools.cache
def _adapter(model: str) -> pydantic.TypeAdapter:
    module, _, name = model.rpartition(".")
    try:
        return pydantic.TypeAdapter(getattr(require(module, "agents"), name))
    except ModuleNotFoundError as error:
        raise ApiError(501, str(error)) from None
