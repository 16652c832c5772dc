"""The host's memory. Tells glibc when to keep freed memory and when to return it. Other C libraries are left alone."""

import contextlib
import ctypes
import functools
import resource
import sys
from collections.abc import Iterator
from typing import Any

M_TRIM_THRESHOLD, M_TOP_PAD, M_MMAP_THRESHOLD = -1, -2, -3
MIB = 2**20
SMALL = 2048 * MIB
"""A process that never held more has little to return, and its steps are too short to pay for trying."""


def peak_bytes() -> int:
    """The most memory that this process has held."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def release_memory() -> None:
    """Returns freed arrays to the system. glibc keeps them in the pool of each thread, and so gains gigabytes."""
    if peak_bytes() > SMALL:
        _call("malloc_trim", 0)


@contextlib.contextmanager
def reusing_memory() -> Iterator[None]:
    """Keeps freed arrays for the next ones. Each page that comes fresh from the system costs a fault."""
    release_memory()
    _call("mallopt", M_MMAP_THRESHOLD, 32 * MIB)
    _call("mallopt", M_TRIM_THRESHOLD, 2047 * MIB)
    _call("mallopt", M_TOP_PAD, 64 * MIB)
    try:
        yield
    finally:
        _call("mallopt", M_TRIM_THRESHOLD, 64 * MIB)
        _call("mallopt", M_TOP_PAD, MIB // 8)
        release_memory()


def _call(name: str, *args: int) -> None:
    if (function := _libc_function(name)) is not None:
        function(*args)


@functools.cache
def _libc_function(name: str) -> Any:
    return getattr(ctypes.CDLL(None), name, None)
