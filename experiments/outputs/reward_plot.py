"""The plot of a reward model's training, and of how well it does on the test tasks."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from experiments.comparison.summary import COLOURS, tidy


def draw_quality(rows: Sequence[Mapping[str, Any]], results: Mapping[str, Any]) -> Figure:
    """The training loss, the ROC curve and the reliability diagram, from a workdir's metrics and `results.json`."""
    figure, test = Figure(figsize=(10, 3.5), layout="constrained"), results["test"]
    loss, roc, reliability = figure.subplots(1, 3)
    if rows:
        points = np.array([(row["step"], row["loss"]) for row in rows])
        means = np.array([part.mean(0) for part in np.array_split(points, min(len(points), 40))])
        loss.plot(*means.T, color=COLOURS[0], label="training")
    loss.axhline(test["loss"], color=COLOURS[1], linestyle="--", label="test, at the end")
    loss.set(xlabel="step", ylabel="cross-entropy", ylim=(0, None), title=f"Test accuracy {test['accuracy']:.2f}")
    loss.legend(frameon=False)
    tidy(loss)

    predictions = results["predictions"]
    draw_roc(roc, np.array(predictions["logit"]), np.array(predictions["label"]) > 0.5, COLOURS[0])
    roc.set_title("No AUC: the test has one class" if test["auc"] is None else f"Test AUC {test['auc']:.2f}")
    draw_reliability(reliability, test["bins"])
    reliability.set_title(f"Calibration error {test['calibration_error']:.3f}")
    return figure


def draw_roc(panel: Axes, scores: np.ndarray, positive: np.ndarray, colour: str, label: str | None = None) -> None:
    """The shares of the negative and of the positive examples that each threshold lets pass."""
    thresholds = np.append(np.unique(scores), np.inf)

    def passing(own: np.ndarray) -> np.ndarray:
        return 1 - np.searchsorted(np.sort(own), thresholds) / max(len(own), 1)

    panel.plot(passing(scores[~positive]), passing(scores[positive]), color=colour, label=label)
    _square(panel, "false positive rate", "true positive rate")


def draw_reliability(panel: Axes, bins: Sequence[Sequence[float]]) -> None:
    """What came true against what was predicted, with a dot for each bin."""
    predicted, observed, counts = np.array(bins).T
    panel.scatter(predicted, observed, 10 + 300 * counts / counts.sum(), color=COLOURS[0], clip_on=False)
    _square(panel, "predicted (area: examples)", "observed")


def _square(panel: Axes, across: str, up: str) -> None:
    panel.axline((0, 0), slope=1, color="grey", linestyle=":")
    panel.set(xlabel=across, ylabel=up, xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
    tidy(panel)
