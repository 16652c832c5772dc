"""Compiles a config's programs for a TPU slice, from the model's config.json alone, and says whether they fit."""

import argparse
import json
import os
import re
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from experiments import cli
from experiments.config import to_settings
from launch import libtpu, roofline
from launch.phases import advise, measure, plan
from models import huggingface
from models.architecture import read_architecture
from models.chips import CHIPS, GIB, Chip
from rl.learned.scorer import FOLDER, entries, scorer_body
from rl.policy import make_body, open_model
from rl.run.workdir import locate
from rl.settings import SCRATCH, Model, RewardModel, Settings
from sampling.layout import Layout


def check(settings: Settings, config: dict[str, Any], devices: Sequence, chip: Chip) -> dict[str, Any]:
    """The report on a model's `config.json`. Every program is compiled for all of `devices`, as the run's will be."""
    started = time.process_time()
    body = make_body(settings, config, read_architecture(config).vocabulary, devices)
    layout = Layout(body.model, settings.sampling)
    scorers = [scorer_body(settings, entry, _scorer_config(entry), devices) for entry in entries(settings).values()]
    phases = plan(settings, body, layout, scorers)
    peaks, programs, reason = measure(phases, chip.memory_gib * GIB)
    kernels = [program["kernel"] for name, program in programs.items() if name.startswith("gradient/layer")]
    seconds = roofline.estimate(settings, body, layout, chip)
    return {
        "chips": body.model.mesh.size,
        "fits": reason is None,
        "reason": reason,
        "advice": advise(settings, layout, phases, peaks) if reason else [],
        "pallas": all(kernels) if kernels else None,
        "capacity_gib": chip.memory_gib,
        "peak_gib": round(max(peaks.values()) / GIB, 2),
        "arrays_gib": _in_gib({name: size for phase in phases.values() for name, size in phase.held.items()}),
        "phases_gib": _in_gib(peaks),
        "replicas": layout.replicas,
        "cache_tokens": layout.pages * body.model.backend.page,
        "estimate_s": {name: float(f"{value:.3g}") for name, value in seconds.items()},
        "compile_s": round(time.process_time() - started, 1),
        "programs": programs,
    }


def describe(topology: str, report: Mapping[str, Any]) -> str:
    """A report in words."""
    tables = {
        "Arrays (GiB a chip):": report["arrays_gib"],
        "Phases, with all that is resident (GiB a chip):": report["phases_gib"],
        f"An estimate, not a measurement, of a step's seconds. {roofline.METHOD}": report["estimate_s"],
    }
    lines = []
    for title, rows in tables.items():
        lines += [title, *(f"  {name:16}{value:8.2f}" for name, value in rows.items())]
    verdict = "fits" if report["fits"] else f"does not fit: {report['reason'].rstrip('.')}"
    lines.append(f"On {topology}, {report['chips']} chips of {report['capacity_gib']} GiB, it {verdict}.")
    return "\n".join([*lines, *(f"  {remedy}" for remedy in report["advice"])])


def _in_gib(sizes: Mapping[str, int]) -> dict[str, float]:
    return {name: round(size / GIB, 2) for name, size in sizes.items()}


def _model_config(model: Model) -> dict[str, Any]:
    if model.name == SCRATCH:
        return open_model(model).config
    path = Path(model.name).expanduser()
    return huggingface.read_json(
        path if path.is_file() else huggingface.locate(model.name, "config.json") / "config.json"
    )


def _scorer_config(entry: RewardModel) -> dict[str, Any]:
    trained = locate(entry.path) / FOLDER / "config.json"
    return json.loads(trained.read_bytes()) if trained.exists() else _model_config(Model(name=os.fspath(entry.path)))


def main() -> None:
    parser = argparse.ArgumentParser("python -m launch.preflight", description=__doc__)
    parser.add_argument("--topology", required=True, help="a chip and the slice's shape, such as v5e:4x8 or v5p:2x2x4")
    flags, config = cli.parse(parser)
    settings, chip = to_settings(config), flags.topology.partition(":")[0]
    if chip not in CHIPS or not re.fullmatch(r"\w+:[1-9]\d?(x[1-9]\d?){1,2}", flags.topology):
        raise ValueError(f"--topology={flags.topology}: expected one like v5e:4x8, of {', '.join(CHIPS)}.")
    read_architecture(model_config := _model_config(settings.model))
    report = check(settings, model_config, libtpu.topology(flags.topology), CHIPS[chip])
    print(describe(flags.topology, report))
    cli.print_json({"topology": flags.topology, **report})


if __name__ == "__main__":
    cli.run(main)
