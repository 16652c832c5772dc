"""What a stage is told, and where it puts its figures. As a command, this runs one stage."""

import importlib
import json
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from experiments import cli
from experiments.benchmark.workloads import WORKLOADS, Workload
from rl.run.workdir import locate, replace

SMALL_WORKLOADS = {"short": Workload(2, 4, 24, 16, 3, 4, 20), "large": Workload(2, 4, 24, 16, 4, 4, 20)}


@dataclass(frozen=True)
class Stage:
    """Its figures go to `out`/`name`.json. All stages share the folder `scratch`, which is deleted at the end."""

    name: str
    out: str
    scratch: str
    small: bool

    @property
    def shape(self) -> dict[str, Any]:
        """The `config.json` of the model that is timed."""
        return json.loads((self.model / "config.json").read_bytes())

    @property
    def model(self) -> Path:
        """The folder with its random weights."""
        return Path(self.scratch, "model")

    def workload(self, name: str) -> Workload:
        return (SMALL_WORKLOADS if self.small else WORKLOADS)[name]

    def check_device(self, kind: str) -> None:
        """Refuses a CPU, whose figures would pass for the device's."""
        if kind == "cpu" and not self.small:
            raise OSError("JAX finds no GPU or TPU. Install the cuda or tpu extra, or pass --small.")

    def figures(self, name: str | None = None) -> dict[str, Any]:
        """What this stage or another has saved so far."""
        path = Path(self.out, f"{name or self.name}.json")
        return json.loads(path.read_bytes()) if path.exists() else {}

    def begin(self) -> None:
        """Replaces any earlier figures with the time at which its command is given."""
        self._save({"began": time.time()})

    def add(self, **figures: Any) -> None:
        """Prints some figures and saves them, so that they outlive a stage that is stopped."""
        for name, value in figures.items():
            print(f"  {name:32}{f'{value:.4g}' if isinstance(value, float) else value}", flush=True)
        self._save(self.figures() | figures)

    def _save(self, figures: dict[str, Any]) -> None:
        replace(locate(self.out) / f"{self.name}.json", json.dumps(figures, indent=1).encode())


def _run() -> None:
    """Only the stage's own module is imported, so a missing package fails no other."""
    module, fields = sys.argv[1:]
    importlib.import_module(f"experiments.device_check.{module}").run(Stage(**json.loads(fields)))


if __name__ == "__main__":
    cli.run(_run)
