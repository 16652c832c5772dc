"""Deadlines that work on any thread."""

import asyncio
import contextvars
import functools
import inspect
import os
import queue
import threading
import time
from collections.abc import Callable
from typing import Any

MAX_ABANDONED = 64

# Threads belong to the process, so the records of those that are idle and of those that overran do too.
_idle: list[queue.SimpleQueue] = []
_abandoned: dict[queue.SimpleQueue, tuple[str, object]] = {}
_lock = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)


def in_background(job: Callable[[], None]) -> None:
    """Runs `job` at once on a daemon thread. Starting a thread costs more than most rewards, so idle ones are reused.

    The threads of `concurrent.futures` will not do: one that hangs keeps the process from ending.
    """
    try:
        inbox = _idle.pop()
    except IndexError:
        threading.Thread(target=_serve, args=(inbox := queue.SimpleQueue(),), daemon=True).start()
    inbox.put(job)


def _serve(inbox: queue.SimpleQueue) -> None:
    while True:
        contextvars.Context().run(inbox.get())
        _idle.append(inbox)


def within(seconds: float, fn: Callable[..., Any], *args: Any) -> Any:
    """`fn(*args)`, or `TimeoutError` after `seconds`.

    A coroutine runs on an event loop of its own and is cancelled at the deadline. A thread cannot be killed, so a
    plain function is abandoned. While `MAX_ABANDONED` calls of one function hang, further calls of it fail at once.
    """
    name, code = _identity(fn)
    with _lock:
        for late in [late for late in _abandoned if not late.empty()]:
            del _abandoned[late]
        hanging = sum(key == (name, code) for key in _abandoned.values())
    if hanging >= MAX_ABANDONED:
        raise TimeoutError(f"{name} was not run: {hanging} earlier calls still hang.")

    deadline = time.monotonic() + seconds
    outcome: queue.SimpleQueue[tuple[Any, Exception | None]] = queue.SimpleQueue()

    def run() -> None:
        try:
            result = fn(*args)
            if inspect.isawaitable(result):
                result = asyncio.run(asyncio.wait_for(result, deadline - time.monotonic()))
            outcome.put((result, None))
        except Exception as error:
            outcome.put((None, error))
        except BaseException as error:  # A sys.exit() in a user's function must not end the caller.
            outcome.put((None, RuntimeError(f"{name} raised {error!r}.")))

    in_background(run)
    try:
        result, error = outcome.get(timeout=min(seconds, threading.TIMEOUT_MAX))
    except queue.Empty:
        with _lock:
            _abandoned[outcome] = (name, code)
        raise TimeoutError(f"{name} did not return within {seconds:g} s.") from None
    if error is not None:
        raise error
    return result


def _identity(fn: Callable[..., Any]) -> tuple[str, object]:
    """The same for the partials, closures and bound methods that each episode makes of one function."""
    while isinstance(fn, functools.partial):
        fn = fn.func
    return getattr(fn, "__name__", type(fn).__name__), getattr(fn, "__code__", type(fn))
