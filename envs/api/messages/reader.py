"""A request for a message, in the words of a chat completion."""

import itertools
from collections.abc import Iterator
from typing import Any

from envs.api.fields import SHARED, Record, entries, invalid, one_of, text_of, unknown
from envs.api.requests import ApiError
from envs.api.wire import Json

TYPES = "anthropic.types"
REQUEST = Record(
    f"{TYPES}.message_create_params.MessageCreateParamsBase",
    {
        *SHARED,
        *("messages", "system", "max_tokens", "stop_sequences", "tools", "tool_choice", "thinking", "output_config"),
        *("model", "cache_control", "service_tier", "speed", "inference_geo", "diagnostics"),
    },
    unchecked={"tool_choice": {"type": "auto"}, "thinking": {"type": "disabled"}, "output_config": {}},
)
OUTPUT = Record(f"{TYPES}.OutputConfigParam", {"effort", "format"})
SHOWN = {"display": ("summarized",)}
THINKING = {
    "enabled": Record(f"{TYPES}.ThinkingConfigEnabledParam", {"type", "budget_tokens"}, SHOWN),
    "adaptive": Record(f"{TYPES}.ThinkingConfigAdaptiveParam", {"type"}, SHOWN),
    "disabled": Record(f"{TYPES}.ThinkingConfigDisabledParam", {"type"}),
}
CHOICES = {
    "auto": Record(f"{TYPES}.ToolChoiceAutoParam", {"type", "disable_parallel_tool_use"}),
    "any": Record(f"{TYPES}.ToolChoiceAnyParam", {"type", "disable_parallel_tool_use"}),
    "tool": Record(f"{TYPES}.ToolChoiceToolParam", {"type", "disable_parallel_tool_use", "name"}),
    "none": Record(f"{TYPES}.ToolChoiceNoneParam", {"type"}),
}
OF_FUNCTION = ("name", "description", "input_schema", "strict", "input_examples")
"""What the policy is shown of a tool."""
TOOLS = {
    "custom": Record(
        f"{TYPES}.ToolParam",
        {*OF_FUNCTION, "type", "cache_control", "eager_input_streaming"},
        {"defer_loading": (False,), "allowed_callers": (["direct"],)},
    )
}
ANY_BLOCK = {"type", "cache_control"}
# The client's stream helper adds `parsed_output`, and agents send its blocks back as they are.
TEXT = Record(f"{TYPES}.TextBlockParam", {*ANY_BLOCK, "text", "citations", "parsed_output"})
RESULT = Record(
    f"{TYPES}.ToolResultBlockParam", {*ANY_BLOCK, "tool_use_id", "content", "is_error"}, {"status": ("completed",)}
)
THOUGHT = Record(f"{TYPES}.ThinkingBlockParam", {*ANY_BLOCK, "thinking", "signature"}, unchecked={"signature": ""})
CALL = Record(f"{TYPES}.ToolUseBlockParam", {*ANY_BLOCK, "id", "name", "input"}, {"caller": ({"type": "direct"},)})
BLOCKS = {
    "system": {"text": TEXT},
    "user": {"text": TEXT, "tool_result": RESULT},
    "assistant": {"text": TEXT, "thinking": THOUGHT, "tool_use": CALL},
}
"""The blocks that each role may have."""


def to_chat_body(body: Json) -> Json:
    """What asks a chat completion for the same."""
    request = REQUEST.read(body)
    system = text_of(request.get("system", ""), "system")
    messages = [message for entry in entries(request["messages"], "messages") for message in _messages(*entry)]
    if not messages:
        raise invalid("messages", messages, "Expected at least one message.")
    if messages[-1]["role"] == "assistant":
        raise ApiError(400, "Continuing an assistant's message is not supported.", param="messages")
    output = OUTPUT.read(request.get("output_config", {}), "output_config")
    translated = {
        "messages": [{"role": "system", "content": system}, *messages] if system else messages,
        "tools": [_function(*entry) for entry in entries(request.get("tools", []), "tools")],
        "max_tokens": request["max_tokens"],
        "stop": request.get("stop_sequences"),
        "reasoning_effort": output.get("effort"),
        "response_format": output.get("format"),
    }
    return {name: request.get(name) for name in SHARED} | translated | _tool_choice(request) | _thinking(request)


def _messages(given: Any, place: str) -> Iterator[Json]:
    """One message of this API, in which each result of a tool becomes a message of its own."""
    match given:
        case {"role": "system" | "user" | "assistant" as role, "content": content, **further}:
            for name, value in further.items():
                if value is not None:
                    raise unknown(f"{place}.{name}")
        case _:
            raise invalid(place, given, "Expected `content`, and the `role` user, assistant or system.")
    listed = [{"type": "text", "text": content}] if isinstance(content, str) else content
    blocks = [one_of(BLOCKS[role], *entry) for entry in entries(listed, f"{place}.content")]
    if role == "assistant" or not blocks:
        calls = [block for block in blocks if block["type"] == "tool_use"]
        yield {"role": role, "content": [block for block in blocks if block["type"] != "tool_use"], "tool_calls": calls}
        return
    for kind, run in itertools.groupby(blocks, lambda block: block["type"]):
        if kind == "text":
            yield {"role": role, "content": list(run)}
        else:
            yield from (_result(block, place) for block in run)


def _result(block: Json, place: str) -> Json:
    content = text_of(block.get("content", ""), f"{place}.content.tool_result")
    failed = {"is_error": True} if block.get("is_error") else {}
    return {"role": "tool", "tool_call_id": block["tool_use_id"], "content": content, **failed}


def _function(given: Any, place: str) -> Json:
    tool = one_of(TOOLS, given, place, default="custom")
    return {name: tool[name] for name in OF_FUNCTION if name in tool}


def _tool_choice(request: Json) -> Json:
    choice = one_of(CHOICES, request.get("tool_choice", {"type": "auto"}), "tool_choice")
    return {
        "tool_choice": {"name": choice["name"]} if choice["type"] == "tool" else choice["type"],
        "parallel_tool_calls": not choice.get("disable_parallel_tool_use"),
    }


def _thinking(request: Json) -> Json:
    """A budget is a target for the model, as an effort is, so it goes to the chat template too."""
    if "thinking" not in request:
        return {}
    thinking = one_of(THINKING, request["thinking"], "thinking")
    return {"enable_thinking": thinking["type"] != "disabled", "thinking_budget": thinking.get("budget_tokens")}
