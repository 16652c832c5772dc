"""Keys that are not set follow the device, and a stored run keeps its compute type."""

import json
import math

import jax
import pytest

from experiments import runs
from experiments.benchmark.shapes import HYBRID_135M, QWEN_1_5B
from experiments.compare import _as_stored
from experiments.config import load_config, to_settings
from experiments.resuming.stored_config import differences, settled, to_json
from models.backend import REHEARSAL
from rl.defaults import _token_bytes
from rl.policy import make_body
from rl.run.workdir import Writer, locate
from sampling.decoding.layout import Layout
from tests.helpers import tiny


def sizes(config, shape=QWEN_1_5B | {"num_hidden_layers": 2}, **keys):
    keys = {"mesh__fsdp": 1} | keys
    settings = to_settings(load_config(config, [(key.replace("__", "."), str(value)) for key, value in keys.items()]))
    body = make_body(settings, shape, 1000)
    return body.model.dtype.name, Layout(body.model, settings.sampling).slots, body.packer.micro_batch


@pytest.mark.parametrize("config", ["almanac", "squad"])
def test_a_shipped_config_has_the_sizes_of_its_device(monkeypatch, config):
    assert sizes(config) == ("float32", 32, 512)
    monkeypatch.setenv(REHEARSAL, "gpu")
    assert sizes(config) == ("bfloat16", 128, 2048)
    assert sizes(config, model__dtype="float32", sampling__rows=8, packing__micro_batch=640) == ("float32", 8, 640)


def test_a_chunk_shrinks_to_fit_the_memory(monkeypatch):
    """A CPU counts as 16 GiB. A token of this model keeps 1.5 MB, or 0.3 MB with `remat`, and its state is 28 GB."""
    monkeypatch.setenv(REHEARSAL, "gpu")
    assert [sizes("triviaqa_7b", QWEN_1_5B, model__remat=remat, mesh__fsdp=4)[2] for remat in (False, True)] == [
        2048,
        8192,
    ]
    assert sizes("triviaqa_7b", QWEN_1_5B, model__remat=False, mesh__fsdp=2)[2] == 1024


@pytest.mark.parametrize("shape", [QWEN_1_5B, HYBRID_135M], ids=["attention", "hybrid"])
def test_a_tokens_bytes_are_about_what_the_layers_keep(monkeypatch, shape):
    monkeypatch.setenv(REHEARSAL, "gpu")
    body = make_body(tiny.settings(mesh__fsdp=1, model__dtype="bfloat16", packing__micro_batch=4096), shape, 1000)
    saved = {kind: body.saved(kind, 4096) for kind in body.model.architecture.counts}
    kept = jax.tree.leaves([(body.hidden(4096), saved[kind]) for kind in body.model.architecture.kinds])
    total = sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in kept)
    assert 1 <= _token_bytes(body.model) * 4096 / total < 1.3


@pytest.mark.parametrize(("began", "resumed", "dtype"), [("cpu", "gpu", "float32"), ("tpu", "cpu", "bfloat16")])
def test_a_stored_run_and_its_comparison_keep_their_compute_type(monkeypatch, tmp_path, began, resumed, dtype):
    monkeypatch.setenv(REHEARSAL, began)
    stored = json.loads(json.dumps(to_json(settled(tiny.settings(), {}))))
    monkeypatch.setenv(REHEARSAL, resumed)
    assert settled(tiny.settings(), stored).model.dtype == dtype != settled(tiny.settings(), {}).model.dtype
    assert not differences(stored, tiny.settings(model__attention="xla"))
    other = settled(tiny.settings(), {}).model.dtype
    assert differences(stored, tiny.settings(model__dtype=other)) == {"model.dtype": (dtype, other)}

    writer = Writer(locate(tmp_path / "seed-0" / "arm"))
    writer.begin(stored)
    writer.add_row({"step": 0})
    assert _as_stored(tiny.config(), locate(tmp_path), {}).model.dtype == dtype


@pytest.mark.slow
def test_a_run_from_a_cpu_goes_on_with_a_gpus_programs_in_float32(monkeypatch, tmp_path):
    runs.train(tiny.config(steps=1), tmp_path)
    monkeypatch.setenv(REHEARSAL, "gpu")
    _, state = runs.train(tiny.config(steps=2, model__attention="xla"), tmp_path)
    model = state.policy.body.model
    assert (state.step, model.dtype.name, model.backend.scan_update) == (2, "float32", True)
