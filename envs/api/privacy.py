"""Keeps an agent's libraries from sending its episodes to a server that the user did not name."""

import os
import sys

LOOPBACK = "127.0.0.1"


def keep_episodes_here() -> None:
    """Turns off the Agents SDK's upload of traces unless its variable is set, and takes loopback past any proxy."""
    if os.environ.setdefault("OPENAI_AGENTS_DISABLE_TRACING", "1").lower() in ("1", "true"):
        # The SDK reads its variable only once.
        getattr(sys.modules.get("agents"), "set_tracing_disabled", bool)(True)
    if not any(name.lower() in ("http_proxy", "all_proxy") for name in os.environ):
        return
    listed = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or ""
    if listed != "*" and LOOPBACK not in listed.split(","):
        os.environ["no_proxy"] = os.environ["NO_PROXY"] = f"{listed},{LOOPBACK}".lstrip(",")
