"""The same steps in torch: by TRL, or by a plain loop where TRL is missing."""

import importlib.util
import sys

from experiments.benchmark.peers import beside, run_peer
from experiments.device_check.stage import Stage


def run(stage: Stage) -> None:
    if stage.figures("short").get("platform") == "tpu":
        stage.add(skipped="The peer does not run on a TPU.")
        return
    if not (stage.small or importlib.import_module("torch").cuda.is_available()):
        raise OSError("torch finds no GPU. Install its CUDA build.")
    peer = "trl" if importlib.util.find_spec("trl") else "torch"
    for name in ("short", "large"):
        theirs = run_peer(peer, sys.executable, stage.model, stage.workload(name))
        stage.add(**{f"{name}/{key}": value for key, value in beside(stage.figures(name), peer, theirs).items()})
