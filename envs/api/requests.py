"""Reads a request for a chat completion, or says in OpenAI's form why it cannot."""

import contextlib
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from envs.api.demands import Demand, read_demand
from envs.chat.messages import read_chat, read_tools
from envs.parsing import unstorable
from envs.protocol import SAMPLERS_VARIABLES, Message

NEUTRAL: dict[str, tuple[Any, ...]] = {
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "repetition_penalty": (1,),
    "min_p": (0,),
    "logit_bias": ({},),
}
"""Changes to the distribution that the sampler does not have, with the values at which they ask for nothing."""
REFUSED: dict[str, tuple[Any, ...]] = {
    "n": (1,),
    "add_generation_prompt": (True,),
    "modalities": (["text"],),
    **dict.fromkeys(("logprobs", "top_logprobs", "echo", "continue_final_message", "ignore_eos", "min_tokens"), (0,)),
    **dict.fromkeys(("functions", "stop_token_ids", "documents", "bad_words"), ([],)),
    **dict.fromkeys(("chat_template", "audio", "web_search_options", "truncate_prompt_tokens"), ()),
    **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar", "structured_outputs"), ()),
}
"""Fields that would change what a request means and that cannot be obeyed, with the values at which they do not."""
HINTS = {"n": " Send a request for each reply.", "functions": " It is the older form of `tools`."}
VARIABLES = ("enable_thinking", "reasoning_effort")
"""Fields that servers hand to the chat template, as they do those of `chat_template_kwargs`."""
SAMPLING = {"temperature": (0, 2), "top_p": (0, 1), "top_k": (-1, 2**30), "seed": (-(2**63), 2**64)}
"""Settings that a server obeys and that training overrides, with their ranges."""


class ApiError(Exception):
    """A refusal with its HTTP status. Clients do not retry one of 400, 401, 404 or 413."""

    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        kind = "server_error" if status >= 500 else "invalid_request_error"
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


@dataclass(frozen=True)
class ChatRequest:
    """What a client asked for.

    Attributes:
        messages: As `read_chat` gives them.
        variables: For the chat template.
        may_call: Whether a call in the reply is returned as one.
        sampling: The settings of `SAMPLING` that it gave.
        unsupported: The settings of `NEUTRAL` that it gave other values.
    """

    model: str
    messages: Sequence[Message]
    tools: list[dict[str, Any]]
    demand: Demand
    variables: Mapping[str, Any]
    may_call: bool
    parallel_calls: bool
    stop: tuple[str, ...]
    max_tokens: int | None
    stream: bool
    stream_usage: bool
    sampling: Mapping[str, float]
    unsupported: tuple[str, ...]


def read_request(data: bytes) -> ChatRequest:
    """The request that some bytes hold."""
    try:
        body = json.loads(data)
        # NaN and lone surrogates parse, but no log or tokenizer takes them.
        json.dumps(body, allow_nan=False, ensure_ascii=False).encode()
        return read_body(body)
    except (ValueError, RecursionError) as error:
        raise ApiError(400, f"The body is not valid JSON: {error}.") from None


def read_body(body: Any) -> ChatRequest:
    """The request that some JSON data holds. A field that is null counts as absent."""
    if not isinstance(body, dict):
        raise ApiError(400, "The body must be a JSON object.")
    body = {key: value for key, value in body.items() if value is not None}
    for name, harmless in REFUSED.items():
        if name in body and body[name] not in harmless:
            raise ApiError(400, f"{name}={body[name]!r:.40} is not supported.{HINTS.get(name, '')}", param=name)
    with _about("tools"):
        tools = read_tools(body.get("tools", []), "`tools`")
    with _about("messages"):
        if not (messages := read_chat(body.get("messages"), "`messages`", tools)):
            raise ValueError("`messages` must be a list of at least one message.")
    with _about("response_format" if "response_format" in body else "tool_choice"):
        offered = [tool["function"]["name"] for tool in tools]
        demand = read_demand(body.get("tool_choice"), body.get("response_format"), offered)
    limit = "max_completion_tokens" if "max_completion_tokens" in body else "max_tokens"
    options = body.get("stream_options")
    return ChatRequest(
        model=str(body.get("model", "policy")),
        messages=messages,
        tools=tools,
        demand=demand,
        variables=_variables(body),
        may_call=body.get("tool_choice") != "none",
        parallel_calls=body.get("parallel_tool_calls") is not False,
        stop=_stop(body.get("stop", [])),
        max_tokens=int(_number(body, limit, 1, 2**31)) if limit in body else None,
        stream=body.get("stream") is True,
        stream_usage=isinstance(options, dict) and options.get("include_usage") is True,
        sampling={name: _number(body, name, *bounds) for name, bounds in SAMPLING.items() if name in body},
        unsupported=tuple(name for name, values in NEUTRAL.items() if name in body and body[name] not in values),
    )


@contextlib.contextmanager
def _about(field: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ApiError(400, str(error), param=field) from None


def _variables(body: Mapping[str, Any]) -> dict[str, Any]:
    given = body.get("chat_template_kwargs", {})
    if not isinstance(given, dict) or unstorable(given):
        raise ApiError(400, "`chat_template_kwargs` must be a JSON object.", param="chat_template_kwargs")
    if taken := sorted(SAMPLERS_VARIABLES & set(given)):
        raise ApiError(400, f"chat_template_kwargs.{taken[0]} cannot be set.", param="chat_template_kwargs")
    return {name: body[name] for name in VARIABLES if name in body} | given


def _stop(stop: Any) -> tuple[str, ...]:
    strings = [stop] if isinstance(stop, str) else stop
    if not (isinstance(strings, list) and all(isinstance(text, str) for text in strings)):
        raise ApiError(400, "`stop` must be a string, or a list of them.", param="stop")
    return tuple(filter(None, strings))


def _number(body: Mapping[str, Any], name: str, low: float, high: float) -> float:
    value = body[name]
    if isinstance(value, bool) or not isinstance(value, int | float) or not low <= value <= high:
        raise ApiError(
            400, f"{name}={value!r:.40} is not valid: expected a number from {low:g} to {high:g}.", param=name
        )
    return value
