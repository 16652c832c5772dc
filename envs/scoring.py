"""Calls reward functions, and says whose fault it is if one fails."""

import logging
import math
from collections.abc import Mapping
from functools import partial

from envs.faults import Fault, gravest, retried
from envs.protocol import Reward, Rewards, Task, Transcript, Unavailable
from envs.runtime.deadline import within
from envs.runtime.user_code import printable, summary, users_line

_logged: set[tuple[str, str]] = set()


def pay(rewards: Mapping[str, Reward], transcript: Transcript, timeout: float) -> tuple[Rewards, Fault | None]:
    """Each reward's value, which is None if it failed, and the fault behind that."""
    paid: dict[str, float | None] = dict.fromkeys(rewards)
    fault = None
    for name, reward in rewards.items():
        try:
            value = retried(partial(within, timeout, reward, transcript), _may_repeat)
            if value is not None and not math.isfinite(value):
                raise ValueError(f"it returned {value}")
            paid[name] = None if value is None else float(value)
        except Unavailable:
            raise
        except Exception as error:
            fault = gravest(fault, Fault.of(error, f"The reward {name!r} was not scored. "))
            warn_once(f"{name!r} is not scored", summary(error), transcript.task, users_line(error))
    return paid, fault


def costs_only(rewards: Rewards) -> Rewards:
    """What a turn keeps of its rewards if the policy never reads its results."""
    return {name: paid and min(paid, 0.0) for name, paid in rewards.items()}


def warn_once(what: str, cause: str, task: Task, line: str = "") -> None:
    """Logs the first fault of each kind. A cause begins with its kind, up to a colon."""
    if (kind := (what, cause.partition(":")[0])) not in _logged:
        _logged.add(kind)
        message = "%s on %s: %.300r. More like it are only counted.%s"
        logging.getLogger(__name__).warning(message, what, printable(str(task.id), 100, ""), cause, line)


def _may_repeat(error: BaseException) -> bool:
    return not isinstance(error, Unavailable)
