"""A request as the prompt of a turn, and that turn's reply as the completion that the client gets."""

import dataclasses
import json
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from envs.api.requests import ApiError, ChatRequest
from envs.chat.messages import split_reasoning, with_note
from envs.chat.spelling import offer, spell_out, uses_tools
from envs.formats import Format, Qwen
from envs.protocol import Call, Message, Prompt, Reply

STOP_CHARACTERS = 100
"""The sampler has room for these, beside the tags that open a thinking block."""


@dataclass(frozen=True)
class Completion:
    """A reply in OpenAI's terms.

    Attributes:
        calls: Every call that the policy attempted. Those that are sound have their ids in `call_ids`, in order.
    """

    reply: Reply
    content: str | None
    reasoning: str
    calls: tuple[Call, ...]
    call_ids: tuple[str, ...]

    @property
    def finish_reason(self) -> str:
        return "length" if self.reply.cut else "tool_calls" if self.call_ids else "stop"

    def sent_calls(self) -> dict[str, Call]:
        """The calls that the client gets, by id."""
        return dict(zip(self.call_ids, (call for call in self.calls if not call.error), strict=False))

    def miss(self, request: ChatRequest) -> str | None:
        """How the reply misses what its request demanded, if it does."""
        return request.demand.miss(self.content, list(self.sent_calls().values()))

    def message(self) -> dict[str, Any]:
        """The assistant's message."""
        message: dict[str, Any] = {"role": "assistant", "content": self.content}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        for number, call in self.sent_calls().items():
            function = {"name": call.name, "arguments": json.dumps(call.args, ensure_ascii=False)}
            message.setdefault("tool_calls", []).append({"id": number, "type": "function", "function": function})
        return message


def to_prompt(request: ChatRequest, format: Format | None, follows: int | None = None, known: int = 0) -> Prompt:
    """The prompt of a request. If it `follows` a turn, the policy has already seen its first `known` messages."""
    prompt = Prompt(request.messages[known:], tools=request.tools)
    if format is not None and uses_tools(request.messages, request.tools):
        try:
            prompt = offer(format, request.messages, request.tools)
        except ValueError as error:
            raise ApiError(400, str(error), param="tools") from None
        if follows is not None:
            prompt = dataclasses.replace(prompt, messages=spell_out(format, request.messages[known:]))
    if demand := request.demand.in_words():
        prompt = dataclasses.replace(prompt, messages=with_note(prompt.messages, demand))
    stop = (*prompt.stop, *request.stop)
    if not all(map(str.isascii, stop)) or sum(map(len, set(stop))) > STOP_CHARACTERS:
        message = f"Stop strings must be ASCII, and at most {STOP_CHARACTERS} characters together"
        cause = ". The call format adds one for each tool" if prompt.stop else ""
        raise ApiError(400, f"{message}{cause}: {list(stop)!r:.200}.", param="stop")
    asked: dict[str, Any] = {"stop": stop, "max_tokens": request.max_tokens, "variables": request.variables}
    return dataclasses.replace(prompt, follows=follows, from_client=True, **asked)


def to_completion(request: ChatRequest, format: Format | None, reply: Reply) -> Completion:
    """A call that is malformed, or of a tool that was not offered, stays in the text, so that no client trips on it."""
    reasoning, text = split_reasoning(reply.text)
    text = text[: min((text.index(stop) for stop in request.stop if stop in text), default=len(text))]
    if format is not None and uses_tools(request.messages, request.tools):
        turn = format.parse(Reply(text, reply.tokens, reply.cut), request.tools)
        calls, answer = turn.calls if turn.answer is None else (), text if turn.answer is None else turn.answer
    else:
        native = reply.format or Qwen()
        calls, answer = native.parse(Reply(text), request.tools).calls if request.tools else (), text

    offered = {tool["function"]["name"] for tool in request.tools}
    calls = () if reply.cut or not request.may_call else calls[: None if request.parallel_calls else 1]
    calls = tuple(c if c.error or c.name in offered else dataclasses.replace(c, error="unknown_tool") for c in calls)
    ids = tuple(f"call_{secrets.token_hex(12)}" for call in calls if not call.error)
    if not ids:
        return Completion(reply, answer, reasoning, calls, ids)
    before, tagged, _ = text.partition("<tool_call>")
    is_remark = tagged and isinstance(format or reply.format or Qwen(), Qwen)
    return Completion(reply, before.strip() or None if is_remark else None, reasoning, calls, ids)


def goes_on_from(request: ChatRequest, earlier: ChatRequest, completion: Completion) -> bool:
    """Whether a request repeats an earlier one's messages and tools, and then the reply that it got."""
    count = len(earlier.messages)
    if len(request.messages) <= count or (request.tools, request.variables) != (earlier.tools, earlier.variables):
        return False
    echo = request.messages[count]
    calls = [(call["function"]["name"], call["function"]["arguments"]) for call in echo.get("tool_calls", ())]
    # An agent may put back the stop string that the content left out.
    texts = (completion.content or "").strip(), split_reasoning(completion.reply.text)[1].strip()
    is_echo = echo["role"] == "assistant" and echo["content"].strip() in texts
    is_echo = is_echo and calls == [(call.name, call.args) for call in completion.sent_calls().values()]
    return is_echo and _essence(request.messages[:count]) == _essence(earlier.messages)


def _essence(messages: Sequence[Message]) -> list[tuple]:
    return [(message["role"], message["content"], message.get("tool_calls")) for message in messages]
