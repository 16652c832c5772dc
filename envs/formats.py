"""How a policy writes calls and answers, and how results come back. Parsers never raise and take linear time."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from envs.parsing import Block, blocks, json_call, parameters_of, without_thinking, xml_call
from envs.protocol import Call, Message, Prompt, Reply, Turn

Schemas = Sequence[Mapping[str, Any]]

_PYTHON_TAG = "<|python_tag|>"


class Format(Protocol):
    """A call format. `tools` are OpenAI function schemas.

    In the shipped formats, a tag inside a call's argument is part of that argument, and JSON that nests deeper than 32
    levels is malformed. `Terse` and `Tagged` return results in a user's message, inside `<result>` tags, and escape
    any such tag that a result holds. `Qwen` and `Llama` return them as messages of the role `tool`.
    """

    def prompt(self, system: str, question: str, tools: Schemas, max_calls: int) -> Prompt:
        """Opens an episode."""

    def parse(self, reply: Reply, tools: Schemas) -> Turn:
        """The reply's answer, and its calls with empty results. A malformed call's result says what is wrong."""

    def observe(self, results: Sequence[str]) -> list[Message]:
        """The messages that carry one turn's results."""

    def tags(self, turn: Turn) -> tuple[str, ...]:
        """The tags, in order, that this turn holds when well formed."""


@dataclass(frozen=True)
class Terse:
    """`<search>query</search>` and `<answer>…</answer>`: a tag names a tool and holds its first argument.

    It is the shortest format, which suits very small models. The system prompt explains it.
    """

    def prompt(self, system: str, question: str, tools: Schemas, max_calls: int) -> Prompt:
        lines = [_usage(tool["function"]) for tool in tools]
        if lines:
            lines = ["To use a tool, write its tag. The result comes back inside <result></result>.", *lines]
        guide = "\n".join([*lines, "Give your final answer, and nothing else, inside <answer></answer>."])
        stops = [f"</{tool['function']['name']}>" for tool in tools if max_calls == 1]
        messages = _opening(f"{system}\n{guide}" if system else guide, question)
        return Prompt(messages, (*stops, "</answer>"), guide=guide)

    def parse(self, reply: Reply, tools: Schemas) -> Turn:
        known = parameters_of(tools)

        def call(name: str, body: str) -> Call:
            return Call(name, dict.fromkeys(_first_argument(known[name]), body), "")

        found = blocks(reply.text, ["answer", *known])
        calls = [call(tag, body) if closed else _unclosed(tag) for tag, body, closed in found if tag != "answer"]
        text = without_thinking(reply.text)
        if tools and not found and (other := re.search(r"<(\w{1,64})>", text)) and f"</{other[1]}>" in text:
            calls = [Call(other[1], {}, "")]
        return Turn(reply, tuple(calls), _last_answer(found, reply))

    def observe(self, results: Sequence[str]) -> list[Message]:
        return _in_result_tags(results)

    def tags(self, turn: Turn) -> tuple[str, ...]:
        return tuple(call.name for call in turn.calls if call.name) or ("answer",)


@dataclass(frozen=True)
class Tagged:
    """The paper's format: `<reasoning>`, then JSON in `<tool>` or an `<answer>`. The system prompt explains it."""

    def prompt(self, system: str, question: str, tools: Schemas, max_calls: int) -> Prompt:
        lines = [system, "Begin every reply by thinking inside <reasoning></reasoning>."]
        if tools:
            lines += ["You have these tools:", *(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)]
            lines.append('To call one, write <tool>{"name": "tool_name", "args": {"argument": "value"}}</tool>.')
            lines.append(f"Make at most {max_calls} per reply. Results come back inside <result></result>.")
        lines.append("Give your final answer, and nothing else, inside <answer></answer>.")
        stop = ("</tool>", "</answer>") if tools and max_calls == 1 else ("</answer>",)
        return Prompt(_opening("\n".join(lines).strip(), question), stop, thinking=("<reasoning>", "</reasoning>"))

    def parse(self, reply: Reply, tools: Schemas) -> Turn:
        found = blocks(reply.text, ["tool", "answer"], thinking=("think", "reasoning"))
        calls = [json_call(body, "args") if closed else _unclosed(tag) for tag, body, closed in found if tag == "tool"]
        return Turn(reply, tuple(calls), _last_answer(found, reply))

    def observe(self, results: Sequence[str]) -> list[Message]:
        return _in_result_tags(results)

    def tags(self, turn: Turn) -> tuple[str, ...]:
        return ("reasoning", *(("tool",) * len(turn.calls) or ("answer",)))


@dataclass(frozen=True)
class Qwen:
    """Native to Qwen: JSON in `<tool_call>`, or Qwen3-Coder's XML there. A reply with no call is the answer."""

    def prompt(self, system: str, question: str, tools: Schemas, max_calls: int) -> Prompt:
        return Prompt(_opening(system, question), ("</tool_call>",) if tools and max_calls == 1 else (), tools)

    def parse(self, reply: Reply, tools: Schemas) -> Turn:
        def call(body: str) -> Call:
            return xml_call(body, tools) if body.startswith("<function") else json_call(body, "arguments")

        found = blocks(reply.text, ["tool_call"])
        calls = tuple(call(body) if closed else _unclosed(tag) for tag, body, closed in found)
        return Turn(reply, calls, None if calls else _whole_answer(reply))

    def observe(self, results: Sequence[str]) -> list[Message]:
        return [{"role": "tool", "content": result} for result in results]

    def tags(self, turn: Turn) -> tuple[str, ...]:
        return ("tool_call",) * len(turn.calls)


@dataclass(frozen=True)
class Llama:
    """Native to Llama 3.1 and later: a JSON object with a name is one call, and any other reply is the answer."""

    def prompt(self, system: str, question: str, tools: Schemas, max_calls: int) -> Prompt:
        return Prompt(_opening(system, question), tools=tools)

    def parse(self, reply: Reply, tools: Schemas) -> Turn:
        text = reply.text.strip()
        if json_call(text.removeprefix(_PYTHON_TAG), "parameters").error:  # In a sound call, a tag is an argument's.
            text = re.sub(r"(?s)\A.*?</think>|\A<think>.*", "", text).strip()
        if tools and text.startswith(("{", _PYTHON_TAG)) and not _is_nameless_json(text):
            return Turn(reply, (json_call(text.removeprefix(_PYTHON_TAG), "parameters"),))
        return Turn(reply, answer=_whole_answer(reply))

    def observe(self, results: Sequence[str]) -> list[Message]:
        return [{"role": "tool", "content": result} for result in results]

    def tags(self, turn: Turn) -> tuple[str, ...]:
        return ()


def _opening(system: str, question: str) -> list[Message]:
    user = {"role": "user", "content": question}
    return [{"role": "system", "content": system}, user] if system else [user]


def _first_argument(parameters: Mapping[str, Any]) -> list[str]:
    return list(parameters.get("properties", ()))[:1]


def _usage(function: Mapping[str, Any]) -> str:
    """A line that shows how `Terse` calls a tool, and says what it does."""
    name, parameters = function["name"], function.get("parameters", {})
    first = _first_argument(parameters)
    if set(parameters.get("required", ())) - set(first):
        raise ValueError(f"{name} needs more than its first argument. Use a format with JSON calls.")
    return " ".join([f"<{name}>{''.join(first)}</{name}>", *function.get("description", "").split()])


def _in_result_tags(results: Sequence[str]) -> list[Message]:
    escaped = (re.sub(r"<(/?result)>", r"&lt;\1&gt;", result) for result in results)
    return [{"role": "user", "content": "\n".join(f"<result>{result}</result>" for result in escaped)}]


def _last_answer(found: Sequence[Block], reply: Reply) -> str | None:
    """An unclosed answer counts, unless a limit cut it short."""
    answers = [body for tag, body, closed in found if tag == "answer" and (closed or not reply.cut)]
    return answers[-1].rpartition("<answer>")[2].strip() if answers else None


def _whole_answer(reply: Reply) -> str | None:
    return None if reply.cut else without_thinking(reply.text).strip() or None


def _unclosed(tag: str) -> Call:
    return Call("", {}, f"close the call with </{tag}>.", "malformed")


def _is_nameless_json(text: str) -> bool:
    try:
        return not {"name", "parameters"} & set(json.loads(text))
    except (ValueError, RecursionError):
        return False
