"""What the server needs of an API: to read a request as the one record of a chat, and to write the reply its way."""

import abc
import json
import re
import secrets
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

from envs.api.requests import ApiError, ChatRequest
from envs.api.turns import Completion

Json = dict[str, Any]


class Api(abc.ABC):
    """One request and its reply, in one API's spelling. `model` is the name of the weights that answer."""

    NAMES: ClassVar[Mapping[str, str]] = {}
    """Its own names for the fields of a chat completion's request."""
    END_OF_STREAM = ""

    def __init__(self, model: str) -> None:
        self.model = model

    @abc.abstractmethod
    def read(self, body: Json) -> ChatRequest:
        """The request that a body holds."""

    @abc.abstractmethod
    def whole(self, completions: Sequence[Completion]) -> Json:
        """The reply in one piece."""

    @abc.abstractmethod
    def events(self, completions: Sequence[Completion]) -> Iterator[Json]:
        """The finished reply as a stream."""

    def error(self, error: ApiError) -> Json:
        """The body that goes with an error's status."""
        return error.body

    def late_error(self, error: ApiError, stream: bool) -> Json:
        """The body or the event of an error that comes after a status of 200 has been sent."""
        return self.error(error)

    def in_own_words(self, error: ApiError) -> ApiError:
        """The error, with its field named as this API names it."""
        if error.param is None or error.param not in self.NAMES:
            return error
        name = self.NAMES[error.param]
        message = re.sub(rf"\b{error.param}(?=[`=])", name, str(error), count=1)
        return ApiError(error.status, message, error.code, name)

    def text(self, answer: Sequence[Completion] | ApiError, stream: bool) -> str:
        """All that follows a status of 200."""
        if isinstance(answer, ApiError):
            parts = [self.late_error(self.in_own_words(answer), stream)]
        else:
            parts = list(self.events(answer)) if stream else [self.whole(answer)]
        return "".join(map(_server_sent, parts)) + self.END_OF_STREAM if stream else json.dumps(parts[0])


def new_id(prefix: str) -> str:
    """An id that nobody can guess."""
    return prefix + secrets.token_hex(12)


def _server_sent(event: Json) -> str:
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event)}\n\n"
