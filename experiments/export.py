"""Writes a run's newest checkpoint as a Hugging Face folder, with LoRA merged."""

import argparse
from pathlib import Path

import jax

from experiments import cli
from models import huggingface
from rl.policy import make_body, open_model
from rl.run.weights import trained_weights
from rl.run.workdir import load_config
from rl.settings import Model, Settings


def main() -> None:
    parser = argparse.ArgumentParser("python -m experiments.export", description=__doc__, allow_abbrev=False)
    parser.add_argument("--workdir", required=True)
    parser.add_argument("--out", required=True, type=Path, help="a new or empty folder")
    parser.add_argument("--seat", help="in a run with seats, export the weights that play this one")
    flags = parser.parse_args()
    if flags.out.exists() and any(flags.out.iterdir()):
        raise ValueError(f"--out={flags.out} is not empty.")
    settings = Settings(model=Model(**load_config(flags.workdir)["model"]))
    files = open_model(settings.model)
    body = make_body(settings, files.config, len(files.tokenizer), jax.devices("cpu")[:1])
    step, weights = trained_weights(flags.workdir, files, body, flags.seat)
    huggingface.export(files, weights, flags.out)
    print(f"Wrote step {step} to {flags.out}.")


if __name__ == "__main__":
    cli.run(main)
