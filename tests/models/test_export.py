"""An export, read by transformers 4 and 5."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers

from models import huggingface
from tests.helpers.checkpoints import CONFIGS, load, write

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
    readers = {"4.57": str(version_4), "5.": ""}
    if family.startswith("qwen3_5"):  # transformers 4 has no such model.
        del readers["4.57"]
    for major, path in readers.items():
        command = [sys.executable, "-c", READ, tmp_path / "out", json.dumps(CHAT)]
        output = subprocess.check_output(command, env={**os.environ, "PYTHONPATH": path})
        version, their_ids, end, their_logits = json.loads(output.splitlines()[-1])
        assert version.startswith(major) and (their_ids, end) == (ids, source.tokenizer.eos_token_id)
        np.testing.assert_allclose(their_logits, logits, atol=1e-4)
