"""One request to `/v1/messages`: its reply as blocks, whole or as a stream, and its errors."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import ClassVar

from envs.api.messages.reader import to_chat_body
from envs.api.requests import ApiError, ChatRequest, read_body
from envs.api.turns import Completion
from envs.api.wire import Api, Json, new_id

ERRORS = {400: "invalid_request_error", 401: "authentication_error", 404: "not_found_error", 413: "request_too_large"}
STOP_REASONS = {"length": "max_tokens", "tool_calls": "tool_use", "stop": "end_turn"}
SIGNATURE = "unsigned"
"""The API demands a signature on thinking. None is ever checked here."""


class Messages(Api):
    NAMES: ClassVar[Mapping[str, str]] = {"stop": "stop_sequences", "response_format": "output_config.format"}

    def read(self, body: Json) -> ChatRequest:
        return read_body(to_chat_body(body))

    def whole(self, completions: Sequence[Completion]) -> Json:
        (completion,) = completions
        stop = completion.stop if completion.finish_reason == "stop" else None
        return {
            "id": new_id("msg_"),
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": list(_blocks(completion)),
            "stop_reason": "stop_sequence" if stop else STOP_REASONS[completion.finish_reason],
            "stop_sequence": stop,
            "usage": {"input_tokens": completion.reply.context, "output_tokens": completion.reply.tokens},
        }

    def events(self, completions: Sequence[Completion]) -> Iterator[Json]:
        message = self.whole(completions)
        ending = {name: message[name] for name in ("stop_reason", "stop_sequence")}
        unwritten: Json = {"content": [], "usage": message["usage"] | {"output_tokens": 0}, **dict.fromkeys(ending)}
        yield {"type": "message_start", "message": message | unwritten}
        for index, block in enumerate(message["content"]):
            empty, deltas = _in_pieces(block)
            yield {"type": "content_block_start", "index": index, "content_block": block | empty}
            yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
            yield {"type": "content_block_stop", "index": index}
        yield {"type": "message_delta", "delta": ending, "usage": message["usage"]}
        yield {"type": "message_stop"}

    def error(self, error: ApiError) -> Json:
        cause: Json = {"type": ERRORS.get(error.status, "api_error"), "message": str(error)}
        if error.param == "thread":  # With this, the client's tool runner goes on to send whole conversations.
            cause["details"] = {"error_code": "thread_unsupported_request"}
        return {"type": "error", "error": cause}


def _blocks(completion: Completion) -> Iterator[Json]:
    if reasoning := completion.message().get("reasoning_content"):
        yield {"type": "thinking", "thinking": reasoning, "signature": SIGNATURE}
    if completion.content is not None:
        yield {"type": "text", "text": completion.content}
    for id, call in completion.calls.items():
        yield {"type": "tool_use", "id": id, "name": call.name, "input": call.args}


def _in_pieces(block: Json) -> tuple[Json, list[Json]]:
    """The fields of a block as they are when it starts, and the deltas that fill them."""
    if block["type"] == "tool_use":
        return {"input": {}}, [{"type": "input_json_delta", "partial_json": json.dumps(block["input"])}]
    names = ("thinking", "signature") if block["type"] == "thinking" else ("text",)
    return dict.fromkeys(names, ""), [{"type": f"{name}_delta", name: block[name]} for name in names]
