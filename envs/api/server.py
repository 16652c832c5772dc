"""An HTTP server on loopback for chat completions. It runs on a thread of its own, and each endpoint has a path."""

import asyncio
import contextlib
import json
import secrets
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from envs.api.requests import ApiError, ChatRequest, read_request
from envs.api.turns import Completion
from envs.runtime.extras import require

MAX_BODY = 4 * 2**20
"""The most bytes in a request."""
HEARTBEAT = 2.0
"""Seconds between the blank lines that keep an agent's client from timing out while training makes it wait."""

Complete = Callable[[ChatRequest, bool], Awaitable[Completion]]
"""Answers a request, which its client may have marked as a retry. It is cancelled if the client hangs up."""


@dataclass(frozen=True)
class Endpoint:
    """What an OpenAI client needs. A request may name any model, but only `model` tells these weights apart."""

    base_url: str
    api_key: str = field(repr=False)
    model: str = "policy"


@dataclass(frozen=True)
class _Route:
    endpoint: Endpoint
    complete: Complete
    refused: Callable[[ApiError], None]
    private: bool


class Server:
    """Listens on 127.0.0.1, at `port` or else at a free one. `waiting` counts the unanswered requests."""

    def __init__(self, port: int = 0) -> None:
        self._web = require("aiohttp.web", "agents")
        self._routes: dict[str, _Route] = {}
        self.waiting = 0
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="endpoints", daemon=True).start()
        self._runner = asyncio.run_coroutine_threadsafe(self._listen(port), self._loop).result()
        self.origin = f"http://127.0.0.1:{self._runner.addresses[0][1]}"

    def open(self, complete: Complete, model: str) -> Endpoint:
        """The endpoint at `/v1`, which takes any key."""
        self._routes["/v1"] = _Route(Endpoint(f"{self.origin}/v1", "no-key", model), complete, lambda _: None, False)
        return self._routes["/v1"].endpoint

    def open_private(self, complete: Complete, refused: Callable[[ApiError], None]) -> Endpoint:
        """An episode's endpoint. Its model has a name of its own too, so that no client's cache answers for it."""
        path, key = f"/{secrets.token_hex(8)}/v1", f"sk-{secrets.token_hex(24)}"
        endpoint = Endpoint(self.origin + path, key, f"policy-{secrets.token_hex(6)}")
        self._routes[path] = _Route(endpoint, complete, refused, True)
        return endpoint

    def close(self, endpoint: Endpoint) -> None:
        """Refuses an endpoint's further requests."""
        self._routes.pop(endpoint.base_url.removeprefix(self.origin), None)

    async def _listen(self, port: int) -> Any:
        application = self._web.Application(client_max_size=MAX_BODY + 1)
        application.router.add_route("*", "/{path:.*}", self._handle)
        runner = self._web.AppRunner(application, handler_cancellation=True, access_log=None)
        await runner.setup()
        await self._web.TCPSite(runner, "127.0.0.1", port, backlog=4096).start()
        return runner

    async def _handle(self, http: Any) -> Any:
        prefix, version, action = http.path.partition("/v1")
        route = self._routes.get(prefix + version)
        try:
            if route is None:
                raise ApiError(404, "There is no such endpoint, or its episode is over.", "not_found")
            return await self._answer(http, route, action)
        except self._web.HTTPRequestEntityTooLarge:
            error = ApiError(413, f"The request is larger than the limit of {MAX_BODY} bytes.", "request_too_large")
        except ApiError as refusal:
            error = refusal
        if route is not None:
            route.refused(error)
        return self._web.json_response(error.body, status=error.status)

    async def _answer(self, http: Any, route: _Route, action: str) -> Any:
        given = http.headers.get("Authorization", "").encode(errors="replace")
        if route.private and not secrets.compare_digest(given, f"Bearer {route.endpoint.api_key}".encode()):
            raise ApiError(401, "This is not the API key of this endpoint's episode.", "invalid_api_key")
        if (http.method, action) == ("GET", "/models"):
            model = {"id": route.endpoint.model, "object": "model", "created": 0, "owned_by": "turncredit"}
            return self._web.json_response({"object": "list", "data": [model]})
        if (http.method, action) != ("POST", "/chat/completions"):
            raise ApiError(404, "Only POST /chat/completions is served. Set your client to use it.", "unknown_url")
        if (http.content_length or 0) > MAX_BODY:
            raise self._web.HTTPRequestEntityTooLarge(MAX_BODY, http.content_length)

        request = read_request(await http.read())
        is_retry = http.headers.get("x-stainless-retry-count", "0") != "0"
        answer = asyncio.ensure_future(route.complete(request, is_retry))
        self.waiting += 1
        try:
            return await self._respond(http, route, request.stream, answer)
        finally:
            self.waiting -= 1
            answer.cancel()

    async def _respond(self, http: Any, route: _Route, stream: bool, answer: asyncio.Future) -> Any:
        """Both JSON and a stream may begin with blank lines. After the first of them, an error can only be the body."""
        kind = "text/event-stream" if stream else "application/json"
        beat = HEARTBEAT if route.private else None
        await asyncio.wait([answer], timeout=beat)
        if answer.done():
            return self._web.Response(text=_body(answer.result(), route.endpoint.model, stream), content_type=kind)
        response = self._web.StreamResponse(headers={"Content-Type": kind})
        with contextlib.suppress(ConnectionError):  # The client has left.
            await response.prepare(http)
            while not answer.done():
                await response.write(b"\n")
                await asyncio.wait([answer], timeout=beat)
            body = _body(answer.exception() or answer.result(), route.endpoint.model, stream)
            await response.write_eof(body.encode())
        return response


def _body(answer: Any, model: str, stream: bool) -> str:
    """The text of a completion, or of an `ApiError`."""
    if isinstance(answer, ApiError):
        parts: list[dict[str, Any]] = [answer.body]
    else:
        envelope = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time()), "model": model}
        envelope["object"] = "chat.completion.chunk" if stream else "chat.completion"
        parts = [envelope | part for part in (_chunks(answer) if stream else [_whole(answer)])]
    if not stream:
        return json.dumps(parts[0])
    return "".join(f"data: {data}\n\n" for data in (*map(json.dumps, parts), "[DONE]"))


def _whole(completion: Completion) -> dict[str, Any]:
    choice = {"index": 0, "message": completion.message(), "logprobs": None, "finish_reason": completion.finish_reason}
    return {"choices": [choice], "usage": _usage(completion)}


def _chunks(completion: Completion) -> Iterator[dict[str, Any]]:
    """A finished reply as a stream: its text, each call, the reason that it ended, and the usage if asked for."""
    message = completion.message()
    calls = [{"tool_calls": [{"index": index, **call}]} for index, call in enumerate(message.pop("tool_calls", ()))]
    for delta in (message, *calls, {}):
        reason = None if delta else completion.finish_reason
        yield {"choices": [{"index": 0, "delta": delta, "logprobs": None, "finish_reason": reason}]}
    if completion.request.stream_usage:
        yield {"choices": [], "usage": _usage(completion)}


def _usage(completion: Completion) -> dict[str, int]:
    read, written = completion.reply.context, completion.reply.tokens
    return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
