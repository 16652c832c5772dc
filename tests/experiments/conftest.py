"""Runs that several test files read."""

import pytest

from experiments.compare import compare
from tests.helpers.own_config import edited


@pytest.fixture(scope="module")
def compared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compared")
    config = edited(folder)
    compare(config, {"mine": config.credit}, folder, seeds=1)
    return folder
