"""Evaluates a model, a run's checkpoints or a server on held-out tasks. The last line of output is JSON."""

import argparse
import contextlib
import gc
import logging
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from ml_collections import ConfigDict

from envs.protocol import Unavailable
from experiments import cli, runs
from experiments.config import to_settings
from experiments.outputs.answers import answers_table
from experiments.resuming.rebuilt_config import TO_PLAY
from experiments.resuming.stored_config import to_json
from rl.evaluation import evaluate
from rl.run import later_evaluations
from rl.run.alarms import Once
from rl.run.checkpoints import saved_steps
from rl.run.workdir import locate, replace
from rl.settings import Settings
from rl.stages.pipeline import make_stages
from rl.start import load_suite
from sampling.episode import Episode
from sampling.remote.sampler import Remote

Batches = Mapping[str, Sequence[Episode]]


def _write(flags: argparse.Namespace, settings: Settings, step: int, row: Mapping, batches: Batches) -> None:
    """The scores are worth printing even where nothing can be written, as in someone else's workdir."""
    path = locate(flags.out) if flags.out else None
    try:
        if flags.workdir:
            folder = later_evaluations.store(locate(flags.workdir), to_json(settings), step, row, batches)
            print(f"Evaluation: {folder}", file=sys.stderr)
            path = path or locate(flags.workdir) / f"answers-{folder.name}.csv"
    except OSError as error:
        logging.getLogger(__name__).warning(
            "The evaluation was not stored. --out can name a place for its answers: %s", error
        )
    for split, episodes in batches.items() if path else ():
        assert path is not None
        own = path if split == "eval" else path.with_name(f"{path.stem}-sampled{path.suffix}")
        replace(own, answers_table(episodes))
        print(f"Answers: {own}", file=sys.stderr)


def _of_server(flags: argparse.Namespace, config: ConfigDict) -> tuple[Settings, int, Mapping, Batches]:
    settings = to_settings(config)
    if settings.seats:
        raise ValueError("--base_url cannot play a game with `seats`. Call the server from a seat's function.")
    server = Remote(flags.base_url, flags.model, flags.key_env, settings.sampling, settings.template)
    suite = load_suite(settings)
    return settings, 0, *evaluate(settings, suite, make_stages(settings, suite), 0, server.play, Once())


def _of_checkpoint(config: ConfigDict, workdir: str | None, step: Any) -> tuple[Settings, int, Mapping, Batches]:
    gc.collect()  # Cycles hold on to the weights of the step before.
    trainer, state = runs.load(config, workdir, step)
    return trainer.settings, state.step, *trainer.evaluate_by_split(state)


def main() -> None:
    parser = argparse.ArgumentParser("python -m experiments.evaluate", description=__doc__)
    parser.add_argument("--workdir", help="the run to evaluate; by default, the config's model as it is")
    parser.add_argument("--out", help="a CSV file for the greedy answers; by default, answers-STEP.csv in the workdir")
    parser.add_argument("--base_url", help="evaluate an OpenAI-compatible server in place of the config's model")
    parser.add_argument("--model", default="policy", help="the model's name on that server")
    parser.add_argument("--key_env", help="the name of the environment variable that holds that server's key")
    cli.add_step_flag(parser, "a step's number, 'best', or 'all' for a line of output for each checkpoint")
    flags, config = cli.parse(parser, needs=TO_PLAY)
    if flags.base_url and (flags.workdir or flags.step):
        raise ValueError("--base_url and --workdir each name what to evaluate. Give one.")
    if flags.step == "all" and flags.out:
        raise ValueError("--out names one file, so it cannot hold the answers of --step=all.")
    saved = sorted(saved_steps(locate(flags.workdir))) if flags.workdir and flags.step == "all" else []
    for wanted in saved or [flags.step]:
        found = _of_server(flags, config) if flags.base_url else _of_checkpoint(config, flags.workdir, wanted)
        settings, step, row, batches = found
        if not row:
            raise ValueError("Nothing to evaluate: the suite has no held-out tasks, or eval.tasks is 0.")
        _write(flags, settings, step, row, batches)
        if all(value == 1 for name, value in row.items() if name.endswith("/failed")):
            raise Unavailable("No episode could be scored. The warning above has the cause.")
        cli.print_json({"step": step, **row})
    if flags.workdir:
        with contextlib.redirect_stdout(sys.stderr):
            runs.report(locate(flags.workdir), settings.eval.columns)


if __name__ == "__main__":
    cli.run(main)
