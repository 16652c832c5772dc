"""What a run took from its devices: the compute type, the sizes, and the kernels that passed the check at start-up."""

import json
from typing import Any

import jax
from etils import epath

from rl.policy import Policy
from rl.run.workdir import FORMAT, check_format, replace

FILE = "devices.json"


def describe(policy: Policy) -> dict[str, Any]:
    """The facts, as they are stored."""
    model, packer, layout = policy.body.model, policy.body.packer, policy.sampler.layout
    return {
        "device": model.mesh.devices.flat[0].device_kind,
        "count": model.mesh.size,
        "jax": jax.__version__,
        "dtype": model.dtype.name,
        "attention": {**layout.model.backend.kernels, "update": model.backend.kernels["update"]},
        "slots": layout.slots,
        "micro_batch": packer.micro_batch,
    }


def in_words(facts: dict[str, Any]) -> str:
    """The line that a run prints."""
    kernels = ", ".join(f"{kernel} for {job}" for job, kernel in facts["attention"].items())
    return f"Running on {facts['count']} x {facts['device']} in {facts['dtype']}. Attention is {kernels}."


def history(workdir: epath.Path) -> list[dict[str, Any]]:
    """The facts of each start of a run, with the `step` that it went on from."""
    path = workdir / FILE
    if not path.exists():
        return []
    check_format(stored := json.loads(path.read_bytes()), path)
    return stored["starts"]


def record(workdir: epath.Path, facts: dict[str, Any], step: int | None) -> None:
    """Adds a start to the history, if its facts differ from the last one's."""
    starts = [] if step is None else history(workdir)
    if not starts or {**starts[-1], **facts} != starts[-1]:
        starts.append({"step": step or 0, **facts})
        replace(workdir / FILE, json.dumps({"format": FORMAT, "starts": starts}, indent=2).encode())
