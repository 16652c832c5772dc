import dataclasses
import re
import subprocess
import sys

import numpy as np
import pytest

from envs.protocol import Unavailable
from envs.suites.almanac import almanac
from experiments import runs
from experiments.config import load_config
from experiments.report import write_report
from experiments.resuming.stored_config import to_json
from rl.settings import Settings
from rl.storage.workdir import Writer, locate
from sampling.engine.scheduler import Interrupted
from tests.helpers.transcripts import GROUP, episode


def stored(workdir, rows=()):
    writer = Writer(locate(workdir))
    writer.begin(to_json(Settings()))
    for row in rows:
        writer.add_row(row)
    return writer


def chart(html, title):
    """A chart's first line, read back into numbers through the labels of its axes."""
    svg = re.search(rf"<b>{title}</b>.*?</svg>", html, re.S)[0]
    across = np.array(re.findall(r'<text x="([\d.]+)" y="137"[^>]*>(.*?)<', svg), float)
    up = np.array(re.findall(r'<text x="39" y="([\d.]+)"[^>]*>(.*?)<', svg), float)
    x, y = np.array([point.split(",") for point in re.search(r'points="(.*?)"', svg)[1].split()], float).T
    return np.polyval(np.polyfit(*across.T, 1), x), np.polyval(np.polyfit(*up.T, 1), y)


@pytest.mark.parametrize("size", [1e-7, 1.0, 3e5])
def test_curves_read_true_against_their_axes_and_skip_what_was_not_finite(tmp_path, size):
    values = [0.3, -0.7, float("nan"), 1.9]
    stored(tmp_path, [{"step": step, "loss": value * size} for step, value in enumerate(values, 1)])
    steps, losses = chart(write_report(tmp_path).read_text(), "loss")
    np.testing.assert_allclose(steps, [1, 2, 4], atol=0.01)
    np.testing.assert_allclose(losses / size, [0.3, -0.7, 1.9], atol=0.01)


def test_a_long_curve_is_averaged(tmp_path):
    stored(tmp_path)
    lines = (f'{{"format": 1, "step": {step}, "entropy": {step % 2}}}\n' for step in range(3000))
    (tmp_path / "metrics.jsonl").write_text("".join(lines))
    np.testing.assert_allclose(chart(write_report(tmp_path).read_text(), "entropy")[1], [0.5] * 300, atol=0.01)


def test_the_page_stands_alone_and_shows_the_stored_advantages_beside_presets(tmp_path):
    writer = stored(tmp_path, [{"step": 1, "reward": 1.0, "same_call": 0.5, "rewards/<script>": 1.0}])
    episodes = [*GROUP, episode(4, outcome=5.0, result="<script>alert(1)</script>")]
    writer.add_episodes("train", 1, [e.annotated("advantage", "token", [7.25, 7.25]) for e in episodes])
    html = write_report(tmp_path).read_text()
    assert not re.search(r"<script|<link|src=|href=(?!.report/)|url\(", html)
    shown = 'title="+7.25"', "<b>grpo_or</b>", "<b>reward_to_go</b>", "<b>same_call</b>", "optimizer.learning_rate"
    assert all(text in html for text in (*shown, "&lt;script&gt;alert(1)"))


def failing(fault):
    def demonstrate(task, random):
        raise fault

    config = load_config("smoke")
    config.suite = lambda: dataclasses.replace(almanac(), demonstrate=demonstrate)
    return config


def test_an_interrupted_run_with_no_rows_leaves_a_report(tmp_path, capsys):
    with pytest.raises(KeyboardInterrupt):
        runs.train(failing(Interrupted()), tmp_path)
    assert "no metrics yet" in (tmp_path / "report.html").read_text()
    assert str(tmp_path / "report.html") in capsys.readouterr().out


def test_a_report_that_fails_does_not_hide_the_fault(tmp_path, caplog):
    (tmp_path / "report.html").mkdir()
    with pytest.raises(Unavailable, match="judge is down"):
        runs.train(failing(Unavailable("The judge is down.")), tmp_path)
    assert "report was not written" in caplog.text


def test_a_folder_that_is_no_workdir_is_refused(tmp_path):
    with pytest.raises(ValueError, match="not a workdir"):
        write_report(tmp_path)


@pytest.mark.slow
def test_the_command_redraws_a_report(tmp_path):
    stored(tmp_path)
    command = [sys.executable, "-m", "experiments.report", f"--workdir={tmp_path}"]
    assert subprocess.check_output(command, text=True).strip() == str(tmp_path / "report.html")
    assert (tmp_path / "report.html").exists()
