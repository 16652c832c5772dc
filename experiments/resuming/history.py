"""What a workdir records of each start of its run: the devices, and any change to the code or to a key."""

import json
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from etils import epath

from experiments.resuming.code_hashes import METHOD, Hashes
from experiments.resuming.stored_config import Changes, contrast
from rl.run.workdir import FORMAT, check_format, replace

AFTER_WARMUP = {"credit", "curriculum", "annotate", "group_rewards", "stages"}
"""Keys whose code has no effect before step 1."""


@dataclass(frozen=True)
class StoredList:
    """A JSON file of a workdir that holds one list. Where there is no file, the list is empty."""

    file: str
    field: str

    def read(self, workdir: epath.Path) -> list[Any]:
        if not (path := workdir / self.file).exists():
            return []
        check_format(stored := json.loads(path.read_bytes()), path)
        return stored[self.field]

    def write(self, workdir: epath.Path, items: list[Any]) -> None:
        replace(workdir / self.file, json.dumps({"format": FORMAT, self.field: items}, indent=2).encode())


CODE = StoredList("code.json", "versions")
"""Each version of the code: the `step` that it took over from, its `hashes`, and the keys that `changed`."""
CHANGES = StoredList("changes.json", "changes")
"""Each change of the rate or of `eval`: its `key`, what it `was` and is `now`, and the `step` after which it held."""
DEVICES = StoredList("devices.json", "starts")
"""The facts of `devices.describe`, with the `step` from which they held."""
STOPS = StoredList("stops.json", "stops")
"""The stop strings of a run's first prompt, since an export has no environment to ask."""


def changed_keys(before: Hashes, after: Hashes) -> list[str]:
    """The keys whose code differs."""
    return [key for key in before | after if before.get(key) != after.get(key)]


def record_code(workdir: epath.Path, hashes: Hashes, resumed: int | None) -> None:
    """Notes the code with which a run begins, or goes on from a step. Warns if it is not the code that it had."""
    versions = [] if resumed is None else CODE.read(workdir)
    for version in versions if resumed == 0 else ():
        used = {key: value for key, value in version["hashes"].items() if key not in AFTER_WARMUP}
        version["hashes"] = used | {key: value for key, value in hashes.items() if key in AFTER_WARMUP}
    is_comparable = bool(versions) and versions[-1].get("method") == METHOD
    keys = changed_keys(versions[-1]["hashes"], hashes) if is_comparable else []
    if keys or not is_comparable:
        versions.append({"step": resumed or 0, "changed": keys, "method": METHOD, "hashes": hashes})
    CODE.write(workdir, versions)
    if keys:
        message = "The code of your %s has changed. The run goes on with it from step %d, and %s records that."
        logging.getLogger(__name__).warning(message, " and ".join(keys), resumed, workdir / CODE.file)


def record_changes(workdir: epath.Path, changes: Changes, resumed: int) -> None:
    """Adds the changes with which a run goes on from a step. An earlier one applies from there at the latest."""
    entries = [entry | {"step": min(entry["step"], resumed)} for entry in CHANGES.read(workdir)]
    new = [{"step": resumed, "key": key, "was": was, "now": now} for key, (was, now) in changes.items()]
    if entries[-len(new) :] != new:  # A run may have been killed between this file and its config.
        entries += new
    if entries:
        CHANGES.write(workdir, entries)
    if changes:
        message = "The config changes after step %d, and %s records that: %s."
        logging.getLogger(__name__).warning(message, resumed, CHANGES.file, contrast(changes))


def record_devices(workdir: epath.Path, facts: Mapping[str, Any], resumed: int | None) -> None:
    """Adds a start, if its facts differ from the last one's."""
    starts = [] if resumed is None else DEVICES.read(workdir)
    if not starts or {**starts[-1], **facts} != starts[-1]:
        DEVICES.write(workdir, [*starts, {"step": resumed or 0, **facts}])
