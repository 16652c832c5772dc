"""Trains a model. The same command resumes."""

import argparse
from pathlib import Path

from experiments import cli, runs


def _default_workdir(name: str) -> Path:
    """Each variant of a config has its own."""
    source, *variant = name.split(":", 1)
    return Path("runs", "-".join([Path(source).stem, *variant]).replace("/", "_"))


def main() -> None:
    parser = argparse.ArgumentParser("python -m experiments.train", description=__doc__)
    parser.add_argument("--workdir", help="a folder or a gs:// URL; by default runs/CONFIG")
    cli.add_host_flags(parser)
    flags, config = cli.parse(parser)
    cli.join_hosts(flags)
    runs.train(config, flags.workdir or _default_workdir(flags.config))


if __name__ == "__main__":
    cli.run(main)
