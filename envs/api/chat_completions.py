"""OpenAI's chat completions API, whose request is the record itself."""

import time
from collections.abc import Iterator, Sequence

from envs.api.requests import ChatRequest, read_body
from envs.api.turns import Completion
from envs.api.wire import Api, Json, new_id


class ChatCompletions(Api):
    END_OF_STREAM = "data: [DONE]\n\n"

    def read(self, body: Json) -> ChatRequest:
        return read_body(body)

    def whole(self, completions: Sequence[Completion]) -> Json:
        choices = [
            _choice(index, completion.finish_reason, message=completion.message())
            for index, completion in enumerate(completions)
        ]
        return self._envelope("chat.completion") | {"choices": choices, "usage": _usage(completions)}

    def events(self, completions: Sequence[Completion]) -> Iterator[Json]:
        """For each choice its text, each call and the reason that it ended. Then the usage, if it was asked for."""
        envelope = self._envelope("chat.completion.chunk")
        for index, completion in enumerate(completions):
            message = completion.message()
            calls = [{"tool_calls": [{"index": n, **call}]} for n, call in enumerate(message.pop("tool_calls", ()))]
            for delta in (message, *calls, {}):
                reason = None if delta else completion.finish_reason
                yield envelope | {"choices": [_choice(index, reason, delta=delta)]}
        if completions[0].request.stream_usage:
            yield envelope | {"choices": [], "usage": _usage(completions)}

    def _envelope(self, kind: str) -> Json:
        return {"id": new_id("chatcmpl-"), "created": int(time.time()), "model": self.model, "object": kind}


def _choice(index: int, finish_reason: str | None, **content: Json) -> Json:
    return {"index": index, **content, "logprobs": None, "finish_reason": finish_reason}


def _usage(completions: Sequence[Completion]) -> dict[str, int]:
    read, written = completions[0].reply.context, sum(completion.reply.tokens for completion in completions)
    return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
