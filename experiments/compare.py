"""Trains credits, or values of any keys, with several seeds. Draws a table and curves. The same command resumes."""

import argparse
import functools
import gc
import itertools
import json
import os
import re
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any

from etils import epath
from ml_collections import ConfigDict

from experiments import cli, runs
from experiments.comparison import paired, summary
from experiments.comparison.arms import read_arms
from experiments.config import to_settings
from experiments.report import scores
from experiments.resuming import own_code, rate_changes
from experiments.resuming.stored_config import contrast, differences, settled, to_json
from rl.run.metrics import kind, measure_of
from rl.run.migration import kept_defaults
from rl.run.workdir import FORMAT, Writer, check_format, load_metrics, locate, replace, set_aside
from rl.settings import AUTO
from rl.start import check_needs

__all__ = ["compare", "redraw"]

Arm = str | Callable | Mapping[str, Any]
"""A credit, or the config keys in which an arm differs: `{"credit": "tree_mt_grpo", "forks.tree": 2}`."""

AFTER_WARMUP = re.compile(
    r"credit|annotate|steps|snapshot_every|(forks|batch|group_rewards)\..*|loss\.(?!kl$|kind$).*"
    r"|optimizer\.(learning_rate|ramp_steps|schedule|updates|minibatches)|critic\.(learning_rate|updates|warmup_steps|whiten)"
)
"""Keys on which neither the step-0 checkpoint nor its evaluation depends."""
WARMUP = {"steps": 0, "credit": "mt_grpo"}


@dataclass(frozen=True)
class _Run:
    """One seed of an arm. `keys` are those that the arm sets, and `prints` the hashes of its code before any ran."""

    label: str
    keys: list[str]
    config: ConfigDict
    path: epath.Path
    prints: own_code.Prints


def compare(
    config: ConfigDict,
    credits: Mapping[str, Arm],
    workdir: str | os.PathLike,
    seeds: int = 3,
    *,
    score: str | None = None,
    target: float = paired.TARGET,
) -> str:
    """Trains each arm with `seeds` seeds from `config.seed` on, in `workdir/seed-N/LABEL`. Returns `redraw`'s table.

    Finished runs are skipped. The arms of a seed start from one warm-up, unless their own keys would change it.
    What earlier calls found for other arms and seeds stays in the table.
    """
    if not (isinstance(credits, Mapping) and credits and all(isinstance(label, str) for label in credits)):
        raise ValueError(f"credits={credits!r} is not valid: expected a mapping from labels to credits.")
    if not isinstance(seeds, int) or not 1 <= seeds <= 1000:
        raise ValueError(f"seeds={seeds!r} is not valid: expected 1 to 1,000.")
    root = locate(workdir)
    results = {(run["label"], run["seed"]): run for run in _stored(root)}
    folders = {label: _folder(label) for label in (*credits, *(label for label, _ in results))}
    if len({name.lower() for name in folders.values()} - {"", "warmup"}) < len(folders):
        raise ValueError(f"The labels {list(folders)} must make distinct folder names, and 'warmup' is taken.")

    keys_of = {label: run.get("keys") for (label, _), run in results.items()}
    keys_of |= {label: list(arm) if isinstance(arm, Mapping) else ["credit"] for label, arm in credits.items()}
    config = _as_stored(config, root, {_folder(label): keys for label, keys in keys_of.items()})
    before = dict(results)
    first = to_settings(config).seed
    plan = [
        _plan(config, label, arm, seed, root) for seed in range(first, first + seeds) for label, arm in credits.items()
    ]
    planned = {(run.label, run.config.seed) for run in plan}
    for label, seed in [key for key in results if key not in planned]:
        earlier = _plan(config, label, credits.get(label, {}), seed, root)
        if label not in credits:
            _check_comparable(earlier, results[label, seed].get("keys"))
        elif _finished(earlier):
            plan.append(earlier)
        else:  # It is shorter than its arm's other seeds now, or was deleted.
            del results[label, seed]
    for run in plan:
        _check(run)
    warmup = WARMUP | {"batch.group": max(to_settings(config).batch.group, 2)}
    starts = {run.config.seed: _plan(config, "warmup", warmup, run.config.seed, root) for run in plan}

    for run in plan:
        if _finished(run):
            continue
        shares = run.config.warmup.steps and all(map(AFTER_WARMUP.fullmatch, run.keys))
        if run.config.sampling.staleness and "batch.tasks" in run.keys:  # It sizes a checkpoint's groups in flight.
            shares = False
        if shares and not load_metrics(run.path) and not runs.last_step(run.path):
            _branch(starts[run.config.seed], run)
        _train(run)
        if shares and run.config.steps and (copied := run.path / "checkpoints" / "0").exists():
            copied.rmtree()
    for run in plan:
        seed = run.config.seed
        results[run.label, seed] = {"label": run.label, "seed": seed, "keys": run.keys, **_figures(run)}
    if any(results.get(key, {}).get("curves") != run["curves"] for key, run in before.items()):
        set_aside(root, "results", {"results.json": (root / "results.json").read_bytes()})
    lines = ",\n".join(json.dumps(run, separators=(",", ":")) for run in results.values())
    replace(root / "results.json", f'{{"format": {FORMAT}, "runs": [\n{lines}\n]}}\n'.encode())
    return redraw(root, score=score, target=target)


def _as_stored(config: ConfigDict, root: epath.Path, keys_of: Mapping[str, Sequence[str] | None]) -> ConfigDict:
    """New arms and seeds have each key as the stored ones had it, even where its default is now another.

    `keys_of` has, by folder, the keys that an arm sets itself, if those are known.
    """
    settings, shared = to_settings(config), dict[str, Any]()
    for earlier in (path for path in root.glob("seed-*/*") if path.is_dir()):
        if stored := runs.stored_config(earlier):
            kept = kept_defaults(settings, stored)
            kept |= {"model.dtype": stored["model"]["dtype"]} if settings.model.dtype == AUTO else {}
            own = keys_of.get(earlier.name) or ["credit"]
            shared |= {key: value for key, value in kept.items() if key not in own and key not in earlier.name}
    return changed(config, {key: value for key, value in shared.items() if not key.startswith("loss.clip_")})


def _plan(config: ConfigDict, label: str, arm: Arm, seed: int, root: epath.Path) -> _Run:
    keys = arm if isinstance(arm, Mapping) else {"credit": arm}
    if "seed" in keys:
        raise ValueError(f"The arm {label!r} sets seed, which all arms share: set it in the config.")
    own = changed(config, {**keys, "seed": seed})
    settings = to_settings(own)
    # A new seed has the defaults of its arm's stored ones.
    for sibling in sorted(root.glob(f"seed-*/{_folder(label)}"))[:1]:
        kept = kept_defaults(settings, runs.stored_config(sibling))
        if clash := sorted(kept.keys() & keys.keys()):
            raise ValueError(f"{sibling} was trained with {clash[0]}={kept[clash[0]]!r}. Choose a new --workdir.")
        own = changed(own, kept)
    return _Run(label, list(keys), own, root / f"seed-{seed}" / _folder(label), own_code.fingerprints(settings))


def _folder(label: str) -> str:
    return re.sub(r"[^\w=+.-]+", "_", label).strip(".")


def _stored(root: epath.Path) -> list[summary.Run]:
    """The runs in a comparison's `results.json`, if it has one."""
    if not (path := root / "results.json").exists():
        return []
    try:
        check_format(stored := json.loads(path.read_bytes()), path)
        return [run | {key: run[key] for key in ("label", "seed", "curves")} for run in stored["runs"]]
    except (json.JSONDecodeError, AttributeError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is not the results of a comparison: {error!r}.") from None


def changed(config: ConfigDict, keys: Mapping[str, Any]) -> ConfigDict:
    """A copy of a config, with other values for some dotted keys."""
    values = config.to_dict()
    for key, value in keys.items():
        name, _, inner = key.partition(".")
        if inner and not isinstance(values.get(name), dict):
            raise ValueError(f"{key} is not a config key. Known at the top: {', '.join(values)}.")
        if not inner and isinstance(values.get(name), dict):
            raise ValueError(f"An arm cannot replace the whole section {key!r}: name its keys, as in '{key}.KEY'.")
        *parents, last = key.split(".")
        functools.reduce(lambda section, parent: section.setdefault(parent, {}), parents, values)[last] = value
    return ConfigDict(values, type_safe=False)


def _check(run: _Run) -> None:
    """Finds now what would otherwise stop the comparison hours in."""
    settings = to_settings(run.config)
    try:
        check_needs(settings)
    except ValueError as error:
        raise ValueError(f"The arm {run.label!r}: {error} In --credits, an arm's keys are NAME:KEY=VALUE.") from None
    if not _finished(run):
        runs.check_whole(run.path)
    runs.check_same(run.path, settings)
    if "steps" in rate_changes.find(runs.stored_config(run.path), settings):
        raise ValueError(f"The schedule of {run.path} spans other steps, so it cannot go on. Choose a new --workdir.")
    _check_code(run)
    if not (settings.eval.tasks or settings.eval.sampled_tasks):
        raise ValueError("eval.tasks and eval.sampled_tasks are both 0, which leaves nothing to compare.")


def _check_comparable(earlier: _Run, keys: Sequence[str] | None) -> None:
    """An arm that only stays in the table may differ from the config in its own `keys`, if they are known, alone."""

    def is_own(key: str) -> bool:
        if keys is None:
            return bool(AFTER_WARMUP.fullmatch(key)) or key in earlier.label
        return any(
            f"{key}.".startswith(f"{own}.") or own.startswith(f"{key}.")
            for own in (*keys, "loss.clip_low", "loss.clip_high")
        )

    stored = runs.stored_config(earlier.path)
    changes = differences(stored, to_settings(earlier.config)) if stored else {}
    if shared := {key: values for key, values in changes.items() if not is_own(key)}:
        raise ValueError(f"{earlier.path} is an arm of another config: {contrast(shared)}. Choose a new --workdir.")
    _check_code(earlier, ignored={"credit", *(key.partition(".")[0] for key in keys or ())})


def _check_code(run: _Run, ignored: Set[str] = frozenset()) -> None:
    """Refuses results that other code of the user's had a hand in."""
    rows = load_metrics(run.path)
    keys = {key for version in own_code.comparable(run.path) for key in own_code.changed(version["hashes"], run.prints)}
    if not any(row["step"] for row in rows):
        keys -= own_code.AFTER_WARMUP
    if rows and (found := sorted(keys - ignored)):
        raise ValueError(
            f"The code of your {' and '.join(found)} has changed since {run.path} was trained, so its results are not "
            f"those of {run.label!r} as it is now. Choose a new --workdir, or delete that folder to train it again."
        )


def _finished(run: _Run) -> bool:
    return any(row["step"] == run.config.steps and kind(row) == "eval" for row in load_metrics(run.path))


def _train(run: _Run) -> None:
    print(f"== {run.label}, seed {run.config.seed}", flush=True)
    runs.train_with(run.config, run.path, run.prints)
    gc.collect()  # Cycles hold on to the run's weights.


def _branch(start: _Run, run: _Run) -> None:
    """Puts a run at step 0, from the warm-up of `start`, which is trained if need be."""
    runs.check_same(start.path, to_settings(start.config))
    _check_code(start)
    if not (_finished(start) and (start.path / "checkpoints" / "0").exists()):
        _train(start)
    dated = {"template": runs.stored_config(start.path).get("template", {})}
    with (writer := Writer(run.path)).held():
        writer.begin(to_json(settled(to_settings(run.config), dated)))
        own_code.record(run.path, run.prints, None)
        for name in ("checkpoints", "episodes", "tasks.json", "base.json"):
            _copy(start.path / name, run.path / name)
        # Last, since a run with no rows is branched again.
        replace(run.path / "metrics.jsonl", (start.path / "metrics.jsonl").read_bytes())


def _copy(source: epath.Path, target: epath.Path) -> None:
    if source.is_dir():
        target.mkdir(parents=True, exist_ok=True)
        for child in source.iterdir():
            _copy(child, target / child.name)
    elif source.exists():
        source.copy(target, overwrite=True)


def _figures(run: _Run) -> dict[str, Any]:
    rows = [row for row in load_metrics(run.path) if row["step"] <= run.config.steps]
    if not _finished(run):
        raise ValueError(f"{run.path} has no evaluation at step {run.config.steps}. The suite needs held-out tasks.")
    batch = to_settings(run.config).batch
    trained = [row for row in rows if kind(row) == "train"]
    sampled = itertools.accumulate((int(row.get("episodes", batch.tasks * batch.group)) for row in trained), initial=0)
    held_out = [key.partition("/")[2] for row in rows if kind(row) == "eval" for key in row]
    names = [*scores(rows), *dict.fromkeys(name for name in held_out if name.startswith("rewards/"))]
    return {
        "measure": measure_of(key for row in rows if kind(row) == "eval" for key in row),
        "episodes": list(zip([0, *(row["step"] for row in trained)], sampled, strict=True)),
        "tokens": int(sum(row.get("tokens/decode", 0) for row in rows)),
        "curves": summary.curves(rows, [prefix + name for prefix in ("", *summary.SPLITS) for name in names]),
    }


def redraw(workdir: str | os.PathLike, *, score: str | None = None, target: float = paired.TARGET) -> str:
    """Writes a comparison's tables and plots from its `results.json` alone, and returns the Markdown.

    Args:
        score: The held-out metric on which arms are compared seed by seed. By default it is that of `eval.metric`.
        target: The score at which a seed counts as solved.
    """
    path = locate(workdir) / "results.json"
    if not path.exists():
        raise ValueError(f"{workdir} is not a finished comparison: it has no results.json.")
    stored = _stored(path.parent)
    arms = summary.by_label(stored)
    keys = list(dict.fromkeys(key for run in stored for key in run["curves"]))
    if not keys:
        raise ValueError(f"{path} holds no results.")
    table, figure = summary.table(arms, keys), summary.plot(arms, [key for key in keys if "rewards/" not in key])
    files = {
        "runs.csv": paired.runs_csv(stored, keys),
        "curves.png": summary.png(figure),
        "curves.pdf": summary.pdf(figure),
    }
    if key := paired.choose_score(stored, keys, score):
        table = f"{paired.table(arms, key, target)}\n{table}"
        files["arms.csv"] = paired.arms_csv(arms, key, target)
    for name, data in (files | {"results.md": table.encode()}).items():
        replace(path.with_name(name), data)
    return table


def main() -> None:
    parser = argparse.ArgumentParser("python -m experiments.compare", description=__doc__)
    parser.add_argument("--workdir", required=True, help="a folder or a gs:// URL")
    parser.add_argument(
        "--credits",
        default="grpo_or,grpo_mr,mt_grpo",
        help="presets, or 'config' for the config's own; each may add :KEY=VALUE, as in tree_mt_grpo:forks.tree=2",
    )
    parser.add_argument(
        "--sweep",
        action="append",
        metavar="KEY=VALUE,VALUE",
        help="try each value of a config key, with the config's credit unless --credits is given; may be repeated",
    )
    parser.add_argument("--seeds", type=int, default=3, help="how many, from config.seed on")
    parser.add_argument("--score", help="the held-out metric or reward to compare by seed; by default, eval.metric")
    parser.add_argument("--target", type=float, default=paired.TARGET, help="the score at which a seed is solved")
    parser.add_argument("--redraw", action="store_true", help="only draw the table and curves, from results.json")
    flags, config = cli.parse(parser)
    credits = "config" if flags.sweep and flags.credits is parser.get_default("credits") else flags.credits
    arms = read_arms(flags.config, config, credits, flags.sweep or ())
    draw = redraw if flags.redraw else functools.partial(compare, config, arms, seeds=flags.seeds)
    print(draw(flags.workdir, score=flags.score, target=flags.target))
    print(f"Wrote the tables and plots in {locate(flags.workdir)}")


if __name__ == "__main__":
    cli.run(main)
