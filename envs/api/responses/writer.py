"""A completion as the items of a response, and a response as the events of a stream."""

from collections.abc import Iterator

from envs.api.turns import Completion
from envs.api.wire import Json, new_id


def outcome(completion: Completion) -> Json:
    """The fields of a response that say what the policy wrote."""
    reply, message = completion.reply, completion.message()
    status = "incomplete" if reply.cut else "completed"
    items: list[Json] = []
    if "reasoning_content" in message:
        thought = {"type": "reasoning_text", "text": message["reasoning_content"]}
        items.append({"type": "reasoning", "id": new_id("rs_"), "summary": [], "content": [thought]})
    if message["content"] is not None:
        text = {"type": "output_text", "text": message["content"], "annotations": [], "logprobs": []}
        items.append({"type": "message", "id": new_id("msg_"), "role": "assistant", "content": [text]})
    for call in message.get("tool_calls", ()):
        items.append({"type": "function_call", "id": new_id("fc_"), "call_id": call["id"], **call["function"]})
    usage = {
        "input_tokens": reply.context,
        "output_tokens": reply.tokens,
        "total_tokens": reply.context + reply.tokens,
        "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
        "output_tokens_details": {"reasoning_tokens": 0},
    }
    return {
        "status": status,
        "incomplete_details": {"reason": "max_output_tokens"} if reply.cut else None,
        "output": [item | {"status": status} for item in items],
        "usage": usage,
    }


def events_of(response: Json) -> Iterator[Json]:
    """The events that build a finished response, without their numbers."""
    begun: Json = response | {"status": "in_progress", "incomplete_details": None, "output": [], "usage": None}
    yield {"type": "response.created", "response": begun}
    yield {"type": "response.in_progress", "response": begun}
    for index, item in enumerate(response["output"]):
        is_call = item["type"] == "function_call"
        empty: Json = {"arguments": ""} if is_call else {"content": []}
        opened = item | empty | {"status": "in_progress"}
        yield {"type": "response.output_item.added", "output_index": index, "item": opened}
        for event in _call_events(item) if is_call else _text_events(item):
            yield event | {"output_index": index, "item_id": item["id"]}
        yield {"type": "response.output_item.done", "output_index": index, "item": item}
    yield {"type": f"response.{response['status']}", "response": response}


def _call_events(item: Json) -> Iterator[Json]:
    yield {"type": "response.function_call_arguments.delta", "delta": item["arguments"]}
    yield {"type": "response.function_call_arguments.done", "name": item["name"], "arguments": item["arguments"]}


def _text_events(item: Json) -> Iterator[Json]:
    (part,) = item["content"]
    place: Json = {"content_index": 0}
    in_text = place | {"logprobs": []} if part["type"] == "output_text" else place
    yield {"type": "response.content_part.added", "part": part | {"text": ""}, **place}
    yield {"type": f"response.{part['type']}.delta", "delta": part["text"], **in_text}
    yield {"type": f"response.{part['type']}.done", "text": part["text"], **in_text}
    yield {"type": "response.content_part.done", "part": part, **place}
