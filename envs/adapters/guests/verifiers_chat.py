"""A harness of verifiers that chats and calls the task's tools. Its own `null` starts a process for every turn."""

import contextlib
import json
import sys
import types
from importlib.machinery import ModuleSpec
from typing import Any

ID = "turncredit_chat"


def install_harness() -> Any:
    """The harness's config. verifiers finds a harness as the one export of a module."""
    import verifiers.v1 as vf

    class ChatHarness(vf.Harness[vf.HarnessConfig]):
        APPENDS_SYSTEM_PROMPT = SUPPORTS_MCP = SUPPORTS_RESUME = True
        EXECUTES_CODE = NEEDS_CONTAINER = False

        async def launch(
            self, ctx: Any, trace: Any, runtime: Any, endpoint: str, secret: str, mcp_urls: dict[str, str], data: Any
        ) -> Any:
            servers = {name: {"url": url, "timeout": self.config.tool_timeout} for name, url in mcp_urls.items()}
            refusal = await _chat(endpoint, secret, ctx.model, _opening(data), servers)
            return vf.ProgramResult(exit_code=int(refusal is not None), stdout="", stderr=refusal or "")

    module = sys.modules[ID] = types.ModuleType(ID)
    vars(module).update(ChatHarness=ChatHarness, __all__=["ChatHarness"], __spec__=ModuleSpec(ID, None))
    return vf.HarnessConfig(id=ID)


def _opening(data: Any) -> list[dict[str, Any]]:
    from verifiers.v1.dialects.chat import message_to_wire

    system = [{"role": "system", "content": data.system_prompt}] if data.system_prompt else []
    if isinstance(data.prompt, str):
        return [*system, {"role": "user", "content": data.prompt}]
    return [*system, *map(message_to_wire, data.prompt)]


async def _chat(url: str, key: str, model: str, messages: list[dict[str, Any]], servers: dict[str, Any]) -> str | None:
    """Goes on until a reply has no call. If a request is refused first, this gives the reason."""
    from aiohttp import ClientSession, ClientTimeout
    from verifiers.v1.harnesses.utils import mcp

    async with contextlib.AsyncExitStack() as stack:
        session = ClientSession(headers={"Authorization": f"Bearer {key}"}, timeout=ClientTimeout())
        await stack.enter_async_context(session)
        tools, names, connections = await mcp.connect_mcp({"mcpServers": servers}, stack)
        offer = {"tools": tools} if tools else {}
        while True:
            body = {"model": model, "messages": messages, **offer}
            async with session.post(f"{url}/chat/completions", json=body) as response:
                if not response.ok:
                    return await response.text()
                reply = (await response.json())["choices"][0]["message"]
            if not reply.get("tool_calls"):
                return None
            messages.append(reply)
            for call in reply["tool_calls"]:  # The endpoint gives only sound calls of the tools that were offered.
                name, arguments = call["function"]["name"], json.loads(call["function"]["arguments"])
                result = await mcp.call_mcp(connections, names, name, arguments)
                messages.append({"role": "tool", "tool_call_id": call["id"], "name": name, "content": result})
