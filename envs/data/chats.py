"""The chats of a file, for the warm-up."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from envs.chat.messages import folded, read_chat, read_tools
from envs.data.rows import Table, nested, pick, read_rows
from envs.protocol import Message


class StoredChat(NamedTuple):
    """A chat from a file. `trained` has the places among its `messages` of the replies to learn."""

    place: str
    messages: Sequence[Message]
    tools: list[dict[str, Any]]
    trained: list[int]


def read_chats(table: Table) -> Iterator[StoredChat]:
    """A chat for each row's `messages` and optional `tools`. A reply whose `weight` is 0 is not trained on."""
    count = 0
    for place, row in read_rows(table, ["messages"]):
        tools = tools_of(row, place)
        messages = messages_of(pick(row, "messages", place), "messages", place, tools)
        replies = [at for at, message in enumerate(messages) if message["role"] == "assistant"]
        if any(optional(messages[at], "weight") not in (None, 0, 1) for at in replies):
            raise ValueError(f"{place}: a message's weight must be 0 or 1.")
        trained = [at for at in replies if at and optional(messages[at], "weight") != 0]
        if not trained:
            raise ValueError(f"{place} has no reply of the assistant to learn from.")
        if empty := [at for at in trained if not messages[at]["content"] and "tool_calls" not in messages[at]]:
            raise ValueError(f"{place}: message {empty[0] + 1} is an empty reply. Give it content, or a weight of 0.")
        count += 1
        yield StoredChat(place, messages, tools, trained)
    if not count:
        raise ValueError(f"{table} holds no chats.")


def messages_of(cell: Any, column: str, place: str, tools: Sequence[Message] = ()) -> Sequence[Message]:
    """The messages that a cell holds."""
    return read_chat(_listed(cell), f"{place}: {column!r}", tools)


def tools_of(row: Mapping[str, Any], place: str) -> list[dict[str, Any]]:
    """The schemas in a row's `tools`, if it has any."""
    return read_tools(_listed(optional(row, "tools") or []), f"{place}: 'tools'")


def optional(record: Mapping[str, Any], name: str) -> Any:
    """A field whatever the case of its name, or None."""
    return next((value for key, value in record.items() if folded(key) == name), None)


def _listed(cell: Any) -> Any:
    return [] if cell == "[]" else nested(cell)
