"""One event loop for all coroutines, so that async tools and agents can share locks, semaphores and clients."""

import asyncio
import concurrent.futures
import functools
import logging
import os
import threading
from collections.abc import Awaitable, Callable
from typing import Any

BLOCKED = 1.0
"""Seconds for which a loop may ignore a late call's cancellation before it is given up."""

_lock = threading.Lock()
_newest = [threading.Event()]
"""That of the coroutine that began last."""
_loops: dict[int, asyncio.AbstractEventLoop] = {}
"""By process, since a forked child inherits no running thread."""


def wait_for(awaitable: Awaitable, seconds: float, late: TimeoutError) -> Any:
    """An awaitable's result. Once it has run for `seconds` it is cancelled, and `late` is raised."""
    loop, seconds = _shared_loop(), min(seconds, threading.TIMEOUT_MAX)
    began, ended = threading.Event(), threading.Event()
    # The future hears of the end only after all that is queued on the loop has had its turn, so it cannot be timed.
    future = asyncio.run_coroutine_threadsafe(_contained(awaitable, began, ended), loop)
    if _begins(began, seconds) and ended.wait(seconds):
        return future.result()
    future.cancel()
    _give_up_if_blocked(loop)
    raise late


def launch(awaitable: Awaitable, may_be_stuck: Callable[[], bool]) -> concurrent.futures.Future:
    """Begins an awaitable with no deadline. If a coroutine blocks the loop and `may_be_stuck`, it gets another loop."""
    began, claim = threading.Event(), threading.Lock()

    async def unless_moved() -> Any:
        return await _contained(awaitable, began, threading.Event()) if claim.acquire(blocking=False) else None

    loop = _shared_loop()
    future = asyncio.run_coroutine_threadsafe(unless_moved(), loop)
    while not _begins(began, BLOCKED):
        if may_be_stuck() and _is_blocked(loop) and claim.acquire(blocking=False):
            _warn_of_blocking()
            return _alone(awaitable)
    return future


def _alone(awaitable: Awaitable) -> concurrent.futures.Future:
    """Begins an awaitable on a loop that ends with it."""
    loop = asyncio.new_event_loop()

    def serve() -> None:
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            runner.get_loop().run_forever()

    future = asyncio.run_coroutine_threadsafe(_contained(awaitable, threading.Event(), threading.Event()), loop)
    future.add_done_callback(lambda _: loop.call_soon_threadsafe(loop.stop))
    threading.Thread(target=serve, daemon=True).start()
    return future


def _begins(began: threading.Event, seconds: float) -> bool:
    """Waits behind coroutines that block the loop, for as long as each takes less than `seconds`."""
    before = None
    while before is not _newest[0]:
        before = _newest[0]
        if began.wait(seconds):
            return True
    return False


async def _contained(awaitable: Awaitable, began: threading.Event, ended: threading.Event) -> Any:
    _newest[0] = began
    began.set()
    try:
        return await awaitable
    except (SystemExit, KeyboardInterrupt) as error:  # These would stop the loop.
        raise RuntimeError(f"A coroutine raised {error!r}.") from error
    finally:
        ended.set()


def _shared_loop() -> asyncio.AbstractEventLoop:
    with _lock:
        if os.getpid() not in _loops:
            loop = _loops[os.getpid()] = asyncio.new_event_loop()
            # The default of a few threads would make the calls of `asyncio.to_thread` queue.
            loop.set_default_executor(concurrent.futures.ThreadPoolExecutor(1024))
            threading.Thread(target=loop.run_forever, name="coroutines", daemon=True).start()
        return _loops[os.getpid()]


def _is_blocked(loop: asyncio.AbstractEventLoop) -> bool:
    answered = threading.Event()
    loop.call_soon_threadsafe(answered.set)
    return not answered.wait(BLOCKED)


def _give_up_if_blocked(loop: asyncio.AbstractEventLoop) -> None:
    if not _is_blocked(loop):
        return
    with _lock:
        if _loops.get(os.getpid()) is loop:
            del _loops[os.getpid()]
            _warn_of_blocking()


@functools.cache
def _warn_of_blocking() -> None:
    logging.getLogger(__name__).warning(
        "An async function blocks the event loop, so later calls get a new one. Make it a plain function."
    )
