"""TensorBoard's event files, written so that no fault of theirs can stop or hang a run."""

import logging
import math
import struct
import time
from collections.abc import Mapping

from etils import epath
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.record_writer import masked_crc32c
from tensorboardX.summary import scalar

from envs.runtime.deadline import within
from rl.run.workdir import replace

ROWS = 50
"""Rows in one file. A bucket cannot append, so each row writes its file again."""
TIMEOUT = 20.0


class Events:
    """Scalars for TensorBoard. Its own writers use a thread that dies at the first fault, and then block for ever."""

    def __init__(self, folder: epath.Path, first_step: int) -> None:
        self.folder, self._failing, self._not_before = folder, False, 0.0
        # TensorBoard drops what an earlier process logged from this step on.
        self._begin_file(Event(step=first_step, session_log=SessionLog(status=SessionLog.START)))

    def add(self, step: int, row: Mapping[str, float]) -> None:
        """Logs a row. If that fails it warns, and the next row of the file tries again."""
        if self._rows == ROWS:
            self._begin_file()
        self._rows += 1
        values = [scalar(name, value).value[0] for name, value in row.items() if math.isfinite(value)]
        self._data += _record(Event(step=step, summary={"value": values}))
        if time.monotonic() < self._not_before:
            return
        try:
            within(TIMEOUT, replace, self._path, self._data)
            self._failing = False
        except Exception as error:
            if isinstance(error, TimeoutError):  # Waiting at every row would slow the run.
                self._not_before = time.monotonic() + 30 * TIMEOUT
            if not self._failing:
                logging.getLogger(__name__).warning("TensorBoard events were not written; training goes on: %r", error)
            self._failing = True

    def _begin_file(self, *events: Event) -> None:
        self._path = self.folder / f"events.out.tfevents.{time.time():.6f}.turncredit"
        self._data, self._rows = b"".join(map(_record, (Event(file_version="brain.Event:2"), *events))), 0


def _record(event: Event) -> bytes:
    """TFRecord's framing: the length and the data, each followed by its checksum."""
    event.wall_time = time.time()
    data = event.SerializeToString()
    return b"".join(part + struct.pack("<I", masked_crc32c(part)) for part in (struct.pack("<Q", len(data)), data))
