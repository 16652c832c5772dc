"""A run's config again, from its workdir alone. A stored config names the user's functions, and never loads them."""

import os
from collections.abc import Collection, Mapping
from typing import Any

from ml_collections import ConfigDict

from envs.masking import MASK
from experiments.config import SHIPPED, changed, load_config, to_settings
from experiments.resuming.stored_config import differences, flat, to_json
from rl.run import workdir as workdirs
from rl.settings import Settings

EVERYTHING = ("",)
TO_PLAY = ("suite", "data.", "seats.", "reward_models.", "model.", "template.", "sampling.")
"""How the keys begin that evaluation needs. Serving needs only the last three."""
TO_SERVE = TO_PLAY[-3:]
TEXTS = {"loss.kind": ("clip", "cispo", "gspo"), "optimizer.schedule": ("constant", "cosine", "linear")}
"""Keys whose other texts name a function."""


def rebuilt_config(workdir: str | os.PathLike, needs: Collection[str]) -> ConfigDict:
    """The shipped config that is nearest to a run's, with the run's own plain values.

    Args:
        needs: How the keys begin that must be as they were. Only `EVERYTHING` brings back the run's mesh.
    """
    stored = workdirs.load_config(workdir)
    nearest = min(map(load_config, SHIPPED), key=lambda config: _distance(stored, to_settings(config)))
    is_ours = "suite" not in differences(stored, to_settings(nearest))
    nearest = nearest if is_ours else load_config("base")
    theirs, ours = flat(stored), flat(to_json(to_settings(nearest)))
    # A key that the run lacks came later, or is one of the nearest config's own, as in `data`.
    theirs = dict.fromkeys(key for key in ours if key.startswith("data.")) | flat(to_json(Settings())) | theirs
    others = {key: value for key, value in theirs.items() if key != "defaults" and value != ours.get(key)}
    lost = [key for key, value in others.items() if not _is_plain(key, value)]
    if missing := [key for key in lost if key.startswith(tuple(needs))]:
        raise ValueError(
            f"{workdir} does not hold what its config had in {', '.join(missing)}: it stores no code and no secret. "
            f"Pass the --config that it was trained with{_guess(stored)}."
        )
    skipped = (*lost, *(() if needs == EVERYTHING else ("mesh.",)))
    return changed(nearest, {key: value for key, value in others.items() if not key.startswith(skipped)})


def _distance(stored: Mapping[str, Any], settings: Settings) -> tuple[bool, int]:
    changes = differences(stored, settings)
    return "suite" in changes, len(changes)


def _is_plain(key: str, value: Any) -> bool:
    """Whether a stored value is the value itself, and not the name of some code or the mask of a secret."""
    if not value:
        return True
    if key in TEXTS:
        return value in TEXTS[key]
    if key.startswith("seats."):
        return value in ("policy", "own", "frozen")
    if key in ("credit", "curriculum"):
        return isinstance(value, str)
    is_code = key.startswith(("suite", "stages", "annotate", "group_rewards.", "log.trackers"))
    return not (is_code or key.endswith(".transform") or "'callable':" in repr(value) or MASK in repr(value))


def _guess(stored: Mapping[str, Any]) -> str:
    """A config file's functions are stored under its name."""
    module, _, name = str(stored["suite"]).partition(".")
    return f", which may be {module}.py" if name.isidentifier() else ""
