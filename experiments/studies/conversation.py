"""With no credit named, does a pretrained model learn a conversation in fewer episodes than under GRPO?

SmolLM2-135M trains on the config `interview` as it is shipped, under `protocol`. The first measure is the episodes that
a run needs to reach a held-out F1 of 0.38, and the second is that score after the last step. The claim is that the
default needs at most 0.6 of `grpo_mr`'s episodes, and ends no lower.
"""

from ml_collections import ConfigDict

from experiments.config import changed
from experiments.configs import interview
from experiments.studies.drawing import Drawing, Runs, new_figure
from experiments.studies.protocol import Protocol

SEEDS = 5
ARMS = {"default": None, "grpo_mr": "grpo_mr"}
KEYS = {"seed": 1, "sampling.deterministic": True, "eval.tasks": 0, "checkpoint.every": 1}
WEIGHTS = [f"credit/{term}" for term in ("outcome", *(f"lag_{lag}" for lag in range(1, 12)))]
PROTOCOL = Protocol(ARMS, "eval_sampled/f1", target=0.38, curves=["eval_sampled/exact_match", "f1", *WEIGHTS])

run = PROTOCOL.run


def get_config() -> ConfigDict:
    """Returns the config `interview`, with a sampled evaluation every four steps and a checkpoint at each step."""
    return changed(interview.get_config(), KEYS | {"eval.every": 4})


def draw(runs: Runs) -> Drawing:
    """Tabulates the episodes that each credit needed and its last score, and plots the held-out scores."""
    figure, (panel,) = new_figure((7.5, 3.8), "episodes trained on (thick lines: means; thin lines: seeds)")
    PROTOCOL.plot(panel, runs)
    panel.set(ylabel="F1 on held-out passages")
    return [PROTOCOL.table(runs)], figure
