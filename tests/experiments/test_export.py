"""An exported folder is the trained policy, and a run keeps to the pretrained model that it began from."""

import json
import os
import stat
import sys

import numpy as np
import pytest
import safetensors.numpy
import torch
import transformers

import rl
from envs import Suite, Task, ToolEnv
from experiments import export, runs
from models.scratch import scratch_tokenizer
from tests.helpers import tiny
from tests.helpers.checkpoints import write

TEMPLATE = (
    "{{ mood }}{% for m in messages %}<|start|>{{ m.role }}:{{ m.content }}<|stop|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant:{% endif %}"
)
REPLIES = {"one": "<answer>aaaa</answer>", "two": "bbbb"}
"""A stop string ends the first, and the template's own token the second."""


def suite():
    tasks = [Task(question, question) for question in REPLIES]
    return Suite(tasks, tasks, ToolEnv, lambda task, random: [REPLIES[task.id]])


@pytest.fixture
def pretrained(tmp_path):
    """Its template ends a reply with a token that its own files do not declare."""
    folder, tokenizer = write(tmp_path / "base", "llama3"), scratch_tokenizer(("</", "answer"))
    tokenizer.add_special_tokens({"extra_special_tokens": ["<|stop|>"]})
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    own = {"do_sample": True, "top_k": 5, "repetition_penalty": 50.0, "eos_token_id": 1}
    (folder / "generation_config.json").write_text(json.dumps(own))
    return folder


def exported(workdir, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["export", f"--workdir={workdir}", f"--out={workdir.with_name('out')}"])
    export.main()
    return workdir.with_name("out")


@pytest.mark.parametrize("episodes_every", [0, 1])
@pytest.mark.slow
def test_the_folder_alone_generates_our_greedy_turn_and_stops_there(pretrained, tmp_path, monkeypatch, episodes_every):
    keys = {
        "warmup__steps": 80,
        "warmup__learning_rate": 1e-2,
        "warmup__examples": 2,
        "log__episodes_every": episodes_every,
    }
    config = tiny.config(
        suite=suite, steps=0, model__name=str(pretrained), template__variables={"mood": "calm"}, **keys
    )
    trainer, state = runs.train(config, tmp_path / "run")
    before = os.umask(0o022)
    try:
        folder = exported(tmp_path / "run", monkeypatch)
    finally:
        os.umask(before)
    assert {stat.S_IMODE(path.stat().st_mode) for path in folder.iterdir()} == {0o644}

    model, tokenizer = (
        kind.from_pretrained(folder) for kind in (transformers.AutoModelForCausalLM, transformers.AutoTokenizer)
    )
    for episode in trainer.evaluate(state)[1]:
        assert episode.turns[0].reply.text == REPLIES[episode.task.id]
        messages = [{"role": "user", "content": episode.task.question}]
        text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        with torch.no_grad():
            (ids,) = model.generate(**tokenizer(text, return_tensors="pt")).tolist()
        ours, end = episode.segments[0].tokens.tolist(), state.policy.sampler.chat.end_id
        assert ids == (ours if ours[-1] == end else [*ours, end])


def test_adapters_are_never_put_on_another_base(pretrained, tmp_path, monkeypatch):
    config = tiny.config(steps=0, model__name=str(pretrained), model__lora_rank=2)
    runs.train(config, tmp_path / "run")
    (pretrained / "README.md").write_text("Only the weights, the tokenizer and the config count.")
    runs.load(config, tmp_path / "run")
    tensors = safetensors.numpy.load_file(pretrained / "model.safetensors")
    tensors["model.norm.weight"] = tensors["model.norm.weight"] + np.float32(0.5)
    safetensors.numpy.save_file(tensors, pretrained / "model.safetensors")
    for command in (runs.train, runs.load, runs.load_weights, lambda _, workdir: exported(workdir, monkeypatch)):
        with pytest.raises(ValueError, match=r"The weights of model\.name changed"):
            command(config, tmp_path / "run")
    assert rl.load_metrics(tmp_path / "run")


def test_a_run_of_a_hub_model_goes_on_with_the_revision_that_it_began_from(pretrained, tmp_path, monkeypatch):
    (snapshots := tmp_path / "snapshots").mkdir()
    pretrained.rename(snapshots / "first")
    newest = ["first"]
    monkeypatch.setattr(
        "huggingface_hub.snapshot_download", lambda name, revision=None, **_: snapshots / (revision or newest[0])
    )
    config = tiny.config(steps=0, model__name="someone/model", model__lora_rank=2)
    runs.train(config, tmp_path / "run")
    newest[0] = "second"
    assert runs.train(config, tmp_path / "run")[1].policy.files.folder.name == "first"
    assert (exported(tmp_path / "run", monkeypatch) / "model.safetensors").exists()
