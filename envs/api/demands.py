"""What a request demands of its reply: a call, or JSON.

Forcing tokens would bias the gradient. So the policy is told the demand in words, and must learn to meet it.
"""

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from envs.parsing import unstorable
from envs.protocol import Call
from envs.runtime.extras import require


@dataclass(frozen=True)
class Demand:
    """The reply must call one of `tools`, if there are any. Unless it calls, it must fit any JSON `schema`."""

    tools: tuple[str, ...] = ()
    schema: Mapping[str, Any] | None = None

    def in_words(self) -> str:
        """What the policy is told, which is empty if nothing is demanded."""
        if self.tools:
            return f"Reply with a call of {' or '.join(self.tools)}."
        if self.schema is None:
            return ""
        return f"Give your answer as JSON that fits this schema: {json.dumps(self.schema, ensure_ascii=False)}"

    def miss(self, content: str | None, calls: Sequence[Call]) -> str | None:
        """How a reply with these sound calls misses the demand, if it does."""
        if self.tools:
            is_met = calls and all(call.name in self.tools for call in calls)
            return None if is_met else f"tool_choice asks for a call of {' or '.join(self.tools)}"
        if self.schema is None or calls:
            return None
        try:
            is_met = _validator(self.schema).is_valid(json.loads(content or ""))
        except (ValueError, RecursionError):
            is_met = False
        return None if is_met else "response_format asks for JSON that fits its schema"


def read_demand(tool_choice: Any, response_format: Any, offered: Collection[str]) -> Demand:
    """The demand in those two fields of a request."""
    return Demand(_forced(tool_choice, offered), _schema(response_format))


def _forced(choice: Any, offered: Collection[str]) -> tuple[str, ...]:
    match choice:
        case None | "auto" | "none":
            return ()
        case "required" | "any" if offered:
            return tuple(offered)
        case {"function": {"name": str(name)}} | {"name": str(name)} if name in offered:
            return (name,)
    raise ValueError(f"tool_choice={choice!r:.80} is not valid: expected auto, none, required or one of `tools`.")


def _schema(wanted: Any) -> Mapping[str, Any] | None:
    match wanted:
        case None | {"type": "text"}:
            return None
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}} | {"schema": dict(schema)}:
            jsonschema = require("jsonschema", "agents")
            if unstorable(schema) or not jsonschema.Draft7Validator(jsonschema.Draft7Validator.META_SCHEMA).is_valid(
                schema
            ):
                raise ValueError("The schema of response_format is not a valid JSON schema.")
            return schema
        case {"type": "json_object"}:
            return {"type": "object"}
    raise ValueError(f"response_format={wanted!r:.80} is not valid: expected text, json_object or json_schema.")


def _validator(schema: Mapping[str, Any]) -> Any:
    """With an empty registry, a reference in the schema is never fetched."""
    return require("jsonschema", "agents").Draft7Validator(schema, registry=require("referencing", "agents").Registry())
