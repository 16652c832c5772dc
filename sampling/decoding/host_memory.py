"""The host's memory."""

import ctypes
import resource
import sys

SMALL = 2**31
"""A process that never held more bytes has little to return, and its steps are too short to pay for trying."""


def peak_bytes() -> int:
    """The most memory that this process has held."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def release_memory() -> None:
    """Returns freed arrays to the system. glibc keeps them in the pool of each thread, and so gains gigabytes."""
    if peak_bytes() > SMALL and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
