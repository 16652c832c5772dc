"""The other interpreters that docs/environments.md sets up, and the processes that they leave."""

import os
import re
import shlex
import subprocess
import sys
import time
from pathlib import Path

import filelock
import psutil

from tests.helpers import HELPERS, ROOT

PAGE = (ROOT / "docs/environments.md").read_text()
FOREIGN = HELPERS / "foreign"
"""Environments that only another interpreter can import."""
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "turncredit", "interpreters")
VARIABLES = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}


def interpreter(package, version=None):
    """The folder that the manual's command makes, with another version if one is given. It is kept between runs."""
    command, own = re.search(rf"^\$ python (-m venv \.venv-{package} .*==)(\S+)$", PAGE, re.M).groups()
    folder = CACHE / f"{package}-{version or own}"
    folder.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(folder / "lock"):
        if not (folder / "installed").exists():
            line = f"{shlex.quote(sys.executable)} {command}{version or own}"
            subprocess.run(line, shell=True, check=True, cwd=folder, env=VARIABLES)
            (folder / "installed").touch()
    return str(folder / f".venv-{package}")


def survivors(processes, seconds=15):
    """Those that have not ended after some seconds."""

    def is_alive(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + seconds
    while (alive := list(filter(is_alive, processes))) and time.monotonic() < deadline:
        time.sleep(0.05)
    return alive
