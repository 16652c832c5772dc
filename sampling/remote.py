"""Plays episodes with a model behind an OpenAI-compatible server. They hold no tokens, so they only evaluate."""

import contextlib
import dataclasses
import json
import math
import os
import re
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from envs.api.calls import written_call
from envs.formats import Llama, Qwen
from envs.protocol import THINK, End, Env, Outcome, Prompt, Refused, Reply, Step, Unavailable
from envs.runtime.blame import explain
from envs.runtime.deadline import Lane
from envs.runtime.extras import require
from sampling.chat import CUT
from sampling.distribution import Distribution
from sampling.episode import Episode, ScoredTurn, finished, scored_turn
from sampling.settings import Request, Sampling
from sampling.stopwatch import Spent
from sampling.threads import method_call

CHARACTERS = 4
"""The server's tokenizer is unknown, so a tool's result is cut as if each token had this many."""

SLOTS = 32
"""Episodes at once, unless `sampling.slots` says otherwise."""


class _NoRoom(Exception):
    """The chat does not fit the server's context."""


class Remote:
    """A server's model. `key_env` names the environment variable that holds its key; without it, none is read."""

    def __init__(self, base_url: str, model: str, key_env: str | None, settings: Sampling) -> None:
        if not base_url.startswith(("http://", "https://")) or "@" in base_url:
            raise ValueError("--base_url must be an http(s) URL with no password; a key goes in --key_env.")
        if key_env is not None and not os.environ.get(key_env):
            raise ValueError("--key_env must be the name of an environment variable that is set, not the key itself.")
        self._openai, self._model, self._settings = require("openai", "judge"), model, settings
        self._key = os.environ[key_env].strip() if key_env else "no-key"
        self._client = self._openai.OpenAI(base_url=base_url, api_key=self._key, timeout=settings.timeout)
        self._limit_name, self._stopped = "max_tokens", threading.Event()

    def play(self, requests: Sequence[Request], how: Distribution) -> tuple[list[Episode], Spent]:
        """An episode for each request, `sampling.slots` at a time."""
        with ThreadPoolExecutor(self._settings.slots or SLOTS) as pool:
            try:
                return list(pool.map(partial(self._episode, how=how), requests)), {}
            except BaseException:
                self._stopped.set()
                raise

    def _episode(self, request: Request, how: Distribution) -> Episode:
        on_lane, env = partial(Lane().call, self._settings.timeout), None
        turns: list[ScoredTurn] = []
        try:
            env = on_lane(partial(request.env, request.task))
            end = self._converse(env, on_lane, how, turns)
            outcome = on_lane(method_call(env, "score", end)) if turns else Outcome(error="The prompt is too long.")
        except Unavailable:
            raise
        except Exception as error:
            end, outcome = "error", Outcome(error=explain(error))
        finally:
            if env is not None:
                with contextlib.suppress(Exception):
                    on_lane(env.close)
        return finished(request, turns, end, outcome)

    def _converse(self, env: Env, on_lane: Callable, how: Distribution, turns: list[ScoredTurn]) -> End:
        """Adds to `turns` until the episode ends, by the rules of `Rollout`."""
        prompt: Prompt = on_lane(method_call(env, "reset"))
        chats: list[list[dict[str, Any]]] = []
        step = Step()
        end: End = "turns"
        for number in range(self._settings.max_turns):
            messages = _for_server([] if prompt.follows is None else chats[prompt.follows], prompt)
            try:
                reply, message = self._ask(messages, prompt, how, getattr(env, "format", None))
            except _NoRoom:
                end = "context" if turns else "prompt"
                break
            chats.append([*messages, message])
            step = on_lane(method_call(env, "step", reply, self._clip))
            turns.append(scored_turn(reply, step))
            if step.prompt is None and (reply.cut or not step.messages):
                return "length" if reply.cut else "done"
            prompt = step.next_prompt(prompt, number)
        if step.if_unread is not None:
            turns[-1] = scored_turn(turns[-1].reply, dataclasses.replace(step, rewards=step.if_unread))
        return end

    def _ask(self, messages: list, prompt: Prompt, how: Distribution, format: Any) -> tuple[Reply, dict[str, Any]]:
        """The reply as an environment reads it, and as the server is shown it in later turns."""
        most = min(self._settings.max_turn_tokens, prompt.max_tokens or math.inf)
        options: dict[str, Any] = {"temperature": how.temperature, "top_p": how.top_p}
        options |= {"tools": list(prompt.tools)} if prompt.tools else {}
        options |= {"extra_body": {"top_k": how.top_k}} if how.top_k else {}
        response = self._create(messages, most, options)
        choice, tokens = response.choices[0], response.usage.completion_tokens if response.usage else 0
        # A server would drop the stop string, and not say which it was. So it is not told them.
        text, stopped = _up_to_stop(choice.message.content or "", prompt)
        message: dict[str, Any] = {"role": "assistant", "content": text}
        if stopped:  # The server also counted what came after the stop.
            tokens = math.ceil(tokens * len(text) / len(choice.message.content))
        offered = {tool["function"]["name"] for tool in prompt.tools}
        for call in choice.message.tool_calls or ():
            if call.function.name in offered or not prompt.from_client:  # An agent is not shown the others.
                message.setdefault("tool_calls", []).append(call.model_dump(exclude_none=True))
            with contextlib.suppress(ValueError):
                writer = format if isinstance(format, Llama) else Qwen()
                text += written_call(writer, call.function.name, json.loads(call.function.arguments or "{}"))
        return Reply(text, tokens, choice.finish_reason == "length" and not stopped), message

    def _create(self, messages: list, most: float, options: dict[str, Any]) -> Any:
        if self._stopped.is_set():
            raise Unavailable("The evaluation has stopped.")
        limit = self._limit_name
        try:
            return self._client.chat.completions.create(
                model=self._model, messages=messages, **{limit: most}, **options
            )
        except self._openai.APIError as error:
            cause, status = str(error).replace(self._key, "...")[:300], getattr(error, "status_code", None)
            if status == 400 and limit == "max_tokens" and "max_completion_tokens" in cause and "context" not in cause:
                self._limit_name = "max_completion_tokens"
                return self._create(messages, most, options)
            if status == 400 and re.search("context.(length|size|window)", f"{error.code} {cause}", re.IGNORECASE):
                raise _NoRoom from None
            # A refusal of one request makes its episode invalid. Any other fault would meet every episode.
            kind = ValueError if status == 400 else Refused if status in (401, 403, 404) else Unavailable
            raise kind(f"The request to --base_url failed: {cause}") from None

    def _clip(self, text: str) -> str:
        most = CHARACTERS * self._settings.max_result_tokens
        return text if len(text) <= most else text[:most] + CUT


def _for_server(before: list[dict[str, Any]], prompt: Prompt) -> list[dict[str, Any]]:
    """A server wants a call's arguments as JSON text, and exactly one result, with the call's id, for each call."""
    ids = [call["id"] for call in before[-1].get("tool_calls", ())] if before else []
    results = [message["content"] for message in prompt.messages if message["role"] == "tool"] if ids else []
    results += [results[-1] if results else ""] * len(ids)  # The last says why further calls did not run.
    chat = [
        *before,
        *({"role": "tool", "tool_call_id": own, "content": r} for own, r in zip(ids, results, strict=False)),
    ]
    for message in (dict(message) for message in prompt.messages if not (ids and message["role"] == "tool")):
        if "tool_calls" in message:
            message["tool_calls"] = [_with_text_arguments(call) for call in message["tool_calls"]]
        chat.append(message)
    return chat


def _with_text_arguments(call: dict[str, Any]) -> dict[str, Any]:
    arguments = call["function"]["arguments"]
    text = arguments if isinstance(arguments, str) else json.dumps(arguments)
    return call | {"function": call["function"] | {"arguments": text}}


def _up_to_stop(text: str, prompt: Prompt) -> tuple[str, bool]:
    """The text up to the end of the first stop string that follows its thinking, and whether it has one."""
    start = max(text.find(closing) for _, closing in (prompt.thinking, THINK)) + 1
    ends = [text.index(stop, start) + len(stop) for stop in prompt.stop if stop in text[start:]]
    return text[: min(ends, default=len(text))], bool(ends)
