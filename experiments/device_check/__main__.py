"""Checks and times this machine's GPU or TPU. Each stage has a process and a time limit of its own."""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from experiments import cli
from experiments.device_check.stage import Stage
from models.backend import REHEARSAL


class Plan(NamedTuple):
    module: str
    seconds: int
    needs: tuple[str, ...] = ()


STAGES = {
    "learning": Plan("learning", 200),
    "gradient": Plan("gradient", 140),
    "weights": Plan("weights", 30),
    "kernels": Plan("kernels", 60, needs=("weights",)),
    "short": Plan("speed", 150, needs=("weights",)),
    "warm": Plan("speed", 90, needs=("weights", "short")),
    "large": Plan("speed", 150, needs=("weights",)),
    "peer": Plan("peer", 240, needs=("weights", "short", "large")),
}
"""The most telling first. The limits leave room for a slow host."""


def run_stage(stage: Stage, seconds: float) -> str:
    """How a stage ended. Nothing that it started outlives it, so the next one finds the device free."""
    arguments = STAGES[stage.name].module, json.dumps(vars(stage))
    command = [sys.executable, "-u", "-m", "experiments.device_check.stage", *arguments]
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
    parser.add_argument("--stages", nargs="+", choices=STAGES, help="by default all; each brings those that it needs")
    parser.add_argument("--patience", type=float, default=1, help="a factor on every time limit")
    parser.add_argument("--small", action="store_true", help="small sizes, which a CPU runs with a GPU's programs")
    flags = parser.parse_args()
    if not flags.patience > 0:
        raise ValueError(f"--patience={flags.patience} is not valid: expected more than 0.")
    wanted = {need for name in flags.stages or STAGES for need in (name, *STAGES[name].needs)}
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    out, endings = Path(flags.out), {}
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        for name in [name for name in STAGES if name in wanted]:
            stage = Stage(name, str(out), scratch, flags.small)
            print(f"== {name}", flush=True)
            stage.begin()
            started = time.time()
            endings[name] = run_stage(stage, STAGES[name].seconds * flags.patience)
            stage.add(ending=endings[name], stage_s=time.time() - started)
    cli.print_json(endings)
    if set(endings.values()) != {"passed"}:
        raise OSError(f"Not every stage passed. What they did measure is in {out}.")


if __name__ == "__main__":
    cli.run(main)
