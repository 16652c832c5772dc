"""An agent that calls a tool through the OpenAI client, bare requests, and episodes with scripted replies."""

import functools
import json
import urllib.error
import urllib.request
from functools import partial

import openai

from envs import AgentEnv
from envs.api.server import Server
from envs.api.turns import to_completion
from envs.protocol import Reply
from envs.rewards import exact_match
from tests.helpers import tiny

TEXT = {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]}
ECHO = {"type": "function", "function": {"name": "echo", "description": "", "parameters": TEXT}}
CALL = '<tool_call>{"name": "echo", "arguments": {"text": "Lima"}}</tool_call>'
HELLO = [{"role": "user", "content": "Hello"}]


def asking(endpoint, **options):
    client = openai.OpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key, **options)
    return partial(client.chat.completions.create, model="any")


def calling(task, endpoint, **options):
    ask, messages = asking(endpoint), [{"role": "user", "content": [{"type": "text", "text": task.question}]}]
    while (reply := ask(messages=messages, tools=[ECHO], **options).choices[0].message).tool_calls:
        messages.append(reply)
        for call in reply.tool_calls:
            messages.append({"role": "tool", "tool_call_id": call.id, "content": call.function.arguments})
    return reply.content


def post(endpoint, body, key=None, path="/chat/completions"):
    """The status and the JSON of a bare request."""
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    headers = {"Authorization": f"Bearer {key or endpoint.api_key}"}
    try:
        with urllib.request.urlopen(urllib.request.Request(endpoint.base_url + path, data, headers)) as response:
            return response.status, json.load(response)
    except urllib.error.HTTPError as error:
        return error.code, json.load(error)


def roomy(**limits):
    return tiny.limited(**{"max_turns": 4, "max_turn_tokens": 100, "max_context": 768, **limits})


def scripted(agent, *turns, using=None, **options):
    """The episode in which the policy ends each of these replies with its end token."""
    env = partial(AgentEnv, agent=agent, outcome_rewards={"right": exact_match}, **options)
    return tiny.scripted(env, *(f"{turn}<|end|>" for turn in turns), using=using or roomy())


@functools.cache
def _server():
    return Server()


def replying(text, private=False, **reply):
    """The real server with no model behind it. It gives one reply to every request, and lists those that it read."""
    seen = []

    async def complete(request, retry):
        seen.append(request)
        return to_completion(request, None, Reply(text, 5, context=7, **reply))

    server = _server()
    return server.open_private(complete, lambda error: None) if private else server.open(complete, "policy"), seen
