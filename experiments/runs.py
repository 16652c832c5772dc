"""Starts, resumes and reopens runs, from a script or a notebook."""

import contextlib
import dataclasses
import datetime
import logging
import os
import signal
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
from etils import epath
from ml_collections import ConfigDict

from experiments.cli import set_up_jax
from experiments.config import to_settings
from experiments.outputs.progress import Progress
from experiments.report import write_report
from experiments.resuming import checks, history
from experiments.resuming.code_hashes import Hashes, code_hashes
from experiments.resuming.stored_config import describe_changes, differences, settled, stored_values, to_json
from experiments.trackers import Trackers
from rl import hosts
from rl.policy import Policy
from rl.run import loop
from rl.run.recovery import CannotLearn, Recovery, masked_flag
from rl.run.start import start
from rl.settings import Model, Settings
from rl.state import State
from rl.storage import base, checkpoints
from rl.storage.weights import finished_policy
from rl.storage.workdir import Writer, load_config, load_metrics, locate
from rl.trainer import Trainer
from sampling.engine.scheduler import Interrupted

__all__ = ["CannotLearn", "load", "train"]


def train(config: ConfigDict, workdir: str | os.PathLike) -> tuple[Trainer, State]:
    """Trains in a workdir, or resumes the run that it holds. However the run ends, it leaves a `report.html`.

    Returns:
        The trainer and the last state.

    Raises:
        KeyboardInterrupt: After Ctrl-C or SIGTERM, once a checkpoint is saved.
        CannotLearn: If more steps would not change the policy. A checkpoint is saved first.
    """
    return train_with(config, workdir)


def train_with(
    config: ConfigDict,
    workdir: str | os.PathLike,
    hashes: Hashes | None = None,
    command: Sequence[str] = (),
    may_stop: bool = True,
) -> tuple[Trainer, State]:
    """Trains as `train` does, with the options that the commands need.

    Args:
        hashes: The hashes of the user's code, if they were taken earlier, before any of it ran.
        command: The flags that gave the config. They are stored, and repeated in advice on how to go on.
        may_stop: Whether a run that can no longer learn stops before its last step.
    """
    settings, writer = to_settings(config), Writer(locate(workdir))
    hashes = code_hashes(settings) if hashes is None else hashes
    set_up_jax(writer.path)
    with contextlib.ExitStack() as stack:
        hosts.on_first(lambda: stack.enter_context(writer.held()))
        hosts.on_first(lambda: checks.check_whole(writer.path))
        stored = hosts.on_first(lambda: checks.check_config(writer.path, settings, resuming=True))
        _warn_of_stored_values(writer.path, settings, stored)
        today = hosts.on_first(lambda: datetime.date.today().isoformat())
        settings = settled(settings, {"template": {"date": today}} | stored)
        described = to_json(settings, stored, [masked_flag(flag) for flag in command])
        changes = checks.allowed_changes(stored, settings)
        resuming = hosts.on_first(lambda: bool(checkpoints.saved_steps(writer.path)))
        signals: list[int] = []
        pinned = _pinned(settings, writer.path) if resuming else settings
        trainer, state = start(pinned, lambda: bool(signals), resuming)
        trainer.history.code = checks.task_code(hashes)
        pretrained = _pretrained(state.policy, settings.model)
        if resuming:
            hosts.on_first(lambda: base.check(writer.path, pretrained))
        hosts.on_first(lambda: checks.check_tasks(writer.path, trainer.suite))
        # The stored config stands until the checkpoint is known to fit the new one.
        hosts.on_first(lambda: writer.begin(stored or described))
        trackers = stack.enter_context(contextlib.closing(Trackers(settings.log.trackers)))
        stack.callback(trainer.close)
        facts = history.device_facts(state.policy)

        def begin(resumed: int | None) -> None:
            if resumed is not None:
                checks.check_steps_left(writer.path, changes, resumed, settings.steps)
                history.record_changes(writer.path, changes, resumed)
            history.record_code(writer.path, hashes, resumed)
            writer.begin(described)
            base.pin(writer.path, pretrained)
            history.STOPS.write(writer.path, sorted(trainer.stops))
            history.record_devices(writer.path, facts, resumed)
            trackers.begin(writer.path, described)

        watchers: list[Callable] = [trackers]
        if jax.process_index() == 0:
            stack.callback(report, writer.path)
            watchers.insert(0, stack.enter_context(Progress(settings, writer.path)))
        recovery = Recovery(settings, writer.path, described["command"] if command else (), may_stop)
        try:
            with catching_signals(signals):
                state = loop.run(trainer, state, writer, watchers, begin, recovery)
            if signals and jax.process_count() == 1:  # It came during the last save; a caller's loop must stop too.
                raise Interrupted
        except Interrupted:
            raise KeyboardInterrupt(signals[0] if signals else signal.SIGTERM) from None
    return trainer, state


def _warn_of_stored_values(workdir: object, settings: Settings, stored: Mapping[str, Any]) -> None:
    """Says which keys a run takes from its stored config, and not from the config that was given."""
    if kept := stored_values(settings, stored):
        message = "The run in %s keeps the values that it began with: %s. For today's, choose a new --workdir."
        logging.getLogger(__name__).warning(message, workdir, ", ".join(f"{key}={was}" for key, was in kept.items()))


def load(
    config: ConfigDict, workdir: str | os.PathLike | None = None, step: int | str | None = None
) -> tuple[Trainer, State]:
    """Builds a config's trainer and a state for it, without writing anything.

    Args:
        workdir: The run whose checkpoint gives the state. Without one, the state has the untrained model.
        step: The step of that checkpoint, or "best". By default it is the newest.
    """
    return load_with_warnings(config, workdir, step, is_notable=lambda key: not key.startswith("eval."))


def load_with_warnings(
    config: ConfigDict, workdir: str | os.PathLike | None, step: int | str | None, is_notable: Callable[[str], bool]
) -> tuple[Trainer, State]:
    """Loads as `load` does, but warns of a key that differs from the run's only if `is_notable(key)`."""
    _check_step(workdir, step)
    settings = to_settings(config)
    set_up_jax()
    if workdir is None:
        return start(settled(settings, {}))
    _warn_of_stored_values(workdir, settings, stored := load_config(workdir))
    settings, changes = settled(settings, stored), differences(stored, settings)
    checks.check_arrays(locate(workdir), changes, settings.model)
    if notable := {key: values for key, values in changes.items() if is_notable(key)}:
        logging.getLogger(__name__).warning(
            "%s was trained with another config: %s.", workdir, describe_changes(notable)
        )
    hashes = code_hashes(settings)
    trainer, state = start(_pinned(settings, locate(workdir)), resuming=True)
    trainer.history.code = checks.task_code(hashes)
    trainer.history.add(load_metrics(workdir))
    base.check(locate(workdir), _pretrained(state.policy, Model(**stored["model"])))
    for_training = not changes.keys() & {"optimizer.transform", "critic.transform", "sampling.staleness"}
    # A config stores every optax transformation alike, so only its hash shows that the stored state is another's.
    trained = next((version.get("sources", hashes) for version in reversed(history.CODE.read(locate(workdir)))), hashes)
    transformed = (key for key in ("optimizer", "critic") if getattr(settings, key).transform)
    for_training = for_training and all(trained.get(key) == hashes.get(key) for key in transformed)
    for_training = for_training and not (settings.sampling.staleness and "batch.tasks" in changes)
    # Another credit or curriculum starts a memory of its own, as does one over other tasks or seats.
    sections = {key.partition(".")[0] for key in changes}
    anew = {"memory": state.memory} if sections & {"credit", "suite", "data", "seats"} else {}
    if sections & {"curriculum", "suite", "data"}:
        anew["curriculum"] = state.curriculum
    like = state.replace(**dict.fromkeys(anew))
    found = checkpoints.restore(locate(workdir), like, Model(**stored["model"]).stores_base, for_training, step)
    return trainer, found.replace(**anew)


def load_weights(
    config: ConfigDict, workdir: str | os.PathLike | None = None, seat: str | None = None, step: int | str | None = None
) -> Policy:
    """Loads only a policy, which can sample and score but not learn. It needs no suite and no optimiser.

    `workdir` and `step` are as in `load`. In a game, `seat` chooses whose weights to load.
    """
    _check_step(workdir, step)
    if seat and workdir is None:
        raise ValueError(f"--seat={seat} needs the --workdir of a run with seats.")
    settings = to_settings(config)
    set_up_jax()
    settings = settled(settings, {} if workdir is None else load_config(workdir))
    init, step = (settings.model.init, settings.model.init_step) if workdir is None else (os.fspath(workdir), step)
    model = dataclasses.replace(settings.model, init=init, init_step=step)
    model = base.pinned(model, locate(init)) if init else model
    return finished_policy(dataclasses.replace(settings, model=model), seat)


def _check_step(workdir: str | os.PathLike | None, step: int | str | None) -> None:
    """Refuses a step that is not there, before a model is loaded for it."""
    if step is not None and workdir is None:
        raise ValueError(f"--step={step} needs the --workdir whose step it is.")
    if step is not None and workdir is not None:
        checkpoints.chosen_step(locate(workdir), step)


def _pinned(settings: Settings, workdir: epath.Path) -> Settings:
    """Returns the settings with the revision of the pretrained model that the workdir's run began from."""
    return dataclasses.replace(settings, model=base.pinned(settings.model, workdir))


def _pretrained(policy: Policy, model: Model) -> dict[str, Any]:
    """Returns the digests by which a run recognises its pretrained model."""
    return base.describe(policy.files, None if model.stores_base else policy.pretrained)


def report(workdir: epath.Path, by: Sequence[str] = ()) -> None:
    """Writes a run's report. A failure only warns, so that it cannot hide the error that stopped the run."""
    with loop.NonFatal("The report was not written"):
        print(f"Report: {write_report(workdir, by=by)}", flush=True)


@contextlib.contextmanager
def catching_signals(signals: list[int]) -> Iterator[None]:
    """Appends the number of each Ctrl-C or SIGTERM to `signals`, so that the run can stop where its state is whole.

    A second Ctrl-C raises `KeyboardInterrupt` at once.
    """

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
