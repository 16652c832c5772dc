import importlib.util
import json
import socket
import sys

import pytest
import tensorflow_datasets as tfds

from envs import wikipedia
from envs.search import Index
from envs.suites.squad import squad
from envs.suites.triviaqa import triviaqa
from envs.tasks import tfds_tasks

TEXT = tfds.features.Text()


@pytest.fixture(autouse=True)
def store(tmp_path, monkeypatch):
    """Prepares data sets under the names of the real ones, with TensorFlow absent and the network refused."""
    assert importlib.util.find_spec("tensorflow") is None
    monkeypatch.setattr(tfds.core.constants, "DATA_DIR", str(tmp_path))  # TFDS_DATA_DIR is only read at import.

    def refuse(*args, **kwargs):
        raise OSError("No downloads in a test.")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    for name in ("download", "download_and_extract"):
        monkeypatch.setattr(tfds.download.DownloadManager, name, refuse)

    def store(name, config, version, features, **splits):
        with tfds.core.registered.skip_registration():

            class Builder(tfds.core.GeneratorBasedBuilder):
                VERSION = tfds.core.Version(version)
                BUILDER_CONFIGS = (tfds.core.BuilderConfig(name=config),) if config else ()

                def _info(self):
                    return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))

                def _split_generators(self, manager):
                    return {split: self._generate_examples(rows) for split, rows in splits.items()}

                def _generate_examples(self, rows):
                    yield from enumerate(rows)

        Builder.name = name
        offline = tfds.download.DownloadConfig(try_download_gcs=False)
        Builder(data_dir=tmp_path, file_format="array_record").download_and_prepare(download_config=offline)

    return store


def test_a_prepared_data_set_gives_tasks(store, tmp_path):
    rows = [{"problem": "首都?", "answer": ["東京", "Tokyo"]}]
    store("quiz", None, "1.0.0", {"problem": TEXT, "answer": tfds.features.Sequence(TEXT)}, train=rows)
    (task,) = tfds_tasks("quiz", "train", data_dir=str(tmp_path), question="problem")
    assert (task.id, task.question, task.answers) == ("train:1", "首都?", ("東京", "Tokyo"))


@pytest.mark.parametrize(("name", "message"), [("sqaud", "Did you mean.*squad"), ("hub:squad", "community")])
def test_an_unknown_name_is_refused(name, message):
    with pytest.raises(ValueError, match=message):
        tfds_tasks(name, "train")


def test_squad_is_the_same_from_tfds_and_from_a_file(store, tmp_path):
    qas = [
        {"id": str(n), "question": f"Who is {n}?", "answers": [{"text": f"P{n}", "answer_start": 0}]} for n in range(8)
    ]
    articles = [{"title": qa["id"], "paragraphs": [{"context": f"P{qa['id']} is.", "qas": [qa]}]} for qa in qas]
    (tmp_path / "squad.json").write_text(json.dumps({"data": articles}))
    rows = [{**qa, "title": qa["id"], "context": f"P{qa['id']} is."} for qa in qas]
    store("squad", "v1.1", "3.0.0", dict(tfds.builder("squad/v1.1").info.features.items()), validation=rows)
    ours, theirs = squad(str(tmp_path / "squad.json")), squad()
    assert (theirs.train, theirs.eval, len(theirs.eval)) == (ours.train, ours.eval, 2)


def test_the_papers_setting_comes_from_tfds(store, tmp_path, monkeypatch):
    store("wikipedia", "20230601.en", "1.0.0", {"title": TEXT, "text": TEXT}, train=[{"title": "Peru", "text": "Lima"}])
    monkeypatch.setattr(sys, "argv", ["wikipedia", f"--out={tmp_path}/index"])
    wikipedia.main()
    assert Index.open(tmp_path / "index").search("peru") == ["Peru. Lima"]

    features = dict(tfds.builder("trivia_qa/rc.nocontext").info.features.items())
    answer = {**dict.fromkeys(features["answer"].keys(), ""), "aliases": ["Lima"], "normalized_aliases": ["lima"]}
    blank = {"question_id": "", "question_source": "", "entity_pages": [], "search_results": []}
    rows = [{"question": f"Q{n}?", "answer": answer, **blank} for n in range(6)]
    store("trivia_qa", "rc.nocontext", "1.1.0", features, train=rows[:5] * 2, validation=rows[4:])
    test, dev = (triviaqa(index=str(tmp_path / "index"), split=split) for split in ("test", "dev"))
    assert sorted(task.question for task in test.train) == ["Q0?", "Q1?", "Q2?", "Q3?"]
    assert sorted(task.question for task in test.eval) == ["Q4?", "Q5?"]
    assert {task.id for task in (*dev.train, *dev.eval)} <= {task.id for task in test.train}


def test_a_failed_download_points_to_a_local_file():
    with pytest.raises(OSError, match=r"squad.*data\.path"):
        squad()
