"""Every command that takes a path, on a stand-in for a flat bucket. The same command on a disk is the oracle."""

import csv
import importlib
import io
import json
import runpy
import shutil
import sys

import jax
import numpy as np
import pytest

import rl
from envs.search import Index
from envs.suites.gsm8k import gsm8k
from envs.suites.squad import squad
from envs.tasks import load_tasks
from experiments import runs, serve
from models import huggingface
from rl.extensions.reward_model.scorer import load_scorers
from rl.storage.checkpoints import saved_steps
from rl.storage.workdir import episode_files, locate
from tests.helpers import tiny
from tests.helpers.bucket import install

RUN, KEYS = "gs://bucket/run", {"model__layers": 1, "checkpoint__every": 0, "checkpoint__keep": 9}


def train(workdir, **changes):
    return runs.train(tiny.config(**KEYS | changes), workdir)[1]


def weights(state):
    return jax.device_get(state.policy.params)


def rows(workdir):
    return [{key: value for key, value in row.items() if "time/" not in key} for row in rl.load_metrics(workdir)]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """The objects of a run in a bucket, the same run on a disk, and that one's weights."""
    cloud, disk = tmp_path_factory.mktemp("cloud"), tmp_path_factory.mktemp("disk") / "run"
    with pytest.MonkeyPatch.context() as patch:
        objects = install(cloud, patch).file(RUN)
        train(RUN)
    return objects, disk, weights(train(disk))


@pytest.fixture
def disk(trained, bucket, tmp_path):
    """A copy of the run on a disk. `RUN` holds a copy of the one in a bucket."""
    shutil.copytree(trained[0], bucket.file(RUN))
    return shutil.copytree(trained[1], tmp_path / "run")


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs a command in this process, and returns what it printed."""
    (config := tmp_path / "small.py").write_text(
        f"from tests.helpers import tiny\nget_config = lambda: tiny.config(**{KEYS})"
    )
    monkeypatch.setattr(sys, "path", [*sys.path])

    def command(module, *flags, takes_config=True):
        monkeypatch.setattr(sys, "argv", [module, *[f"--config={config}"] * takes_config, *flags])
        capsys.readouterr()
        importlib.import_module(module).main()
        return capsys.readouterr().out

    return command


def test_a_run_in_a_bucket_stores_what_one_on_a_disk_does(disk, bucket):
    on_disk = {str(path.relative_to(disk)) for path in disk.rglob("*") if path.is_file()}
    own_names = "checkpoints/", "tensorboard/", ".lock"
    assert {name for name in on_disk ^ set(bucket.names(RUN)) if not name.startswith(own_names)} == set()
    assert rows(RUN) == rows(disk) and sorted(saved_steps(locate(RUN))) == [0, 2]


def test_a_run_that_was_killed_after_an_unsaved_step_resumes(disk, trained, bucket, command):
    bucket.rm(f"{RUN}/checkpoints/2/commit_success.txt")
    command("experiments.train", f"--workdir={RUN}")
    np.testing.assert_equal(weights(runs.load(tiny.config(**KEYS), RUN)[1]), trained[2])
    assert rows(RUN) == rows(disk) and rows(f"{RUN}/superseded/after-0") == rows(disk)[1:]
    assert sorted(episode_files(f"{RUN}/superseded/after-0", "train").values()) == [1, 2]


def test_a_damaged_checkpoint_is_set_aside(disk, trained, bucket):
    for name in bucket.glob(f"{RUN}/checkpoints/2/arrays/ocdbt.process_0/d/*"):
        bucket.pipe(name, bytes(bucket.size(name)))
    damaged = bucket.names(f"{RUN}/checkpoints/2")
    np.testing.assert_equal(weights(train(RUN)), trained[2])
    (aside,) = bucket.glob(f"{RUN}/checkpoints/damaged-2-*")
    assert bucket.names(aside) == damaged and rows(RUN) == rows(disk)


def test_a_profilers_trace_reaches_the_bucket(disk, bucket):
    train(RUN, steps=3, log__profile_step=3)
    assert bucket.glob(f"{RUN}/tensorboard/plugins/profile/*/*.xplane.pb")


def test_evaluate_stores_its_scores_and_answers(disk, bucket, command):
    printed = json.loads(command("experiments.evaluate", f"--workdir={RUN}", "--step=2"))
    assert printed["eval/reward"] == rows(disk)[-1]["eval/reward"] == rows(f"{RUN}/evaluations/2")[0]["eval/reward"]
    command("experiments.evaluate", f"--workdir={disk}", "--out=gs://bucket/new/answers.csv")
    answers = bucket.cat("gs://bucket/new/answers.csv")
    assert answers == bucket.cat(f"{RUN}/answers-2.csv") and len(list(csv.reader(io.StringIO(answers.decode())))) == 4


def test_export_writes_its_folder_in_the_bucket(disk, bucket, command, tmp_path):
    command("experiments.export", f"--workdir={disk}", f"--out={tmp_path / 'out'}", takes_config=False)
    flags = f"--workdir={RUN}", "--out=gs://bucket/out"
    command("experiments.export", *flags, takes_config=False)
    expected = {path.name: path.read_bytes() for path in (tmp_path / "out").iterdir()}
    assert {name: bucket.cat(f"bucket/out/{name}") for name in bucket.names("bucket/out")} == expected
    with pytest.raises(ValueError, match="not empty"):
        command("experiments.export", *flags, takes_config=False)


def test_report_draws_the_same_page(disk, bucket, command):
    bucket.rm(f"{RUN}/report", recursive=True)
    bucket.rm(f"{RUN}/report.html")
    assert command("experiments.report", f"--workdir={RUN}", takes_config=False) == f"{RUN}/report.html\n"
    assert bucket.cat(f"{RUN}/report/train-2.html") == (disk / "report/train-2.html").read_bytes()
    assert b"report/train-2.html" in bucket.cat(f"{RUN}/report.html")


@pytest.mark.parametrize(
    ("workdir", "page"), [(f"{RUN}/", f"{RUN}-inspect.html"), ("gs://bucket", "gs://bucket/inspect.html")]
)
def test_inspect_writes_its_page_beside_the_run(disk, bucket, command, monkeypatch, workdir, page):
    shutil.copytree(disk, bucket.file("bucket"), dirs_exist_ok=True)
    monkeypatch.setattr(sys, "exit", lambda status: None)
    command("experiments.inspection.command", f"--workdir={workdir}")
    assert b"Question number" in bucket.cat(page)


def test_serve_replies_with_the_runs_weights(disk, trained, command, monkeypatch):
    served, chat = [], serve.chat
    monkeypatch.setattr(serve, "chat", lambda policy, *rest: served.append(policy.weights()) or chat(policy, *rest))
    monkeypatch.setattr(sys, "stdin", io.StringIO("Question number 1\n"))
    assert command("experiments.serve", "--chat", f"--workdir={RUN}").strip()
    np.testing.assert_equal(jax.device_get(served), [trained[2]])


def test_a_run_starts_from_the_weights_of_one_in_a_bucket(disk, trained):
    np.testing.assert_equal(weights(runs.load(tiny.config(**KEYS, model__init=RUN))[1]), trained[2])


@pytest.mark.parametrize("name", ["run", "chats.jsonl"])
def test_the_warm_up_reads_a_run_or_a_file(disk, bucket, name):
    chat = [{"role": "user", "content": "Where?"}, {"role": "assistant", "content": "Lima"}]
    bucket.pipe("bucket/chats.jsonl", line := json.dumps({"messages": chat}).encode())
    disk.with_name("chats.jsonl").write_bytes(line)

    def loss(path):
        trainer, state = runs.load(tiny.config(**KEYS, warmup__steps=1, warmup__path=path))
        return [row["warmup/loss"] for _, row in trainer.warm_up(state)]

    assert loss(f"gs://bucket/{name}") == loss(str(disk.with_name(name))) != []


@pytest.mark.slow
def test_compare_trains_its_arms_from_one_warm_up_and_redraws(bucket, command, tmp_path):
    flags = "--credits=grpo_or,mt_grpo", "--seeds=1", "--config.warmup.steps=1", "--config.steps=1"
    for root in ("gs://bucket/arms", tmp_path):
        command("experiments.compare", f"--workdir={root}", *flags)
    for arm in ("grpo_or", "mt_grpo"):
        assert rows(f"gs://bucket/arms/seed-0/{arm}") == rows(tmp_path / "seed-0" / arm)
    table = bucket.cat("bucket/arms/results.md")
    bucket.rm("bucket/arms/results.md")
    command("experiments.compare", "--workdir=gs://bucket/arms", "--redraw")
    assert bucket.cat("bucket/arms/results.md") == table


@pytest.mark.slow
def test_a_reward_model_trains_resumes_and_loads(bucket, command, tmp_path):
    pairs = ({"prompt": f"Question {n}?", "chosen": "yes" * (1 + n % 3), "rejected": "no"} for n in range(12))
    bucket.pipe("bucket/pairs.jsonl", "\n".join(map(json.dumps, pairs)).encode())
    printed, heads = [], []
    for workdir, steps in (("gs://bucket/scorer", 1), ("gs://bucket/scorer", 2), (tmp_path / "scorer", 2)):
        flags = "--data=gs://bucket/pairs.jsonl", f"--workdir={workdir}", f"--config.steps={steps}"
        printed.append(command("experiments.reward_model", *flags).splitlines()[-1])
    for path in ("gs://bucket/scorer", "gs://bucket/scorer/model", tmp_path / "scorer"):
        bucket.pipe("bucket/scorer/model/notes/readme", b"A folder that is no part of the model.")
        heads.append(load_scorers(tiny.settings(reward_models={"style": path}))["style"].network.params)
    assert printed[0] != printed[1] == printed[2]
    np.testing.assert_equal(jax.device_get(heads[:2]), jax.device_get(heads[2:] * 2))


def test_a_reward_model_that_is_not_in_the_bucket_is_named(bucket):
    with pytest.raises(ValueError, match=r"reward_models\.style: gs://bucket/typo "):
        load_scorers(tiny.settings(reward_models={"style": "gs://bucket/typo"}))


def test_a_pretrained_model_in_a_bucket_is_refused_with_the_way_to_copy_it(bucket):
    with pytest.raises(ValueError, match=r"model\.name=.*gcloud storage cp"):
        huggingface.open_files("gs://bucket/model")


@pytest.mark.parametrize("workdir", ["gs:/bucket/run", "gcs://bucket/run", "GS://bucket/run", "file:///run", "gs://"])
def test_a_misspelt_url_is_refused_and_makes_no_folder(bucket, workdir):
    with pytest.raises(ValueError, match="gs://BUCKET/"):
        train(workdir, steps=0)


def test_tasks_are_read_from_a_bucket(bucket):
    bucket.pipe("bucket/tasks.csv", b"question,answer\nWhere?,Lima\n")
    assert [task.answers for task in load_tasks("gs://bucket/tasks.csv")] == [("Lima",)]
    for split in ("train", "test"):
        bucket.pipe(f"bucket/gsm8k/{split}.jsonl", b'{"question": "1 + 1?", "answer": "<<1+1=2>>2\\n#### 2"}')
    assert gsm8k("gs://bucket/gsm8k").eval[0].answers == ("2",)
    asked = [{"id": str(n), "question": f"Where is {n}?", "answers": [{"text": "Lima"}]} for n in range(20)]
    articles = [{"title": qa["id"], "paragraphs": [{"context": "It is in Lima.", "qas": [qa]}]} for qa in asked]
    bucket.pipe("bucket/squad.json", json.dumps({"data": articles}).encode())
    suite = squad("gs://bucket/squad.json")
    assert len(suite.train) + len(suite.eval) == 20


@pytest.mark.parametrize("use", [Index.open, lambda path: Index.build(["A passage."], path)], ids=["open", "build"])
def test_a_search_index_in_a_bucket_is_refused(bucket, use):
    with pytest.raises(ValueError, match="must be on a local disk"):
        use("gs://bucket/index")


@pytest.mark.parametrize(
    ("module", "flags"),
    [("device_check", ["--out=gs://bucket/out"]), ("studies", ["lags", "--workdir=gs://bucket/out"])],
)
def test_a_command_that_needs_a_disk_refuses_a_bucket(bucket, monkeypatch, capsys, module, flags):
    monkeypatch.setattr(sys, "argv", [module, *flags])
    monkeypatch.setattr("logging.basicConfig", lambda **options: None)
    monkeypatch.setattr("signal.signal", lambda *given: None)
    with pytest.raises(SystemExit) as stop:
        runpy.run_module(f"experiments.{module}", run_name="__main__")
    assert stop.value.code == 2 and "must be on a local disk" in capsys.readouterr().err
