"""The project as a user installs it."""

import shutil
import subprocess
import sys

from tests.helpers import ROOT


def installed_from_a_wheel(folder):
    ignored = shutil.ignore_patterns(".*", "runs", "build", "*.egg-info")
    shutil.copytree(ROOT, folder / "checkout", ignore=ignored)
    pip = sys.executable, "-m", "pip", "--quiet"
    subprocess.run([*pip, "wheel", "--no-deps", "./checkout"], cwd=folder, check=True)
    (wheel,) = folder.glob("*.whl")
    subprocess.run([*pip, "install", "--no-deps", "--target=site", wheel], cwd=folder, check=True)
    return wheel.name, folder / "site"
