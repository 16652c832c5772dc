"""Weights on their way in and out."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import orbax.checkpoint as ocp
import pytest
import safetensors.numpy
import torch
import transformers

import rl
from models import huggingface
from tests.models.test_huggingface import CONFIGS, load, ours, write
from tests.rl.run.test_loop import assert_same_run, copy, train, unbroken  # noqa: F401

READ = """
import json, sys, torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
text = tokenizer.apply_chat_template(json.loads(sys.argv[2]), add_generation_prompt=True, tokenize=False)
ids = tokenizer.encode(text, add_special_tokens=False)
logits = model(torch.tensor([ids])).logits[0, 200].tolist()
model.generate(**tokenizer(text, return_tensors="pt"), max_new_tokens=1)
print(json.dumps([transformers.__version__, ids, tokenizer.eos_token_id, logits]))
"""
CHAT = [{"role": "user", "content": "Don't  pay 1,234.56 for café, 東京!\n" * 16}]


def exported(folder, out):
    source, _, params = load(folder)
    huggingface.export(source, params, out)
    return source


def test_an_export_has_the_rotary_settings_where_transformers_4_reads_them(tmp_path):
    exported(write(tmp_path / "in", "llama3"), tmp_path / "out")
    config = json.loads((tmp_path / "out/config.json").read_text())
    assert (config["rope_theta"], config["rope_scaling"]["rope_type"]) == (500, "llama3")


@pytest.fixture(scope="module")
def version_4(tmp_path_factory):
    """A folder with transformers 4.57, to put before this environment's packages."""
    folder = tmp_path_factory.mktemp("transformers4")
    wanted = "transformers==4.57.*", "tokenizers==0.22.*", "huggingface-hub<1"
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", "--no-deps", f"--target={folder}", *wanted], check=True
    )
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("family", [*CONFIGS, "smollm2"])
def test_an_export_gives_equal_ids_and_logits_in_transformers_4_and_5(tmp_path, version_4, family):
    folder = "HuggingFaceTB/SmolLM2-135M-Instruct" if family == "smollm2" else write(tmp_path / "in", family)
    source = exported(folder, tmp_path / "out")
    ids = source.tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    original = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    logits = original(torch.tensor([ids])).logits[0, 200].detach().numpy()
    for major, path in (("4.57", str(version_4)), ("5.", "")):
        command = [sys.executable, "-c", READ, tmp_path / "out", json.dumps(CHAT)]
        output = subprocess.check_output(command, env={**os.environ, "PYTHONPATH": path})
        version, their_ids, end, their_logits = json.loads(output.splitlines()[-1])
        assert version.startswith(major) and (their_ids, end) == (ids, source.tokenizer.eos_token_id)
        np.testing.assert_allclose(their_logits, logits, atol=1e-4)


@pytest.fixture
def sharded(tmp_path):
    folder = write(tmp_path, "llama", max_shard_size="40KB")
    return folder, sorted(folder.glob("*.safetensors"))


def test_the_index_decides_which_copy_of_a_tensor_counts(sharded):
    folder, (first, *_, last) = sharded
    expected, tensors = ours(folder), safetensors.numpy.load_file(first)
    stale = {name: np.zeros_like(tensor) for name, tensor in tensors.items()}
    safetensors.numpy.save_file(safetensors.numpy.load_file(last) | stale, last)
    np.testing.assert_array_equal(ours(folder), expected)


def test_a_shard_that_is_missing_or_lacks_its_tensor_is_named(sharded):
    folder, (first, *_, last) = sharded
    safetensors.numpy.save_file(safetensors.numpy.load_file(last) | safetensors.numpy.load_file(first), last)
    safetensors.numpy.save_file({"other": np.zeros(1)}, first)
    with pytest.raises(ValueError, match=f"{first.name}, which does not hold"):
        load(folder)
    first.unlink()
    with pytest.raises(ValueError, match=first.name):
        load(folder)


@pytest.mark.parametrize("error", [OSError(5, "Input/output error"), ValueError("UNAVAILABLE: 503"), MemoryError()])
def test_a_read_that_fails_once_sets_no_checkpoint_aside(copy, unbroken, monkeypatch, error):  # noqa: F811
    def fail(*args, **kwargs):
        monkeypatch.undo()
        raise error

    rows = rl.load_metrics(copy)
    monkeypatch.setattr(ocp.Checkpointer, "restore", fail)
    with pytest.raises(OSError, match="left as it is"):
        train(copy)
    assert rl.load_metrics(copy) == rows and not list(copy.glob("checkpoints/damaged*"))
    assert_same_run(copy, train(copy), unbroken)


@pytest.mark.slow
def test_a_hub_that_does_not_answer_is_a_fault_that_may_heal(tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        hub = {
            "HF_ENDPOINT": f"http://127.0.0.1:{closed.getsockname()[1]}",
            "HF_HOME": str(tmp_path),
            "HF_HUB_OFFLINE": "0",
        }
        command = [sys.executable, "-m", "experiments.evaluate", "--config=lab", "--config.model.name=some/model"]
        env = {**os.environ, **hub, "TURNCREDIT_RETRY_STATUS": "75"}
        done = subprocess.run(command, env=env, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 75 and "hub does not answer" in done.stderr
