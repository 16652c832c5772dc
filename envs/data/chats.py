"""Chats in OpenAI's `messages` form, as chat templates want them."""

import json
import unicodedata
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from envs.data.rows import Table, fold, nested, pick, read_rows

ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
MESSAGE_FIELDS = ("name", "tool_calls", "tool_call_id", "reasoning_content")
"""What chat templates read of a message, besides its role and its content."""


class StoredChat(NamedTuple):
    """A chat from a file. `trained` has the places among its `messages` of the replies to learn."""

    place: str
    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]]
    trained: list[int]


def read_chats(table: Table) -> Iterator[StoredChat]:
    """A chat for each row's `messages` and optional `tools`. A reply whose `weight` is 0 is not trained on."""
    count = 0
    for place, row in read_rows(table, ["messages"]):
        raw = _objects(pick(row, "messages", place), "messages", place)
        messages = read_messages(raw, "messages", place)
        replies = [at for at, message in enumerate(messages) if message["role"] == "assistant"]
        if any(optional(raw[at], "weight") not in (None, 0, 1) for at in replies):
            raise ValueError(f"{place}: a message's weight must be 0 or 1.")
        trained = [at for at in replies if at and optional(raw[at], "weight") != 0]
        if not trained:
            raise ValueError(f"{place} has no reply of the assistant to learn from.")
        if empty := [at for at in trained if not messages[at]["content"] and "tool_calls" not in messages[at]]:
            raise ValueError(f"{place}: message {empty[0] + 1} is an empty reply. Give it content, or a weight of 0.")
        count += 1
        yield StoredChat(place, messages, read_tools(row, place), trained)
    if not count:
        raise ValueError(f"{table} holds no chats.")


def read_messages(value: Any, column: str, place: str) -> list[dict[str, Any]]:
    """The messages that a cell holds."""
    return [with_parsed_calls(read_message(message, place), place) for message in _objects(value, column, place)]


def read_tools(row: Mapping[str, Any], place: str) -> list[dict[str, Any]]:
    """The schemas in a row's `tools`, if it has any."""
    return _objects(optional(row, "tools") or [], "tools", place)


def read_message(message: Mapping[str, Any], place: str) -> dict[str, Any]:
    """A message with a known role, and with its content as one text."""
    role = unicodedata.normalize("NFKC", str(pick(message, "role", place))).lower().strip(" .:")
    if role not in ROLES:
        raise ValueError(f"{place} has the role {role!r}; expected one of {', '.join(ROLES)}.")
    if optional(message, "function_call"):
        raise ValueError(f"{place} has a function_call, which is the older form. Write it as tool_calls.")
    # Parquet gives every message the fields of all, with None for those that it lacks.
    others = {key: value for key in MESSAGE_FIELDS if (value := optional(message, key))}
    content = optional(message, "content") if "tool_calls" in others else pick(message, "content", place)
    if isinstance(content, list):
        if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
            raise ValueError(f"{place} has content that is not text. Only text is supported.")
        content = "".join(part["text"] for part in content)
    if isinstance(content, dict):
        raise ValueError(f"{place} has content that is an object; expected text.")
    return {"role": ROLES[role], "content": "" if content is None else str(content), **others}


def with_parsed_calls(message: dict[str, Any], place: str) -> dict[str, Any]:
    """OpenAI spells a call's arguments as JSON text, which a template would quote a second time."""
    if "tool_calls" not in message:
        return message
    calls = []
    for call in _objects(message["tool_calls"], "tool_calls", place):
        name, arguments = pick(call, "function.name", place), pick(call, "function.arguments", place)
        try:
            arguments = json.loads(arguments or "{}") if isinstance(arguments, str) else arguments
        except ValueError as error:
            raise ValueError(f"{place}: the arguments of a call of {name!r} are not JSON: {error}.") from None
        if not isinstance(name, str) or not isinstance(arguments, dict):
            raise ValueError(f"{place}: a call needs a name, and arguments that are a JSON object.")
        calls.append({**call, "type": "function", "function": {"name": name, "arguments": arguments}})
    return message | {"tool_calls": calls}


def optional(record: Mapping[str, Any], name: str) -> Any:
    """A field whatever the case of its name, or None."""
    return next((value for key, value in record.items() if fold(key) == name), None)


def _objects(value: Any, name: str, place: str) -> list[dict[str, Any]]:
    items = [] if value == "[]" else nested(value)
    if not (isinstance(items, list) and all(isinstance(item, dict) for item in items)):
        raise ValueError(f"{place}: {name!r} is {value!r:.60}; expected a list of objects.")
    return items
