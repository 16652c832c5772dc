"""One request to `/v1/responses`: what it goes on from, its response, and its errors."""

import time
from collections.abc import Iterator, Mapping, Sequence
from typing import ClassVar

from envs.api.requests import ApiError, ChatRequest, read_body
from envs.api.responses.reader import REQUEST, read_messages, to_chat_body
from envs.api.responses.store import Store
from envs.api.responses.writer import events_of, outcome
from envs.api.turns import Completion
from envs.api.wire import Api, Json, new_id

ECHOED: Json = {
    "tools": [],
    "tool_choice": "auto",
    "parallel_tool_calls": True,
    "metadata": {},
    "store": True,
    **dict.fromkeys(("instructions", "previous_response_id", "max_output_tokens", "reasoning", "text")),
}
"""The fields that a response repeats from its request, with their defaults."""


class Responses(Api):
    """It can go on from the responses that `store` holds for the client's `key`."""

    NAMES: ClassVar[Mapping[str, str]] = {
        "messages": "input",
        "max_tokens": "max_output_tokens",
        "response_format": "text.format",
    }

    def __init__(self, model: str, store: Store, key: str) -> None:
        super().__init__(model)
        self._store, self._key = store, key

    def read(self, body: Json) -> ChatRequest:
        self._request = REQUEST.read(body)
        self._messages = read_messages(self._request.get("input", []))
        if "previous_response_id" in self._request:
            self._messages = self._store.continued(self._key, self._request["previous_response_id"], self._messages)
        return read_body(to_chat_body(self._request, self._messages))

    def whole(self, completions: Sequence[Completion]) -> Json:
        (completion,) = completions
        response = self._envelope() | outcome(completion)
        if response["store"]:  # As in OpenAI's own, `instructions` are not kept.
            self._store.keep(self._key, response["id"], [*self._messages, completion.message()])
        return response

    def events(self, completions: Sequence[Completion]) -> Iterator[Json]:
        for number, event in enumerate(events_of(self.whole(completions))):
            yield event | {"sequence_number": number}

    def late_error(self, error: ApiError, stream: bool) -> Json:
        if stream:  # The API has the cause in the event itself, and its client raises only if there is an `error`.
            return error.body["error"] | error.body | {"type": "error", "sequence_number": 0}
        return self._envelope() | {"status": "failed", "output": []} | error.body

    def _envelope(self) -> Json:
        echoed = {name: self._request.get(name, default) for name, default in ECHOED.items()}
        named = {"id": new_id("resp_"), "object": "response", "created_at": int(time.time()), "model": self.model}
        return named | echoed | {"error": None}
