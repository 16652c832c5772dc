"""Runs a study and stores its figures. With no name, redraws all tables and plots from the stored figures."""

import argparse
import importlib
import json
import re
from collections.abc import Sequence
from pathlib import Path

from envs.runtime.paths import on_disk
from experiments import cli
from experiments.comparison import summary
from experiments.studies import FIGURES, stored
from experiments.studies.arms import with_unbiased_default

OF_THE_DRILL = "states", "lags", "horizons", "dials", "prediction", "curriculum"
OF_TINY_MODELS = *OF_THE_DRILL, "rates", "dummy_call", "staleness", "learned"
OF_THE_DEFAULTS = ("conversation",)
ON_SQUAD = *OF_THE_DEFAULTS, "paper"
STUDIES = {name: importlib.import_module(f"experiments.studies.{name}") for name in (*ON_SQUAD, *OF_TINY_MODELS)}
"""Each study's module, by the name that its records and its place on a page also have."""
PAGES = (Path(__file__).parents[2] / "docs/results.md", FIGURES / "README.md")
"""The manual shows the main studies, and the page beside the data shows the others."""


def redraw(pages: Sequence[Path]) -> None:
    """Rewrites each study's plot, and its tables, which stand between two comments on one of the pages."""
    for name, study in STUDIES.items():
        tables, figure = study.draw(stored(name))
        (page,) = (page for page in pages if f"<!-- {name} -->" in page.read_text(encoding="utf-8"))
        marked = rf"(?<=<!-- {name} -->\n)(.*)(?=<!-- /{name} -->)"
        before, _, after = re.split(marked, page.read_text(encoding="utf-8"), flags=re.S)
        page.write_text("\n".join([before, *tables, after]), encoding="utf-8")
        (page.parent / "images" / f"{name}.png").write_bytes(summary.png(figure))


def _run() -> None:
    """Runs the command with this process's arguments."""
    parser = argparse.ArgumentParser("python -m experiments.studies", description=__doc__)
    parser.add_argument("name", nargs="?", choices=STUDIES)
    parser.add_argument("--workdir", default="runs/studies", help="resumes; change it after an edit")
    parser.add_argument("--squad", help="SQuAD's dev-v1.1.json, for the studies of SmolLM2; without it, TFDS")
    flags = parser.parse_args()
    if flags.name is None:
        return redraw(PAGES)
    study = STUDIES[flags.name]
    config = study.get_config()
    if flags.name not in OF_THE_DEFAULTS:
        config = with_unbiased_default(config)
        config.loss.aggregation = "token"  # As in the papers whose credits the studies compare.
        # Their figures are for plain steps, at rates that were set or tuned for those. `rates` has configs of its own.
        config.optimizer.update(step_limit=None, learning_rate=config.optimizer.learning_rate or 3e-5)
        config.warmup.step_limit = None
    if flags.name in ON_SQUAD:
        config.data.path = flags.squad
    runs = study.run(config, on_disk(flags.workdir, "--workdir") / flags.name, study.SEEDS)
    lines = "".join(json.dumps(run, separators=(",", ":")) + "\n" for run in runs)
    (FIGURES / f"{flags.name}.jsonl").write_text(lines)
    print(*study.draw(runs)[0], "`python -m experiments.studies` puts these on their page.", sep="\n")


if __name__ == "__main__":
    cli.run(_run)
