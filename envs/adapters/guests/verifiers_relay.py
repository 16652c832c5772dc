"""One address for all the episodes' endpoints, since verifiers keeps a client for each address until it ends."""

import contextlib
import secrets
from collections.abc import AsyncIterator
from typing import Any

HANDED_ON = "Content-Type", "anthropic-version", "x-stainless-retry-count"


class Relay:
    """Hands a request on by its model, for which `routes` has a base URL and a key."""

    def __init__(self) -> None:
        self.key = secrets.token_hex(24)
        self.routes: dict[str, tuple[str, str]] = {}

    @contextlib.asynccontextmanager
    async def listening(self) -> AsyncIterator[str]:
        """Yields its base URL."""
        from aiohttp import ClientSession, ClientTimeout, TCPConnector, web

        application = web.Application(client_max_size=0)  # The endpoint has the limit.
        application.router.add_post("/v1/{path:.*}", self._hand_on)
        runner = web.AppRunner(application, handler_cancellation=True, access_log=None)
        await runner.setup()
        try:
            await web.TCPSite(runner, "127.0.0.1", 0, backlog=4096).start()
            async with ClientSession(connector=TCPConnector(limit=0), timeout=ClientTimeout()) as self._session:
                yield f"http://127.0.0.1:{runner.addresses[0][1]}/v1"
        finally:
            await runner.cleanup()

    async def _hand_on(self, request: Any) -> Any:
        from aiohttp import web

        given = request.headers.get("x-api-key") or request.headers.get("Authorization", "").removeprefix("Bearer ")
        if not secrets.compare_digest(given.encode(errors="replace"), self.key.encode()):
            raise web.HTTPUnauthorized
        if (route := self.routes.get((await request.json())["model"])) is None:
            raise web.HTTPNotFound
        base_url, key = route
        headers = {name: request.headers[name] for name in HANDED_ON if name in request.headers}
        headers["Authorization"] = f"Bearer {key}"
        url = f"{base_url}/{request.match_info['path']}"
        async with self._session.post(url, data=await request.read(), headers=headers) as answer:
            return web.Response(body=await answer.read(), status=answer.status, content_type=answer.content_type)
