"""Starts, resumes and reopens runs, from a script or a notebook."""

import contextlib
import dataclasses
import datetime
import json
import logging
import os
import signal
import threading
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
from etils import epath
from ml_collections import ConfigDict

from envs.protocol import EARLIER, Suite
from envs.runtime.user_code import explain
from experiments.cli import use_compilation_cache
from experiments.config import to_settings
from experiments.outputs import generation
from experiments.outputs.progress import Progress
from experiments.report import write_report
from experiments.resuming import devices, own_code, rate_changes
from experiments.resuming.stored_config import contrast, differences, settled, to_json
from experiments.trackers import Trackers
from rl.policy import Policy, load_policy
from rl.reward_model.scorer import PLAN
from rl.run import base, checkpoints, hosts, loop
from rl.run.migration import kept_defaults
from rl.run.weights import with_weights_of
from rl.run.workdir import FORMAT, Writer, episode_files, load_config, load_metrics, locate, replace
from rl.settings import SCRATCH, Model, Settings
from rl.start import start
from rl.state import State
from rl.trainer import Trainer
from sampling.decoding.scheduler import Interrupted
from sampling.episode import Episode

__all__ = ["load", "train"]


def train(config: ConfigDict, workdir: str | os.PathLike) -> tuple[Trainer, State]:
    """Trains, or resumes, in a workdir. Ctrl-C and SIGTERM save a checkpoint and raise `KeyboardInterrupt`.

    However the run ends, it leaves a `report.html`.
    """
    return train_with(config, workdir, own_code.fingerprints(to_settings(config)))


def train_with(config: ConfigDict, workdir: str | os.PathLike, prints: own_code.Prints) -> tuple[Trainer, State]:
    """`train`, given the hashes of the user's code from before any of it ran."""
    settings, writer = to_settings(config), Writer(locate(workdir))
    use_compilation_cache(writer.path)
    with contextlib.ExitStack() as stack:
        hosts.on_first(lambda: stack.enter_context(writer.held()))
        hosts.on_first(lambda: check_whole(writer.path))
        hosts.on_first(lambda: check_same(writer.path, settings, any_rate=True))
        stored = hosts.on_first(lambda: _binding_config(writer.path, settings))
        _note_defaults(writer.path, settings, stored)
        settings = settled(settings, {"template": {"date": hosts.on_first(_today)}} | stored)
        described = to_json(settings, stored)  # Before any of its callables has run, as on resume.
        rates = rate_changes.find(stored, settings)
        resuming = hosts.on_first(lambda: bool(checkpoints.saved_steps(writer.path)))
        signals: list[int] = []
        trainer, state = start(
            _pinned(settings, writer.path) if resuming else settings, lambda: bool(signals), resuming
        )
        pretrained = _pretrained(state.policy, settings.model)
        if resuming:
            hosts.on_first(lambda: base.check(writer.path, pretrained))
        hosts.on_first(lambda: _check_tasks(writer.path, trainer.suite))
        # The stored config stands until the checkpoint is known to fit the new one.
        hosts.on_first(lambda: writer.begin(stored or described))
        trackers = stack.enter_context(contextlib.closing(Trackers(settings.log.trackers)))
        stack.callback(trainer.close)
        facts = devices.describe(state.policy)

        def begin(resumed: int | None) -> None:
            _note_rates(writer.path, rates, resumed, settings.steps)
            _note_code(writer.path, prints, resumed)
            writer.begin(described)
            base.pin(writer.path, pretrained)
            generation.record_stops(writer.path, trainer.stops)
            devices.record(writer.path, facts, resumed)
            print(devices.in_words(facts), flush=True)
            trackers.begin(writer.path, described)

        def watch(row: Mapping[str, float], episodes: Sequence[Episode]) -> None:
            assert progress is not None
            progress(row, episodes)
            trackers(row)

        progress = Progress(settings, writer.path) if jax.process_index() == 0 else None
        if progress:
            stack.callback(_report, writer.path)
        try:
            with catching(signals):
                state = loop.run(trainer, state, writer, watch, begin)
            if signals and jax.process_count() == 1:  # It came during the last save; a caller's loop must stop too.
                raise Interrupted
        except Interrupted:
            raise KeyboardInterrupt(signals[0] if signals else signal.SIGTERM) from None
        finally:
            if progress:
                progress.close()
        if progress:
            progress.conclude(load_metrics(writer.path))
    return trainer, state


def load(config: ConfigDict, workdir: str | os.PathLike | None = None) -> tuple[Trainer, State]:
    """A config's trainer, with the newest state of a workdir or else the untrained model. Nothing is written."""
    settings = to_settings(config)
    use_compilation_cache()
    stored = {} if workdir is None else load_config(workdir)
    settings, changes = settled(settings, stored), differences(stored, settings) if stored else {}
    if refused := {key: pair for key, pair in changes.items() if _unfits(key, pair[0], settings.model)}:
        raise ValueError(f"The checkpoints of {workdir} do not fit this config: {contrast(refused)}.")
    if changes:
        logging.getLogger(__name__).warning("%s was trained with another config: %s.", workdir, contrast(changes))
    if workdir is None:
        return start(settings)
    trainer, state = start(_pinned(settings, locate(workdir)), resuming=True)
    base.check(locate(workdir), _pretrained(state.policy, Model(**stored["model"])))
    to_go_on = not changes.keys() & {"optimizer.transform", "critic.transform", "sampling.staleness"}
    to_go_on = to_go_on and not (settings.sampling.staleness and "batch.tasks" in changes)
    return trainer, checkpoints.restore(locate(workdir), state, Model(**stored["model"]).stores_base, to_go_on)


def load_weights(config: ConfigDict, workdir: str | os.PathLike | None = None, seat: str | None = None) -> Policy:
    """The policy of `load`, or that of one of its seats, with no suite and no optimiser."""
    if seat and workdir is None:
        raise ValueError(f"--seat={seat} needs the --workdir of a run with seats.")
    settings = to_settings(config)
    use_compilation_cache()
    settings = settled(settings, {} if workdir is None else load_config(workdir))
    init = settings.model.init if workdir is None else os.fspath(workdir)
    model = dataclasses.replace(settings.model, init=init, lora_rank=0)
    model = base.pinned(model, locate(init)) if init else model
    policy = load_policy(dataclasses.replace(settings, model=model))
    return with_weights_of(policy, model, seat) if init else policy


def _unfits(key: str, was: object, model: Model) -> bool:
    """Whether a change to a key asks for arrays that a checkpoint does not hold."""
    if key in ("loss.kl", "critic.level"):  # A reference or a critic is stored only where it was on.
        return not was
    if key == "seed":  # It draws a scratch model's base weights, which are not stored.
        return model.name == SCRATCH and model.lora_rank > 0
    return key.startswith("model.") and key != "model.init"


def _pinned(settings: Settings, workdir: epath.Path) -> Settings:
    return dataclasses.replace(settings, model=base.pinned(settings.model, workdir))


def _pretrained(policy: Policy, model: Model) -> dict[str, Any]:
    return base.describe(policy.files, None if model.stores_base else policy.base)


def check_whole(workdir: epath.Path) -> None:
    """Refuses a workdir that has lost what its run would need to go on. Beginning again would bury its results."""
    if (workdir / PLAN).exists() or not _has_results(workdir):
        return
    if not (workdir / "config.json").exists():
        raise ValueError(f"{workdir} holds results but no config.json. Put that file back, or choose a new --workdir.")
    if (last := last_step(workdir)) and not checkpoints.saved_steps(workdir):
        raise ValueError(
            f"{workdir} holds results up to step {last}, but no checkpoint to go on from. "
            "Put checkpoints/ back, or choose a new --workdir."
        )


def last_step(workdir: epath.Path) -> int:
    """The last step of which a workdir holds anything."""
    rows = [row["step"] for row in load_metrics(workdir)]
    return max([0, *rows, *episode_files(workdir).values(), *checkpoints.saved_steps(workdir)])


def check_same(workdir: epath.Path, settings: Settings, any_rate: bool = False) -> None:
    """Refuses a workdir that holds results of other settings, apart from the learning rate if `any_rate`."""
    if (workdir / PLAN).exists():
        raise ValueError(f"{workdir} holds a reward model. Choose a new --workdir.")
    changes = differences(stored, settings) if (stored := _binding_config(workdir, settings)) else {}
    changes = {key: values for key, values in changes.items() if not (any_rate and rate_changes.is_rate(key, *values))}
    if changes:
        raise ValueError(f"{workdir} holds a run with another config: {contrast(changes)}. Choose a new --workdir.")


def stored_config(workdir: epath.Path) -> dict[str, Any]:
    """The config that a workdir's results came from. It is empty if there are none."""
    stored = load_config(workdir) if (workdir / "config.json").exists() else {}
    return stored if _has_results(workdir) else {}


def _binding_config(workdir: epath.Path, settings: Settings) -> dict[str, Any]:
    """`stored_config`, with the settings' credit if no step has used another. A warm-up owes nothing to it."""
    stored = stored_config(workdir)
    return stored | {"credit": to_json(settings)["credit"]} if stored and not last_step(workdir) else stored


def _note_defaults(workdir: epath.Path, settings: Settings, stored: Mapping[str, Any]) -> None:
    if kept := kept_defaults(settings, stored):
        logging.getLogger(__name__).warning(
            "The run in %s keeps the defaults that it began with: %s. For today's, choose a new --workdir.",
            workdir,
            ", ".join(f"{key}={value}" for key, value in kept.items()),
        )


def _today() -> str:
    return datetime.date.today().isoformat()


def _note_rates(workdir: epath.Path, changes: Mapping[str, tuple[Any, Any]], resumed: int | None, steps: int) -> None:
    """Records a change of the learning rate, and says so."""
    if resumed is None:
        return
    if changes and resumed == steps > 0 and "steps" not in changes:
        raise ValueError(
            f"{workdir} holds a finished run with another config: {contrast(changes)}. "
            "Raise steps to go on at the new rate, or choose a new --workdir."
        )
    rate_changes.record(workdir, changes, resumed)
    if changes:
        logging.getLogger(__name__).warning(
            "The learning rate changes after step %d, and changes.json records that: %s.", resumed, contrast(changes)
        )


def _note_code(workdir: epath.Path, prints: own_code.Prints, resumed: int | None) -> None:
    """Records the user's code, and says so if a run resumes under other code than it had."""
    if keys := own_code.record(workdir, prints, resumed):
        logging.getLogger(__name__).warning(
            "The code of your %s has changed. The run goes on with it from step %d, and %s records that.",
            " and ".join(keys),
            resumed,
            workdir / "code.json",
        )


def _has_results(workdir: epath.Path) -> bool:
    return bool(load_metrics(workdir) or episode_files(workdir)) or any((workdir / "checkpoints").glob("*"))


def _check_tasks(workdir: epath.Path, suite: Suite) -> None:
    """Refuses a workdir that holds results on other tasks, as after an edit to a data file."""
    path, found = workdir / "tasks.json", {"format": FORMAT}
    for name, tasks in (("train", suite.train), ("eval", suite.eval)):
        texts = json.dumps([(task.question, task.answers, *task.info.get(EARLIER, ())) for task in tasks])
        found[name] = zlib.crc32(texts.encode())
    if not (path.exists() and _has_results(workdir)):
        replace(path, json.dumps(found).encode())
    elif json.loads(path.read_bytes()) != found:
        raise ValueError(f"{workdir} holds a run on other tasks. Choose a new --workdir, or delete {path} to go on.")


def _report(workdir: epath.Path) -> None:
    """Whatever stopped the run may stop its report too, and must remain the error that is raised."""
    try:
        print(f"Report: {write_report(workdir)}", flush=True)
    except Exception as error:
        logging.getLogger(__name__).warning("The report was not written: %s", explain(error))


@contextlib.contextmanager
def catching(signals: list[int]) -> Iterator[None]:
    """Notes the first Ctrl-C or SIGTERM, for the run to stop where its state is whole. A second Ctrl-C stops it now."""

    def note(number: int, _: object) -> None:
        if number == signal.SIGINT and number in signals:
            raise KeyboardInterrupt
        signals.append(number)

    caught = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, note) for number in caught}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
