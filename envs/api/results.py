"""What came of a turn of an agent, as its later requests show it."""

import dataclasses
import itertools
import re
from collections.abc import Sequence

from envs.api.requests import ChatRequest
from envs.api.turns import Completion, goes_on_from
from envs.protocol import Call, Message
from envs.tools import check_names

FAILURE = re.compile(
    r"An error occurred while (running the tool|parsing tool arguments)|Tool '[^']+' timed out after"  # The Agents SDK
    r"|Error invoking tool '|Error executing tool|Error: .*\n Please fix your mistakes\.$",  # LangGraph and MCP
    re.DOTALL,
)
"""How the result of a failed tool begins, in the frameworks that catch its error."""


def marks_failure(message: Message) -> bool:
    """Whether a tool's message says, in a field or in its framework's words, that the call failed."""
    return bool(message.get("is_error") or message.get("status") == "error" or FAILURE.match(message["content"]))


def calls_of(request: ChatRequest, completion: Completion, later: Sequence[ChatRequest]) -> tuple[Call, ...]:
    """A turn's calls with their results. Where no tools were offered, what the agent said next is the one result."""
    if request.tools:
        sent = (_answered(own_id, completion, request, later) for own_id in completion.call_ids)
        return (*sent, *(call for call in completion.calls if call.error))
    added = (text for following in later if (text := _added_text(request, completion, following)) is not None)
    result = next(added, None)
    return () if result is None else (Call("text", {"reply": completion.content}, result),)


def _answered(own_id: str, completion: Completion, request: ChatRequest, later: Sequence[ChatRequest]) -> Call:
    call = completion.sent_calls()[own_id]
    if (message := _result_of(own_id, completion, request, later)) is None:
        return dataclasses.replace(call, error="unanswered")
    result = message["content"]
    function = next(tool["function"] for tool in request.tools if tool["function"]["name"] == call.name)
    try:
        # In a JSON schema, further arguments are allowed unless it says otherwise.
        check_names({"additionalProperties": True, **function.get("parameters", {})}, call.args)
    except ValueError:
        return dataclasses.replace(call, result=result, error="bad_arguments")
    return dataclasses.replace(call, result=result, error="raised" if marks_failure(message) else None)


def _result_of(
    own_id: str, completion: Completion, request: ChatRequest, later: Sequence[ChatRequest]
) -> Message | None:
    """The message with a call's id. Where an agent sends no ids or makes its own, it is the one in the call's place."""
    for message in (message for following in later for message in following.messages):
        if message.get("tool_call_id") == own_id:
            return message
    for following in (following for following in later if goes_on_from(following, request, completion)):
        added = following.messages[len(request.messages) + 1 :]
        results = list(itertools.takewhile(lambda message: message["role"] == "tool", added))
        is_ours = any(message.get("tool_call_id") in completion.call_ids for message in results)
        if len(results) == len(completion.call_ids) and not is_ours:
            return results[completion.call_ids.index(own_id)]
    return None


def _added_text(request: ChatRequest, completion: Completion, following: ChatRequest) -> str | None:
    """What follows the reply: in further messages, or in a last message that grows as a scratchpad does."""
    if goes_on_from(following, request, completion):
        return "\n".join(message["content"] for message in following.messages[len(request.messages) + 1 :])
    before, after = request.messages[-1]["content"], following.messages[-1]["content"]
    reply = (completion.content or "").strip()
    if following.messages[:-1] != request.messages[:-1] or not (reply and after.startswith(before)):
        return None
    _, found, rest = after.removeprefix(before).partition(reply)
    return rest if found else None
