"""An agent that calls a tool through the OpenAI client."""

from functools import partial

import openai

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
