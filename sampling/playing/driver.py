"""Runs many episodes' work between turns. Our own code shares one thread, and a user's runs on its episode's lane.

Hundreds of threads that each render and tokenise text would spend most of their time passing Python's lock around.
"""

import queue
from collections.abc import Callable, Generator
from typing import Any, TypeVar

from envs.runtime.deadline import Ending, Lane, in_background

T = TypeVar("T")
Job = Generator[tuple[Lane, Callable[[], Any]], Any, T]
"""Yields each call that needs a deadline with the lane to run it on, and is sent its result or thrown its error."""


def run_here(job: Job[T], seconds: float) -> T:
    """A job's result. Each of its calls has `seconds`."""
    try:
        lane, call = next(job)
        while True:
            try:
                result = lane.call(seconds, call)
            except Exception as error:
                lane, call = job.throw(error)
            else:
                lane, call = job.send(result)
    except StopIteration as stop:
        return stop.value


class Driver:
    """Runs jobs at once, in the background. `finished` gets each job's name with its result, or with what it raised."""

    def __init__(self, seconds: float) -> None:
        self.finished: queue.SimpleQueue[tuple[Any, Any]] = queue.SimpleQueue()
        self._seconds = seconds
        self._events: queue.SimpleQueue[tuple[Any, Job, Ending] | None] = queue.SimpleQueue()
        self._unfinished: set[Job] = set()
        in_background(self._serve)

    def start(self, name: Any, job: Job) -> None:
        """Begins a job."""
        self._unfinished.add(job)
        self._events.put((name, job, (None, None)))

    def stop(self) -> None:
        """Lets the thread go, once the jobs that have begun are finished."""
        self._events.put(None)

    def _serve(self) -> None:
        stopped = False
        while self._unfinished or not stopped:
            if (event := self._events.get()) is None:
                stopped = True
            else:
                self._resume(*event)

    def _resume(self, name: Any, job: Job, ending: Ending) -> None:
        result, error = ending
        try:
            lane, call = job.send(result) if error is None else job.throw(error)
            lane.start(self._seconds, call, lambda ending: self._events.put((name, job, ending)))
        except BaseException as end:
            self._unfinished.remove(job)
            self.finished.put((name, end.value if isinstance(end, StopIteration) else end))
