import asyncio
import contextvars
import sys
import threading
import time
from functools import partial

import pytest

from envs.runtime.deadline import MAX_ABANDONED, within


def test_results_and_exceptions_pass_through():
    assert within(5, divmod, 7, 2) == (3, 1)
    assert within(5, partial(asyncio.sleep, 0), "slept") == "slept"
    with pytest.raises(ZeroDivisionError):
        within(5, divmod, 1, 0)


def test_exit_does_not_end_the_caller():
    with pytest.raises(RuntimeError, match="SystemExit"):
        within(5, sys.exit, 3)


def test_a_late_coroutine_is_cancelled():
    cancelled = threading.Event()

    async def slow():
        try:
            await asyncio.sleep(60)
        except asyncio.CancelledError:
            cancelled.set()
            raise

    with pytest.raises(TimeoutError):
        within(0.3, slow)
    assert cancelled.wait(5)


def test_hanging_threads_are_bounded_for_each_function_until_they_return():
    release, entered = threading.Event(), threading.Semaphore(0)

    class World:
        def step(self):
            entered.release()
            return release.wait(60)

    for _ in range(MAX_ABANDONED + 20):
        with pytest.raises(TimeoutError):
            within(0.001, partial(World().step))
    assert all(entered.acquire(timeout=5) for _ in range(MAX_ABANDONED))
    assert not entered.acquire(timeout=0.2)
    start = time.monotonic()
    with pytest.raises(TimeoutError, match="still hang"):
        within(30, World().step)
    assert time.monotonic() - start < 5
    assert within(5, lambda: "another function") == "another function"
    release.set()
    time.sleep(0.5)
    assert within(5, World().step)


def test_threads_are_reused_with_a_clean_context():
    variable, before = contextvars.ContextVar("variable", default=0), threading.active_count()

    def count():
        variable.set(variable.get() + 1)
        return variable.get(), threading.current_thread()

    counts, threads = zip(*(within(5, count) for _ in range(500)), strict=True)
    assert set(counts) == {1}
    assert len(set(threads)) < before + 20 and threading.active_count() < before + 20
