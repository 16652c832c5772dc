"""Checks and times this machine's GPU or TPU. Each stage has a process and a time limit of its own."""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from experiments import cli
from experiments.device_check.stage import Stage
from models.backend import REHEARSAL

LIMITS = {"learning": 140, "weights": 30, "kernels": 60, "short": 130, "warm": 40, "large": 110, "peer": 70}
"""The stages, the most telling first, with their seconds. Together they stay within ten minutes."""
NEEDS = {"kernels": ["weights"], "short": ["weights"], "warm": ["weights", "short"], "large": ["weights"]}
NEEDS |= {"peer": ["weights", "short", "large"]}


def run_stage(stage: Stage, seconds: float) -> str:
    """How a stage ended. Nothing that it started outlives it, so the next one finds the device free."""
    command = [sys.executable, "-u", "-m", "experiments.device_check.stages", stage.to_json()]
    rehearsal = {REHEARSAL: os.environ.get(REHEARSAL, "gpu")} if stage.small else {}
    process = subprocess.Popen(command, env=os.environ | rehearsal, start_new_session=True)
    try:
        return "passed" if process.wait(seconds) == 0 else f"failed with status {process.returncode}"
    except subprocess.TimeoutExpired:
        return f"stopped after {seconds:g} s"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def main() -> None:
    parser = argparse.ArgumentParser("python -m experiments.device_check", description=__doc__)
    parser.add_argument("--out", default="runs/gpu-check", help="the folder for the figures")
    parser.add_argument("--stages", nargs="+", choices=LIMITS, help="by default all; each brings those that it needs")
    parser.add_argument("--patience", type=float, default=1, help="a factor on every time limit")
    parser.add_argument("--small", action="store_true", help="small sizes, which a CPU runs with a GPU's programs")
    flags = parser.parse_args()
    if not flags.patience > 0:
        raise ValueError(f"--patience={flags.patience} is not valid: expected more than 0.")
    wanted = {need for name in flags.stages or LIMITS for need in (name, *NEEDS.get(name, ()))}
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    out, endings = Path(flags.out), {}
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        for name in [name for name in LIMITS if name in wanted]:
            stage = Stage(name, str(out), scratch, flags.small)
            print(f"== {name}", flush=True)
            stage.begin()
            started = time.time()
            endings[name] = run_stage(stage, LIMITS[name] * flags.patience)
            stage.add(ending=endings[name], stage_s=time.time() - started)
    cli.print_json(endings)
    if set(endings.values()) != {"passed"}:
        raise OSError(f"Not every stage passed. What they did measure is in {out}.")


if __name__ == "__main__":
    cli.run(main)
