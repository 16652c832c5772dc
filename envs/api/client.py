"""The one client of another OpenAI-compatible server, for judges and for evaluation."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import urlsplit

from envs.masking import masked_error
from envs.protocol import Message, Refused
from envs.runtime.extras import require

SENT = {"host", "accept", "accept-encoding", "connection", "content-type", "content-length", "user-agent"}
"""The headers that go out beside the key. The library would add what the environment holds for OpenAI's own server."""
REFUSABLE = ("temperature", "top_p")


class Failed(Exception):
    """A request got no completion. `status` is None if no response came. The text never holds the key."""

    def __init__(self, cause: str, status: int | None = None, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(cause)
        self.status, self.headers = status, headers or {}


class TooLong(ValueError):
    """A chat does not fit the server's context."""


class Client:
    """A server's model. It is sent the key in the variable `key_env`, and no other. Safe on many threads."""

    def __init__(self, base_url: str, model: str, key_env: str | None, timeout: float, retries: int) -> None:
        url = urlsplit(base_url)
        # Neither value is echoed: the usual mistake is to put the key in it.
        if url.scheme not in ("http", "https") or not url.hostname or "@" in url.netloc or url.query:
            raise ValueError("base_url must be an http(s) URL with no password or query; a key goes in key_env.")
        if key_env is not None and not os.environ.get(key_env):
            raise ValueError("key_env must be the name of an environment variable that is set, not the key itself.")
        self._openai, self._base_url, self._model = require("openai", "judge"), base_url, model
        self._key = os.environ[key_env].strip() if key_env else "no-key"
        http = self._openai.DefaultHttpxClient(event_hooks={"request": [self._keep_own_headers]})
        options = {"timeout": timeout, "max_retries": retries, "http_client": http}
        self._client = self._openai.OpenAI(base_url=base_url, api_key=self._key, **options)
        self._refused: set[str] = set()

    def complete(self, messages: Sequence[Message], limits: tuple[int, int], **options: Any) -> Any:
        """A completion that has a message. What the server once refuses, as reasoning models do, is not sent again.

        Args:
            limits: The most tokens of a reply, and the most where hidden reasoning counts too.
        """
        sent = {name: value for name, value in options.items() if name not in self._refused}
        sent |= {"max_completion_tokens": limits[1]} if "max_tokens" in self._refused else {"max_tokens": limits[0]}
        try:
            completion = self._client.chat.completions.create(model=self._model, messages=messages, **sent)
            if completion.choices[0].message.model_dump(warnings=False):
                return completion
            status, body, headers = None, "a response with no message", {}
        except self._openai.APIStatusError as error:
            status, body, headers = error.status_code, error.response.text[:4000], error.response.headers
        except self._openai.APIError as error:
            status, body, headers = None, type(error).__name__, {}
        except (AttributeError, LookupError, TypeError, ValueError):
            status, body, headers = None, "a response that is not a chat completion", {}
        # Raised out here so that the library's exception, which holds the request's headers, is not chained.
        body = masked_error(body.replace(self._key, "[key]"))
        if status in (401, 403, 404):
            raise Refused(f"The server at {self._base_url} gave HTTP {status}: check base_url, model and key_env.")
        if status == 413 or (status == 400 and re.search("context.(length|size|window)", body, re.IGNORECASE)):
            raise TooLong(f"The chat does not fit the context of the server at {self._base_url}.")
        if status == 400 and (refused := _complained_of(sent, body)):
            self._refused.add(refused)
            return self.complete(messages, limits, **options)
        raise Failed(f"HTTP {status}: {body[:200]!r}" if status else body, status, headers)

    def _keep_own_headers(self, request: Any) -> None:
        for name in {name.lower() for name in request.headers} - SENT - {"x-stainless-retry-count"}:
            del request.headers[name]
        if request.url.netloc == self._client.base_url.netloc:  # A redirect may lead elsewhere.
            request.headers["authorization"] = f"Bearer {self._key}"


def _complained_of(sent: Mapping[str, Any], complaint: str) -> str | None:
    if "max_tokens" in sent and "max_completion_tokens" in complaint and "support" in complaint.lower():
        return "max_tokens"
    return next((name for name in REFUSABLE if name in sent and name in complaint), None)
