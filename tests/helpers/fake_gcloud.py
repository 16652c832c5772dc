"""Stands in for gcloud. Two folders are the workers, and their commands really run in a shell.

It takes only the commands and flags of gcloud's reference. CLOUD names a folder that holds its state.
"""

import argparse
import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

CLOUD = Path(os.environ["CLOUD"])
STATE, WORKERS = CLOUD / "state", [CLOUD / "node" / str(n) for n in (0, 1)]
COMMANDS = {
    "queued-resources create": "name --node-id= --accelerator-type= --runtime-version= --spot",
    "queued-resources list": "--format=",
    "queued-resources delete": "name --force",
    "tpu-vm scp": "source target --worker=",
    "tpu-vm ssh": "name --worker= --command=",
}


def parse(command):
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--project")
    for word in f"{COMMANDS[command]} --zone= --quiet".split():
        kind = {"required": True} if word.endswith("=") else {"action": "store_true"} if word[0] == "-" else {}
        parser.add_argument(word.rstrip("="), **kind)
    return parser.parse_args(sys.argv[5:])


def ssh(home, command):
    """Whatever is still in the connection's process group when it closes is ended."""
    env = {**os.environ, "HOME": str(home)}
    with subprocess.Popen(["bash", "-c", command], cwd=home, env=env, start_new_session=True) as shell:
        shell.wait()
    with contextlib.suppress(ProcessLookupError):
        os.killpg(shell.pid, signal.SIGKILL)
    return shell.returncode


def main():
    assert sys.argv[1:3] == ["compute", "tpus"]
    flags = parse(command := " ".join(sys.argv[3:5]))
    verb, state = command.split()[1], STATE.read_text().strip() if STATE.exists() else None
    with (CLOUD / "calls").open("a") as calls:
        print(verb, file=calls)
    if verb == "create":
        assert state is None and flags.name == flags.node_id == "pod"
        STATE.write_text("FAILED" if flags.zone == "full" else "WAITING_FOR_RESOURCES")
        for home in WORKERS:
            home.mkdir(parents=True)
    elif verb == "list":
        found = {"other-pod": "ACTIVE", "pod": state}
        print(json.dumps([{"name": f"p/queuedResources/{k}", "state": {"state": v}} for k, v in found.items() if v]))
        if state == "WAITING_FOR_RESOURCES":
            STATE.write_text("ACTIVE")
    elif verb == "delete":
        assert flags.name == "pod" and flags.force
        STATE.unlink()
        shutil.rmtree(CLOUD / "node")
    elif state != "ACTIVE" or flags.worker != "all":
        sys.exit(255)
    elif (outage := CLOUD / "outage").exists():  # It holds the number of further connections that fail.
        left = int(outage.read_text() or 1)
        outage.write_text(str(left - 1)) if left > 1 else outage.unlink()
        sys.exit(255)
    elif verb == "scp":
        for home in WORKERS:
            shutil.copy(flags.source, home / flags.target.removeprefix("pod:"))
    else:
        # The real one runs a command again when its connection drops.
        repeats = 2 if "setsid" in flags.command else 1
        sys.exit(max(ssh(home, flags.command) for home in WORKERS * repeats))


main()
