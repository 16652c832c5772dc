"""The chat completions, Responses and Messages APIs, as agents and other clients speak them to a policy."""
