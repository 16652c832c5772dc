import itertools

import pytest

from experiments.benchmark import stragglers
from experiments.benchmark.workloads import WORKLOADS, Workload, measure
from tests.helpers import tiny


@pytest.mark.slow
def test_a_workload_computes_each_distinct_token_once():
    workload = Workload(tasks=2, group=4, system=24, task=16, turns=3, reply=6, result=20)
    words = tuple(" " + "".join(letters) for letters in itertools.product("abcdefghijkl", repeat=3))
    row = measure(workload, workload.settings(tiny.settings(model__words=words)), latency=0, repeats=1, update=True)
    # The last token of an episode is never an input; the one before each turn is read by decoding.
    assert row["tokens/trained"] == 24 + 2 * 16 + 8 * (3 * 6 + 2 * 20 - 1)
    assert row["tokens/prefill"] == 24 + 2 * 15 + 8 * 2 * 20
    assert row["tokens/decode"] == 8 * 3 * 6
    assert row["logp_gap"] < 1e-4
    assert 0 < row["sample_s"] < row["step_s"]
    assert "time/compile" not in row


@pytest.mark.slow
def test_staleness_hides_slow_tools(monkeypatch):
    monkeypatch.setattr(stragglers, "SLOWEST", 2.0)
    workload = WORKLOADS["stragglers"]
    settings = workload.settings(tiny.settings())
    waiting, overlapping = (stragglers.measure_stragglers(workload, settings, staleness) for staleness in (0, 2))
    assert waiting["turns"] > 2.5 and waiting["lag/mean"] == 0 < overlapping["lag/mean"]
    assert overlapping["episodes_per_s"] > 1.5 * waiting["episodes_per_s"]
