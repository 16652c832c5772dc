"""Evaluates a model, a run's newest checkpoint or a server on held-out tasks. The last line of output is JSON."""

import argparse
import logging
import sys

from etils import epath

from experiments import cli, runs
from experiments.answers import answers_table
from experiments.config import to_settings
from rl.evaluation import evaluate
from rl.learned.scorer import load_scorers
from rl.run.workdir import locate, replace
from rl.start import load_suite
from sampling.remote import Remote


def _write(path: epath.Path, table: bytes) -> None:
    """The scores are worth printing even where nothing can be written, as in someone else's workdir."""
    try:
        replace(path, table)
        print(f"Answers: {path}", file=sys.stderr)
    except OSError as error:
        logging.getLogger(__name__).warning("The answers were not written; choose another place with --out: %s", error)


def main() -> None:
    parser = argparse.ArgumentParser("python -m experiments.evaluate", description=__doc__)
    parser.add_argument("--workdir", help="the run to evaluate; by default, the config's model as it is")
    parser.add_argument("--out", help="a CSV file for the greedy answers; by default, answers-STEP.csv in the workdir")
    parser.add_argument("--base_url", help="evaluate an OpenAI-compatible server in place of the config's model")
    parser.add_argument("--model", default="policy", help="the model's name on that server")
    parser.add_argument("--key_env", help="the name of the environment variable that holds that server's key")
    flags, config = cli.parse(parser)
    if flags.base_url and flags.workdir:
        raise ValueError("--base_url and --workdir each name what to evaluate. Give one.")
    if flags.base_url:
        step, settings = 0, to_settings(config)
        if settings.seats:
            raise ValueError("--base_url cannot play a game with `seats`. Call the server from a seat's function.")
        server = Remote(flags.base_url, flags.model, flags.key_env, settings.sampling)
        row, episodes = evaluate(settings, load_suite(settings), load_scorers(settings), step, server.play)
    else:
        trainer, state = runs.load(config, flags.workdir)
        step, (row, episodes) = state.step, trainer.evaluate(state)
    if not row:
        raise ValueError("Nothing to evaluate: the suite has no held-out tasks, or eval.tasks is 0.")
    if episodes and (flags.out or flags.workdir):
        path = locate(flags.out) if flags.out else locate(flags.workdir) / f"answers-{step}.csv"
        _write(path, answers_table(episodes))
    cli.print_json({"step": step, **row})


if __name__ == "__main__":
    cli.run(main)
