"""The time from a command to the end of a first step, by its parts, and then the speed of later steps on one device.

`short` begins with an empty compilation cache, and `warm` with the one that it left.
"""

import itertools
import time
from pathlib import Path

import jax

from experiments import cli
from experiments.benchmark import limits
from experiments.benchmark.shapes import TOKENIZER
from experiments.benchmark.workloads import Workload, medians, peak_gb, steps
from experiments.device_check.stage import Stage
from experiments.resuming import devices
from models.huggingface import load_params
from rl.policy import Policy, checked_parts, open_model
from rl.run.metrics import LARGE_GAP
from rl.settings import Mesh, Model, Settings


def settings_of(stage: Stage, workload: Workload) -> Settings:
    """The defaults of one device, at a workload's sizes."""
    model = Model(name=str(stage.model), tokenizer=str(stage.model / TOKENIZER))
    return workload.settings(Settings(model=model, mesh=Mesh(fsdp=1)))


def run(stage: Stage) -> None:
    began = last = stage.figures()["began"]

    def lap(part: str) -> None:
        nonlocal last
        stage.add(**{f"start/{part}_s": time.time() - last})
        last = time.time()

    lap("imports")
    cli.keep_programs_in(str(Path(stage.scratch, "compiled")))
    workload = stage.workload("large" if stage.name == "large" else "short")
    settings = settings_of(stage, workload)
    lap("device")
    files = open_model(settings.model)
    lap("tokenizer")
    sampler, body = checked_parts(settings, files)
    lap("kernel_check")
    policy = Policy(files, sampler, body, jax.block_until_ready(load_params(files, body.model)), None)
    lap("weights")
    rows = steps(workload, settings, policy)
    compiling = next(rows)["time/compile"]
    stage.add(**{"start/compile_s": compiling, "start/step_s": time.time() - last - compiling})
    stage.add(first_step_s=time.time() - began, platform=jax.default_backend(), **devices.describe(policy))
    if stage.name == "warm":
        return

    row = medians(list(itertools.islice(rows, 3)))
    stage.add(**row, peak_gb=peak_gb())
    architecture, dtype = body.model.architecture, body.model.dtype
    peak, bandwidth = limits.matmul_peak(dtype.name) / jax.device_count(), limits.bandwidth()
    update_flops = 3 * limits.least_flop(architecture, workload) / (row["step_s"] - row["sample_s"])
    decoding_rate = limits.least_decoding_bytes(architecture, workload, dtype.itemsize) / row["time/decode"]
    stage.add(matmul_tflop_s=peak / 1e12, update_share_of_peak=update_flops / peak)
    stage.add(bandwidth_gb_s=bandwidth / 1e9, decode_share_of_bandwidth=decoding_rate / bandwidth)
    if not row["logp_gap"] < LARGE_GAP[dtype.name]:
        raise FloatingPointError("logp_gap is more than rounding explains: the sampler and the update disagree.")
