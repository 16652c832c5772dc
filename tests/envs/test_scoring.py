"""Rewards that could not be scored."""

import json
import math

import pytest

from experiments.viewer import view
from tests.helpers import tiny
from tests.helpers.episodes import PERU, played


@pytest.mark.parametrize("where", ["turn_rewards", "outcome_rewards"])
@pytest.mark.parametrize(
    ("reward", "cause"),
    [(lambda t: math.nan, "returned nan"), (lambda t: None, "returned None"), (lambda t: 1 / 0, "by zero")],
)
def test_why_a_reward_was_not_scored_is_stored_and_shown(where, reward, cause):
    found = played(tiny.tool_env(**{where: {"mine": reward}}), PERU, ["<answer>a</answer>"])
    stored = type(found).from_json(json.loads(json.dumps(found.to_json())))
    assert not stored.valid and "'mine'" in stored.error and cause in stored.error
    assert cause in view([stored]).html
