"""Tool calls as text, for a policy whose chat template has no form for them or that was taught another."""

import dataclasses
import itertools
import json
from collections.abc import Mapping, Sequence
from typing import Any

from envs.formats import Format, Llama, Qwen, Schemas, Tagged, Terse
from envs.protocol import Message, Prompt


class PromptedQwen(Qwen):
    """Qwen's calls with any template: the system prompt lists the tools, and results come as the user's messages."""

    def prompt(self, system: str, question: str, tools: Schemas, max_calls: int) -> Prompt:
        listed = listing(tools, '<tool_call>{"name": "tool_name", "arguments": {...}}</tool_call>') if tools else ""
        return super().prompt("\n".join(filter(None, [system, listed])), question, (), max_calls)

    def observe(self, results: Sequence[str]) -> list[Message]:
        return Terse().observe(results)


def listing(tools: Schemas, example: str) -> str:
    """Tells the policy of some tools, and of how to call one."""
    functions = (json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    return "\n".join(["You have these tools:", *functions, f"To call one, write {example}."])


def written_call(format: Format, name: str, arguments: Mapping[str, Any] | str) -> str:
    """The text that a format reads as this call. A user's own format gets Qwen's. Text is JSON as someone wrote it."""
    if isinstance(format, Terse) and not isinstance(arguments, str):
        if len(arguments) > 1:
            raise ValueError(f"A call of {name} has several arguments, and Terse writes one. Use a format with JSON.")
        return f"<{name}>{next(iter(arguments.values()), '')}</{name}>"
    key = "args" if isinstance(format, Tagged) else "parameters" if isinstance(format, Llama) else "arguments"
    given = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    call = f'{{"name": {json.dumps(name, ensure_ascii=False)}, "{key}": {given}}}'
    tag = "tool" if isinstance(format, Tagged) else "tool_call"
    return call if isinstance(format, Llama) else f"<{tag}>{call}</{tag}>"


def calls_as_text(format: Format, messages: Sequence[Message]) -> list[Message]:
    """Messages with each call written into its reply, and each run of results wrapped as the format wraps them.

    A format whose results are messages of the tool leaves all that to the chat template.
    """
    if format.observe([""])[0]["role"] == "tool":
        return list(messages)
    return results_as_text(format, [with_written_calls(format, message) for message in messages])


def results_as_text(format: Format, messages: Sequence[Message]) -> list[Message]:
    """Messages with each run of results wrapped as the format wraps them."""
    wrapped: list[Message] = []
    for role, run in itertools.groupby(messages, lambda message: message["role"]):
        alike = list(run)
        wrapped += format.observe([message["content"] for message in alike]) if role == "tool" else alike
    return wrapped


def with_written_calls(format: Format, message: Message) -> Message:
    """A message whose calls are part of its text."""
    functions = (call["function"] for call in message.get("tool_calls", ()))
    calls = "".join(written_call(format, function["name"], function["arguments"]) for function in functions)
    kept = {name: value for name, value in message.items() if name != "tool_calls"}
    return kept | {"content": message["content"] + calls}


def chat_prompt(format: Format, messages: Sequence[Message], tools: Schemas, max_calls: int = 1) -> Prompt:
    """A whole chat in a format, with whatever that adds to the system prompt and its stop strings."""
    systems = list(itertools.takewhile(lambda message: message["role"] == "system", messages))
    opening = format.prompt("\n\n".join(message["content"] for message in systems), "", tools, max_calls)
    chat = [*opening.messages[:-1], *calls_as_text(format, messages[len(systems) :])]
    return dataclasses.replace(opening, messages=chat, format=format)
