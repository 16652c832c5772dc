import argparse
import functools
import json
import pkgutil
import sys

import pytest

from experiments import cli, configs, runs
from experiments.config import load_config, to_settings
from experiments.resuming.stored_config import differences, to_json
from rl.credit import gdpo, mt_grpo
from tests.helpers import tiny


def parse(*words):
    return cli.parse(argparse.ArgumentParser(), ["--config=smoke", *words])[1]


@pytest.mark.parametrize("name", [module.name for module in pkgutil.iter_modules(configs.__path__)])
def test_each_shipped_config_is_valid_and_equals_its_stored_form(name):
    stored = json.loads(json.dumps(to_json(to_settings(load_config(name)))))
    assert differences(stored, to_settings(load_config(name))) == {}


def test_flags_are_read_as_people_type_them():
    words = "--config.steps 7 --config.loss.kl=1e-2 --config.model.remat --config.sampling.deterministic=false"
    settings = to_settings(
        parse(*words.split(), "--config.data.path=2024", "--config.credit=rloo", "--config.sampling.rows=9")
    )
    assert (settings.steps, settings.loss.kl, settings.model.remat, settings.sampling.deterministic) == (
        7,
        0.01,
        True,
        False,
    )
    assert (settings.data["path"], settings.credit, settings.sampling.rows) == ("2024", "rloo", 9)


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("stepz=3", "stepz is not a config key. Did you mean steps"),
        ("optimiser.clip=1", "Did you mean optimizer"),
        ("steps=-1", "steps=-1 is not valid"),
        ("steps=many", "expected int"),
        ("steps.x=1", "has no keys of its own"),
        ("model=big", "it is a section"),
        ("batch.group=1", "batch.group=1 leaves this credit no other episode"),
        ("sampling.temperature=0", "sampling.temperature"),
        ("sampling.top_p=0.9", "biases the gradient"),
        ("sampling.max_context=0", "sampling.max_context=0"),
        ("loss.kind=ppo", "one of clip, cispo, gspo"),
        ("credit=grpo", "mt_grpo"),
        ("credit=fork_values", "forks.values"),
        ("credit=tree_mt_grpo", "forks.tree"),
        ("annotate=(1,)", "annotate=.* is not valid"),
        ("seed=99999999999", "seed=99999999999"),
        ("data.nonsense=1", "takes .*hops"),
        ("model.name=/no/such/folder", "neither a folder nor"),
        ("mesh.fsdp=5", "mesh.fsdp=5"),
    ],
)
def test_a_mistake_is_named_before_any_training(tmp_path, flag, message):
    with pytest.raises(ValueError, match=message) as caught:
        runs.train(parse(f"--config.{flag}"), tmp_path)
    assert len(str(caught.value).splitlines()) <= 2
    assert not (tmp_path / "metrics.jsonl").exists()


def test_a_broken_or_unknown_config_file_is_named(tmp_path):
    (tmp_path / "mine.py").write_text("def get_config():\n    return missing\n")
    with pytest.raises(ValueError, match=r"mine\.py, line 2: NameError"):
        load_config(str(tmp_path / "mine.py"))
    with pytest.raises(ValueError, match="one of almanac"):
        load_config("almanack")


def scaled(factor):
    return lambda group: factor * group.logp


def around(inner):
    def credit(group):
        return inner and credit

    return credit


class Scaled:
    def __init__(self, factor):
        self.factor = factor

    def __call__(self, group):
        return self.factor * group.logp


@pytest.mark.parametrize(
    "make",
    [
        *(mt_grpo, scaled, Scaled, lambda x: gdpo({"a": x}), lambda x: functools.partial(scaled, x)),
        *(lambda x: around(f"secret {x}"), lambda x: around(scaled(x)), lambda x: lambda group, by=x: by),
    ],
)
def test_a_callables_arguments_are_part_of_the_stored_config(make):
    stored = json.loads(json.dumps(to_json(tiny.settings(credit=make(0.5)))))
    assert "secret" not in str(stored)
    assert differences(stored, tiny.settings(credit=make(0.5), steps=9, mesh__fsdp=2)) == {}
    assert list(differences(stored, tiny.settings(credit=make(0.9)))) == ["credit"]


def test_a_config_imports_the_module_beside_it(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.path", [*sys.path])
    (tmp_path / "beside_my_config.py").write_text("from experiments.configs.smoke import get_config")
    (tmp_path / "mine.py").write_text("from beside_my_config import get_config")
    assert load_config(str(tmp_path / "mine.py")).steps == 3
