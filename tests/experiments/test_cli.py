"""Exit statuses, and where compiled programs are kept."""

import errno
import os
import subprocess
import sys

import pytest

from envs import Unavailable
from experiments import cli
from tests.helpers import ROOT


@pytest.mark.parametrize(
    ("error", "status"),
    [
        *[(Unavailable("The judge is down."), 75), (ConnectionError(), 75), (ValueError("UNAVAILABLE: a host"), 75)],
        *[(OSError(errno.ENOSPC, "Full"), 1), (FloatingPointError(), 1), (KeyError(), 1), (ImportError(), 2)],
    ],
)
def test_only_a_fault_that_may_heal_gets_the_launchers_status(monkeypatch, error, status):
    def main():
        raise error

    monkeypatch.setenv("TURNCREDIT_RETRY_STATUS", "75")
    monkeypatch.setattr("logging.basicConfig", lambda **options: None)
    with pytest.raises(SystemExit) as stop:
        cli.run(main)
    assert stop.value.code == status


@pytest.mark.slow
def test_compiled_programs_live_with_a_workdir_in_a_bucket():
    code = (
        "import jax; from experiments import cli; cli.use_compilation_cache('gs://bucket/run');"
        "print(jax.config.jax_compilation_cache_dir)"
    )
    env = {name: value for name, value in os.environ.items() if name != "JAX_COMPILATION_CACHE_DIR"}
    assert subprocess.check_output([sys.executable, "-c", code], env=env, cwd=ROOT) == b"gs://bucket/run/compiled\n"
