"""Each loss's clip, as used and as stored."""

import json

import pytest

from experiments.config import to_settings
from experiments.resuming.stored_config import to_json
from rl.update.losses import PolicyLoss
from tests.helpers import tiny


@pytest.mark.parametrize(
    ("kind", "given", "clips"),
    [("clip", {}, (0.2, 0.2)), ("gspo", {}, (3e-4, 4e-4)), ("gspo", {"loss__clip_low": 0.2}, (0.2, 4e-4))],
)
def test_each_loss_has_its_own_clip(kind, given, clips):
    loss = tiny.settings(loss__kind=kind, **given).loss
    assert loss.clips == clips
    assert 1 + tiny.settings(loss__kind="cispo").loss.clips[1] == 5


def test_the_clip_that_is_used_is_the_one_that_is_stored_and_survives_json():
    config = tiny.config(loss__kind="gspo")
    config.loss.update(json.loads(config.loss.to_json()))
    stored = to_json(to_settings(config))["loss"]
    assert (config.loss.clip_low, stored["clip_low"], PolicyLoss.of(to_settings(config).loss).low) == (
        None,
        3e-4,
        1 - 3e-4,
    )
