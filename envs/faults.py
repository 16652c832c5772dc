"""Whose fault a failure is. Tools, rewards, agents and games all follow this one rule.

The world's faults are a connection, a dead server, a lack of resources and our own deadlines. The call is tried again,
and then the episode is left out. Any other failure that follows a reply is the policy's: its episode counts, and ranks
last in its group. Leaving that one out would put it above every episode with a negative advantage.
"""

import dataclasses
import errno
import logging
import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import NamedTuple, TypeVar

import tenacity

from envs.protocol import Outcome, Reward, Rewards, Task, Transcript, Unavailable, Whose
from envs.runtime.deadline import within
from envs.runtime.user_code import explain, printable, summary, users_line

T = TypeVar("T")

ATTEMPTS, FIRST_WAIT = 3, 0.2
"""How often a call is made while the world fails it, and the seconds before the second time."""
OUTAGES = {
    *("ConnectionError", "TimeoutError", "MemoryError", "gaierror", "SSLError"),
    *("APIConnectionError", "NetworkError", "TimeoutException", "RemoteProtocolError"),  # openai and httpx
    *("Timeout", "ChunkedEncodingError", "ClientConnectionError"),  # requests and aiohttp
}
"""Classes of errors, by name, since their libraries may not be installed."""
ERRNOS = {errno.EIO, errno.ENOSPC, errno.ENOMEM, errno.EMFILE, errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTUNREACH}
STATUSES = {401, 408, 429, *range(500, 600)}
"""What a server answers whatever it was asked."""

_logged: set[tuple[str, str]] = set()


class Overran(TimeoutError):
    """What the policy wrote ran past the limit of its sandbox. Unlike other timeouts, that is the policy's doing."""


class Fault(NamedTuple):
    """Why an episode could not be played or scored."""

    whose: Whose
    cause: str

    @classmethod
    def of(cls, error: BaseException, opening: str = "") -> "Fault":
        """The fault behind an error that a user's code raised after a reply."""
        return cls("world" if is_outage(error) else "policy", opening + explain(error))


def gravest(*faults: Fault | None) -> Fault | None:
    """The first of the policy's faults, or else the first. An outage does not excuse the policy."""
    return min(filter(None, faults), key=lambda fault: fault.whose != "policy", default=None)


def failed(fault: Fault | None, outcome: Outcome) -> Outcome:
    """The outcome with its fault, if it has one."""
    return outcome if fault is None else dataclasses.replace(outcome, error=fault.cause, fault=fault.whose)


def is_outage(error: BaseException) -> bool:
    """Whether the world caused an error, or the one that it was raised from."""
    return any(map(_is_outage, _with_causes(error)))


def may_be_running(error: BaseException) -> bool:
    """Whether an error says that a call was made and not waited for."""
    names = {kind.__name__ for cause in _with_causes(error) for kind in type(cause).__mro__}
    return any("Timeout" in name for name in names) and "ConnectTimeout" not in names


def retried(call: Callable[[], T], may_repeat: Callable[[BaseException], bool] = lambda error: True) -> T:
    """The result of a call, which is made again after an outage."""
    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(lambda error: is_outage(error) and may_repeat(error)),
        stop=tenacity.stop_after_attempt(ATTEMPTS),
        wait=tenacity.wait_exponential(FIRST_WAIT),
        reraise=True,
    )
    return retrying(call)


def call_rewards(
    rewards: Mapping[str, Reward], transcript: Transcript, timeout: float = math.inf
) -> tuple[Rewards, Fault | None]:
    """Each reward's value, which is None if it failed, and the fault behind that."""
    paid: dict[str, float | None] = dict.fromkeys(rewards)
    fault = None
    for name, reward in rewards.items():
        try:
            call = partial(within, timeout, reward, transcript)
            value = retried(call, may_repeat=lambda error: not isinstance(error, Unavailable))
            if value is not None and not math.isfinite(value):
                raise ValueError(f"it returned {value}")
            paid[name] = None if value is None else float(value)
        except Unavailable:
            raise
        except Exception as error:
            fault = gravest(fault, Fault.of(error, f"The reward {name!r} was not scored. "))
            warn_once(f"{name!r} is not scored", summary(error), transcript.task, users_line(error))
    return paid, fault


def warn_once(what: str, cause: str, task: Task, line: str = "") -> None:
    """Logs the first fault of each kind. A cause begins with its kind, up to a colon."""
    if (kind := (what, cause.partition(":")[0])) not in _logged:
        _logged.add(kind)
        message = "%s on %s: %.300r. More like it are only counted.%s"
        logging.getLogger(__name__).warning(message, what, printable(str(task.id), 100, ""), cause, line)


def _is_outage(error: BaseException) -> bool:
    if isinstance(error, Overran):
        return False
    kinds = {kind.__name__ for kind in type(error).__mro__}
    is_system = isinstance(error, OSError) and error.errno in ERRNOS
    return isinstance(error, Unavailable) or bool(kinds & OUTAGES) or is_system or _status(error) in STATUSES


def _status(error: BaseException) -> int | None:
    """The HTTP status of an error of openai, httpx, requests, aiohttp or urllib."""
    response = getattr(error, "response", None)
    status = getattr(error if response is None else response, "status_code", None) or getattr(error, "status", None)
    return status if isinstance(status, int) else None


def _with_causes(error: BaseException, depth: int = 8) -> Iterator[BaseException]:
    yield error
    handled = None if error.__suppress_context__ else error.__context__
    grouped = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
    reason = getattr(error, "reason", None)  # urllib's
    for cause in (error.__cause__ or handled, reason, *grouped) if depth else ():
        if isinstance(cause, BaseException):
            yield from _with_causes(cause, depth - 1)
