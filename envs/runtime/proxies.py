"""Keeps requests to our own servers away from a proxy, which would see the episodes and could not reach them."""

from collections.abc import MutableMapping

LOOPBACK = "127.0.0.1"


def exempt_loopback(variables: MutableMapping[str, str]) -> None:
    """Adds loopback to the hosts that clients reach directly, in some environment variables."""
    direct = variables.get("no_proxy") or variables.get("NO_PROXY") or ""
    if direct != "*" and LOOPBACK not in direct.split(","):
        direct = f"{direct},{LOOPBACK}".lstrip(",")
    variables["no_proxy"] = variables["NO_PROXY"] = direct
