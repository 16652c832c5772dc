"""Evaluates a model, a run's newest checkpoint or a server on held-out tasks. The last line of output is JSON."""

import argparse
import logging
import sys
from collections.abc import Mapping, Sequence

from etils import epath

from envs.protocol import Unavailable
from experiments import cli, runs
from experiments.config import to_settings
from experiments.outputs.answers import answers_table
from experiments.resuming.stored_config import to_json
from rl.evaluation import evaluate
from rl.run.alarms import Once
from rl.run.workdir import Writer, locate, replace
from rl.settings import Settings
from rl.stages.pipeline import make_stages
from rl.start import load_suite
from sampling.episode import Episode
from sampling.remote.sampler import Remote


def _store(workdir: epath.Path, settings: Settings, step: int, row: Mapping, episodes: Sequence[Episode]) -> str:
    """Keeps an evaluation in a new folder, which reads as a workdir does. Returns its name."""
    name = str(step)
    while (workdir / f"answers-{name}.csv").exists() or (workdir / "evaluations" / name).exists():
        name = f"{step}-{int(name.partition('-')[2] or 1) + 1}"
    writer = Writer(workdir / "evaluations" / name)
    writer.begin(to_json(settings))
    if episodes:
        writer.add_episodes("eval", step, episodes)
    writer.add_row({"step": step, **row})
    print(f"Evaluation: {writer.path}", file=sys.stderr)
    return name


def _write(flags: argparse.Namespace, settings: Settings, step: int, row: Mapping, episodes: Sequence[Episode]) -> None:
    """The scores are worth printing even where nothing can be written, as in someone else's workdir."""
    path = locate(flags.out) if flags.out else None
    try:
        if flags.workdir:
            name = _store(locate(flags.workdir), settings, step, row, episodes)
            path = path or locate(flags.workdir) / f"answers-{name}.csv"
    except OSError as error:
        logging.getLogger(__name__).warning(
            "The evaluation was not stored. --out can name a place for its answers: %s", error
        )
    if path and episodes:
        replace(path, answers_table(episodes))
        print(f"Answers: {path}", file=sys.stderr)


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
        server = Remote(flags.base_url, flags.model, flags.key_env, settings.sampling, settings.template)
        suite = load_suite(settings)
        row, episodes = evaluate(settings, suite, make_stages(settings, suite), step, server.play, Once())
    else:
        trainer, state = runs.load(config, flags.workdir)
        settings, step = trainer.settings, state.step
        row, episodes = trainer.evaluate(state)
    if not row:
        raise ValueError("Nothing to evaluate: the suite has no held-out tasks, or eval.tasks is 0.")
    _write(flags, settings, step, row, episodes)
    if all(value == 1 for name, value in row.items() if name.endswith("/failed")):
        raise Unavailable("No episode could be scored. The warning above has the cause.")
    cli.print_json({"step": step, **row})


if __name__ == "__main__":
    cli.run(main)
