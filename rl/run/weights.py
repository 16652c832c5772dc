"""The weights that a run has trained, as those of a plain model: to export them, or to start another run."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

from models.huggingface import ModelFiles, load_params
from models.transformer import Params
from rl.policy import Policy
from rl.run import base, checkpoints
from rl.run.checkpoint_layout import prefix_of
from rl.run.workdir import load_config, locate
from rl.settings import SCRATCH, Model
from rl.state import free
from rl.update.body import Body


def trained_weights(
    workdir: str | os.PathLike, files: ModelFiles, body: Body, seat: str | None = None, step: int | str | None = None
) -> tuple[int, Params]:
    """A run's step, by default its newest, and the weights of its policy or of a seat, with adapters merged in."""
    stored = load_config(workdir)
    model = Model(**stored["model"])
    body = dataclasses.replace(body, lora_rank=model.lora_rank)
    part = _weights_part(stored.get("seats", {}), seat)
    like = {part: body.params} | ({"base": body.base} if model.stores_base else {})
    number, found = checkpoints.read(locate(workdir), like, step)
    frozen = load_params(files, body.model, stored["seed"]) if model.lora_rank and not model.stores_base else None
    base.check(locate(workdir), base.describe(files, frozen))
    return number, body.merge(found.get("base", frozen), found[part])


def _weights_part(seats: Mapping[str, Any], seat: str | None) -> str:
    modelled = [name for name, role in seats.items() if role in ("policy", "own", "frozen")]
    if seat is not None and seat not in modelled:
        raise ValueError(f"--seat={seat} is not a seat with weights. This run has {', '.join(modelled) or 'no seats'}.")
    return "params" if seat is None or seats[seat] == "policy" else f"{prefix_of(seat)}params"


def with_weights_of(policy: Policy, model: Model, seat: str | None = None) -> Policy:
    """An untrained policy, with the weights of the run `model.init` in place of its own, which are freed."""
    try:
        theirs = Model(**load_config(str(model.init))["model"])
    except ValueError as error:
        raise ValueError(f"model.init: {error}") from None
    for key in ("name", "tokenizer", *(("layers", "width", "words") if model.name == SCRATCH else ())):
        was, now = getattr(theirs, key), getattr(model, key)
        if (tuple(was) if key == "words" else was) != now:
            raise ValueError(f"The run in {model.init} was trained with model.{key}={was!r}, and this run has {now!r}.")
    field = "base" if model.lora_rank else "params"
    free(getattr(policy, field))
    _, weights = trained_weights(str(model.init), policy.files, policy.body, seat, model.init_step)
    return dataclasses.replace(policy, **{field: weights})
