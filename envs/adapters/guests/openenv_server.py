"""Serves a user's OpenEnv app at a free port of loopback, to whoever has its key."""

import asyncio
import contextlib
import secrets
import socket
from collections.abc import AsyncIterator
from typing import Any


def load(app: str) -> "Server":
    from uvicorn.importer import import_from_string

    return Server(import_from_string(app))


class Server:
    """An environment may run code, so the key keeps the machine's other users out."""

    def __init__(self, app: Any) -> None:
        self._app, self._key = app, secrets.token_hex(24)

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[dict[str, str]]:
        import uvicorn

        # A session is idle while the model trains, and a step may block this loop, so nothing is pinged.
        config = uvicorn.Config(self._guarded, interface="asgi3", log_level="warning", ws_ping_interval=None)
        server, listener = uvicorn.Server(config), socket.create_server(("127.0.0.1", 0))
        # Signals keep their usual effect. Uvicorn's handlers would stop the server and leave the process.
        server.capture_signals = contextlib.nullcontext  # type: ignore[method-assign,assignment]
        serving = asyncio.create_task(server.serve([listener]))
        while not (server.started or serving.done()):
            await asyncio.sleep(0.01)
        if not server.started:
            raise RuntimeError("The app failed as it started.")
        yield {"url": f"http://127.0.0.1:{listener.getsockname()[1]}", "key": self._key}
        server.should_exit = True
        await serving

    async def _guarded(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        from starlette.responses import Response

        given = dict(scope.get("headers", ())).get(b"authorization", b"")
        is_allowed = scope["type"] == "lifespan" or secrets.compare_digest(given, f"Bearer {self._key}".encode())
        await (self._app if is_allowed else Response(status_code=401))(scope, receive, send)
