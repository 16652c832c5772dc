"""A request for a response, in the words of a chat completion."""

from typing import Any

from envs.api.fields import SHARED, Record, entries, one_of, text_of, unsupported
from envs.api.wire import Json
from envs.chat.messages import wire_call
from envs.protocol import Message

TYPES = "openai.types.responses"
DIRECT = {"caller": ({"type": "direct"},), "async": (False,)}
REQUEST = Record(
    f"{TYPES}.response_create_params.ResponseCreateParamsBase",
    {
        *SHARED,
        *("input", "instructions", "previous_response_id", "store", "include", "max_output_tokens"),
        *("tools", "tool_choice", "parallel_tool_calls", "reasoning", "text"),
        *("model", "user", "safety_identifier", "service_tier", "stream_options", "storage_routing"),
        *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"),
        "max_tool_calls",  # It limits only the hosted tools.
    },
    {"background": (False,), "truncation": ("disabled",), "top_logprobs": (0,), "context_management": ([],)},
    unchecked={"input": "", "tools": [], "tool_choice": "auto", "reasoning": {}, "text": {}},
)
REASONING = Record(
    "openai.types.shared_params.Reasoning",
    {"effort", "summary", "generate_summary"},
    {"context": ("auto",), "mode": ("standard",)},
)
TEXT = Record(f"{TYPES}.ResponseTextConfigParam", {"format", "verbosity"}, unchecked={"format": {"type": "text"}})
TOOLS = {
    "function": Record(
        f"{TYPES}.FunctionToolParam",
        {"type", "name", "description", "parameters", "strict", "output_schema"},
        {"defer_loading": (False,), "allowed_callers": (["direct"],), "async": (False,)},
        unchecked={"parameters": None, "strict": None},
    )
}
ANY_ITEM = {"type", "id", "status"}
ITEMS = {
    "message": Record(
        f"{TYPES}.EasyInputMessageParam", {*ANY_ITEM, "role", "content", "phase"}, unchecked={"content": ""}
    ),
    "reasoning": Record(
        f"{TYPES}.ResponseReasoningItemParam",
        {*ANY_ITEM, "summary", "content", "encrypted_content"},
        unchecked={"id": "", "summary": []},
    ),
    "function_call": Record(
        f"{TYPES}.ResponseFunctionToolCallParam",
        {*ANY_ITEM, "call_id", "name", "arguments", "parsed_arguments"},  # The client's `parse` adds the last.
        DIRECT,
    ),
    "function_call_output": Record(
        f"{TYPES}.response_input_param.FunctionCallOutput",
        {*ANY_ITEM, "call_id", "name", "output"},
        DIRECT,
        unchecked={"output": ""},
    ),
}


def read_messages(input: Any) -> list[Message]:
    """Some items as a chat. The reasoning, the text and the calls of one reply become one message."""
    messages: list[Json] = []
    for given, place in entries([{"role": "user", "content": input}] if isinstance(input, str) else input, "input"):
        message = _message(one_of(ITEMS, given, place, default="message"), place)
        if messages and _is_same_reply(messages[-1], message):
            messages[-1].setdefault("tool_calls", []).extend(message.pop("tool_calls", ()))
            messages[-1] |= message
        else:
            messages.append(message)
    return [{"content": "", **message} for message in messages]


def to_chat_body(request: Json, messages: list[Message]) -> Json:
    """What asks a chat completion for the same as a `REQUEST`, whose whole conversation is `messages`."""
    if "message.output_text.logprobs" in request.get("include", ()):
        raise unsupported("include", "message.output_text.logprobs")
    if request.get("prompt_cache_options", {}).get("prewarm"):
        raise unsupported("prompt_cache_options.prewarm", True)
    text = TEXT.read(request.get("text", {}), "text")
    system = [{"role": "system", "content": request["instructions"]}] if request.get("instructions") else []
    return {name: request.get(name) for name in (*SHARED, "tool_choice", "parallel_tool_calls")} | {
        "messages": [*system, *messages],
        "tools": [one_of(TOOLS, tool, place) for tool, place in entries(request.get("tools", []), "tools")],
        "max_tokens": request.get("max_output_tokens"),
        "reasoning_effort": REASONING.read(request.get("reasoning", {}), "reasoning").get("effort"),
        "response_format": text.get("format"),
        "verbosity": text.get("verbosity"),
    }


def _message(item: Json, place: str) -> Json:
    match item["type"]:
        case "message":
            return {"role": item["role"], "content": text_of(item.get("content"), f"{place}.content")}
        case "reasoning":
            name = "content" if item.get("content") else "summary"
            reasoning = text_of(item.get(name, ""), f"{place}.{name}")
            if not reasoning and item.get("encrypted_content"):
                raise unsupported(f"{place}.encrypted_content", item["encrypted_content"], " Send it as text.")
            return {"role": "assistant", "reasoning_content": reasoning}
        case "function_call":
            return {"role": "assistant", "tool_calls": [wire_call(item["call_id"], item["name"], item["arguments"])]}
    result = text_of(item.get("output"), f"{place}.output")
    return {"role": "tool", "tool_call_id": item.get("call_id"), "content": result}


def _is_same_reply(before: Json, item: Json) -> bool:
    """Reasoning opens a reply, which has at most one text."""
    if before["role"] != "assistant" or item["role"] != "assistant" or "reasoning_content" in item:
        return False
    return "content" not in before or "content" not in item
