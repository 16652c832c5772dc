"""A prompt as another server wants it, and that server's reply as an environment reads it."""

import json
import math
import re
from collections.abc import Sequence
from typing import Any

from envs.api.client import Failed
from envs.chat.messages import read_chat, with_reasoning
from envs.chat.spelling import written_call
from envs.formats import Llama, Qwen
from envs.parsing import json_call, quotes_its_stop
from envs.protocol import THINK, Message, Prompt, Reply


def for_server(before: Sequence[Message], prompt: Prompt) -> list[Message]:
    """A server wants a call's arguments as JSON text, and exactly one result, with the call's id, for each call."""
    chat, messages = list(before), read_chat(prompt.messages, "The prompt", any_role=True)
    owed = [call["id"] for call in chat[-1].get("tool_calls", ())] if chat else []
    for message in (*messages, None):
        if message is not None and message["role"] == "tool":
            chat.append({**message, "tool_call_id": owed.pop(0)} if owed else {**message, "role": "user"})
            continue
        last = chat[-1]["content"] if owed and chat[-1]["role"] == "tool" else ""  # It says why no more ran.
        chat += [{"role": "tool", "tool_call_id": own, "content": last} for own in owed]
        owed = []
        if message is not None:
            calls = [_sent(call, f"call_{len(chat)}_{n}") for n, call in enumerate(message.get("tool_calls", ()))]
            chat.append({**message, "tool_calls": calls} if calls else message)
            owed = [call["id"] for call in calls]
    return chat


def read_reply(completion: Any, prompt: Prompt) -> tuple[Reply, Message]:
    """The reply as a local policy would have written it, and as the server is shown it in later turns."""
    choice = completion.choices[0]
    given = choice.message.model_dump(warnings=False)
    calls = given.pop("tool_calls", None) or []
    try:
        (said,) = read_chat([{**given, "role": "assistant"}], "The server's reply")
    except ValueError as error:
        raise Failed(str(error)) from None
    content = _up_to_stop(said["content"], prompt)
    stopped = content is not None
    message: dict[str, Any] = {"role": "assistant", "content": said["content"] if content is None else content}
    tokens = completion.usage.completion_tokens if completion.usage else 0
    if stopped:  # The server also counted what came after the stop.
        tokens = math.ceil(tokens * len(message["content"]) / len(said["content"]))

    format = Llama() if isinstance(prompt.format, Llama) else Qwen()
    offered = {tool["function"]["name"] for tool in prompt.tools}
    written = []
    for number, call in enumerate(calls):
        name, arguments = call["function"]["name"], call["function"].get("arguments") or "{}"
        written.append(written_call(format, name, arguments))
        read = json_call(written_call(Llama(), name, arguments), "parameters")
        if not prompt.from_client or (name in offered and not read.error):  # An agent is not shown the others.
            sound = {"function": {"name": name, "arguments": read.args}, "id": call.get("id")}
            message.setdefault("tool_calls", []).append(_sent(sound, f"reply_{number}"))
    remark = "" if written and isinstance(format, Llama) else message["content"]
    text = with_reasoning({**said, "content": remark + "".join(written)})
    return Reply(text, tokens, choice.finish_reason == "length" and not stopped, format=format), message


def _sent(call: Message, spare_id: str) -> dict[str, Any]:
    function = {"name": call["function"]["name"], "arguments": json.dumps(call["function"]["arguments"])}
    return {"id": call.get("id") or spare_id, "type": "function", "function": function}


def _up_to_stop(text: str, prompt: Prompt) -> str | None:
    """The text to the end of the stop string that ends its turn, if one does.

    A server would drop the stop string, and not say which it was. So it is not told them.
    """
    start = max(text.find(closing) for _, closing in (prompt.thinking, THINK)) + 1
    stops = re.compile("|".join(map(re.escape, prompt.stop))).finditer(text, start) if prompt.stop else ()
    beginnings = (text[: stop.end()] for stop in stops)
    return next((one for one in beginnings if not (prompt.format and quotes_its_stop(one, prompt.stop))), None)
