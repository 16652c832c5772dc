"""Training outlives the faults of TensorBoard."""

import threading

import rl
from experiments import runs
from rl.run import workdir
from tests.helpers import tiny


def test_a_fault_of_tensorboard_warns_once_and_training_goes_on(tmp_path, caplog):
    (tmp_path / "tensorboard").write_text("A file is in the way.")
    runs.train(tiny.config(model__layers=1, log__profile_step=1), tmp_path)
    assert rl.load_metrics(tmp_path)[-1]["step"] == 2
    assert caplog.text.count("TensorBoard events were not written") == 1


def test_a_write_of_events_that_hangs_holds_up_one_row_only(tmp_path, monkeypatch, caplog):
    from experiments.outputs import events

    calls, release = [], threading.Event()
    monkeypatch.setattr(events, "TIMEOUT", 0.2)
    monkeypatch.setattr(events, "replace", lambda *args: calls.append(release) or release.wait(30))
    log = events.Events(workdir.locate(tmp_path), 0)
    for step in range(3):
        log.add(step, {"reward": 1})
    release.set()
    assert len(calls) == 1 and "TimeoutError" in caplog.text
