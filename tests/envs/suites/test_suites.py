import functools
import json
import os
import subprocess
import sys
from collections import Counter
from random import Random
from statistics import mean

import pytest

from envs import Reply, Suite, Task, ToolEnv
from envs.rewards import contains
from envs.search import Index
from envs.suites.almanac import almanac
from envs.suites.mixture import mixture
from envs.suites.multihop import multihop
from envs.suites.squad import squad
from envs.suites.triviaqa import triviaqa
from tests.helpers import ROOT
from tests.helpers.episodes import PERU

almanac = functools.cache(almanac)


def play(suite, task, replies):
    env = suite.env(task)
    env.reset()
    steps = [env.step(Reply(reply), str) for reply in replies]
    return [call for step in steps for call in step.calls], env.score("done")


def hit_rate(suite, *queries):
    scripts = ((task, [f"<search>{query(task)}</search>" for query in queries]) for task in suite.train[:200])
    return mean(play(suite, *script)[1].metrics["retrieval_hit"] for script in scripts)


def assert_held_out(test, dev, key):
    assert not set(map(key, test.train)) & set(map(key, test.eval))
    assert not set(map(key, dev.train)) & set(map(key, dev.eval))
    assert set(map(key, dev.train)) | set(map(key, dev.eval)) == set(map(key, test.train))


@pytest.mark.parametrize("hops", [1, 2])
def test_almanac_holds_out_entities_and_its_answers_cannot_be_guessed(hops):
    suite = almanac(hops)
    assert_held_out(suite, almanac(hops, "dev"), lambda task: task.info["entity"])
    assert len(suite.eval) >= 512 and len(suite.train) >= 4000
    assert Counter(task.answers for task in suite.eval).most_common(1)[0][1] < 0.05 * len(suite.eval)
    assert not any(task.answers[0] in task.question.replace("?", "").split() for task in suite.eval)


def test_almanac_needs_the_question_not_just_the_name():
    assert hit_rate(almanac(1), lambda task: task.question) >= 0.95
    assert hit_rate(almanac(1), lambda task: task.info["entity"]) < 0.25


def test_two_hops_take_two_searches_and_never_cross_the_split():
    suite, asks = almanac(2), {task.id: task.question for task in almanac(1).train}

    def second(task):
        return asks[f"{task.info['evidence'][0]}.{task.id.split('.')[2]}"]

    assert hit_rate(suite, lambda task: task.question) < 0.05
    assert hit_rate(suite, lambda task: asks[task.id.rpartition(".")[0]], second) > 0.9
    assert not {name for t in suite.train for name in t.info["evidence"]} & {t.info["entity"] for t in suite.eval}


def test_almanac_is_the_same_in_another_process():
    code = "from envs.suites.almanac import almanac; print(almanac().eval)"
    options = {"cwd": ROOT, "env": {**os.environ, "PYTHONHASHSEED": "7"}, "text": True}
    assert subprocess.check_output([sys.executable, "-c", code], **options).strip() == str(almanac(1).eval)


@pytest.mark.parametrize("hops", [1, 2])
def test_demonstrations_are_well_formed_and_mostly_do_not_search(hops):
    suite, random, searches = almanac(hops), Random(0), []
    for task in suite.train[:200]:
        calls, outcome = play(suite, task, suite.demonstrate(task, random))
        assert outcome.answer and not any(call.error for call in calls)
        assert list(outcome.rewards.values()) == pytest.approx([0.5, 1, 0.2, 0.2])
        searches.append(len(calls))
    assert 113 <= searches.count(0) <= 153 and max(searches) == hops


def test_squad_holds_out_articles_and_search_finds_about_two_thirds(data):
    test, dev = (squad(str(data / "squad/dev-v1.1.json"), split) for split in ("test", "dev"))
    assert_held_out(test, dev, lambda task: task.info["article"])
    assert len({task.info["article"] for task in test.eval[:256]}) == 12
    assert 0.55 < hit_rate(test, lambda task: task.question) < 0.8


@pytest.mark.parametrize(
    ("name", "size"),
    [("hotpotqa/hotpotqa_train", 100), ("hotpotqa/hotpotqa_dev300_with_context", 300), ("musique/musique_train", 100)],
)
def test_multihop_files_load_and_their_evidence_can_be_found(data, name, size):
    suite = multihop(str(data / f"{name}.json"))
    assert (len(suite.train), len(suite.eval)) == (size * 3 // 4, size // 4)
    hits = []
    for task in suite.train[:50]:
        searches = [f"<search>{piece}</search>" for piece in task.info["evidence"] or task.answers]
        hits.append(play(suite, task, searches)[1].metrics["retrieval_hit"])
    assert mean(hits) > 0.6


def test_hotpotqa_loads_the_same_from_pairs_and_from_columns(tmp_path):
    pairs = {"context": [["A", ["One.", " Two."]], ["B", ["Three."]]], "supporting_facts": [["A", 1]]}
    columns = {"context": {"title": ["A", "B"], "sentences": [["One.", " Two."], ["Three."]]}}
    for layout in (pairs, {**columns, "supporting_facts": {"title": ["A"], "sent_id": [1]}}):
        (tmp_path / "h.json").write_text(json.dumps([{"question": q, "answer": "x", **layout} for q in "abcd"]))
        assert multihop(str(tmp_path / "h.json")).eval[0].info == {"evidence": ["A. One. Two."]}


def test_triviaqa_plays_in_the_papers_format(data, tmp_path):
    Index.build(["Gagarin was the first man in space."], tmp_path)
    suite = triviaqa(str(data / "triviaqa/triviaqa_test.jsonl"), str(tmp_path))
    assert (len(suite.train), len(suite.eval)) == (750, 250)
    task = Task("t", "Who was the first man in space?", ("Gagarin",))
    assert "wiki_search" in suite.env(task).reset().messages[0]["content"]
    calls, outcome = play(suite, task, suite.demonstrate(task, Random(1)))
    assert [call.error for call in calls] == [None] and outcome.rewards["well_formed"] == pytest.approx(0.2)


def test_triviaqa_reads_the_official_layout(tmp_path):
    Index.build(["text"], tmp_path / "index")
    rows = [{"Question": question, "Answer": {"Aliases": ["a", "b"]}} for question in "wxyz"]
    (tmp_path / "t.json").write_text(json.dumps({"Data": rows}))
    assert triviaqa(str(tmp_path / "t.json"), str(tmp_path / "index")).eval[0].answers == ("a", "b")


def test_wrong_options_and_files_name_the_key(tmp_path):
    (tmp_path / "x.json").write_text('[{"question": "q"}]')
    for make in (squad, multihop):
        with pytest.raises(ValueError, match=r"x\.json.*data\.path"):
            make(str(tmp_path / "x.json"))
    with pytest.raises(ValueError, match=r"data\.split.*'test' or 'dev'"):
        almanac(split="valid")
    with pytest.raises(ValueError, match=r"data\.hops"):
        almanac(3)


def tiny(name, size):
    tasks = [Task(str(n), "Q") for n in range(size)]
    return Suite(tasks, tasks[:2], lambda task: ToolEnv(task, system=f"{name} {task.id}"))


def test_a_mixture_follows_its_weights_and_keeps_every_task():
    mixed = mixture({"big": (tiny("big", 900), 1), "small": (tiny("small", 7), 3), "probe": (tiny("probe", 5), 0)})
    assert Counter(task.info["suite"] for task in mixed.train) == {"big": 900, "small": 2700}
    assert len({task.id for task in mixed.train}) == 907
    assert [task.info["suite"] for task in mixed.eval] == ["big", "small", "probe"] * 2
    assert mixed.demonstrate is None


def test_a_mixture_sends_each_task_to_its_own_suite():
    mixed = mixture({"inner": (mixture({"a": (tiny("a", 3), 1)}), 1), "almanac": (almanac(1), 1)})
    assert mixed.env(mixed.eval[0]).reset().unguided().messages[0]["content"] == "a 0"
    assert mixed.demonstrate(mixed.eval[0], Random(0)) == ()
    assert mixed.demonstrate(mixed.eval[1], Random(0)) == almanac(1).demonstrate(almanac(1).eval[0], Random(0))


@pytest.mark.parametrize("weights", [(0, 0), (1, -1), (1, float("nan")), (1, 1e-12)])
def test_impossible_weights_are_refused(weights):
    with pytest.raises(ValueError, match="weight"):
        mixture({name: (tiny(name, 3), weight) for name, weight in zip("ab", weights, strict=True)})


def test_squads_answers_are_in_their_paragraphs_and_its_sentences_are_whole(data):
    articles = json.loads((data / "squad/dev-v1.1.json").read_bytes())["data"]
    pairs = [(p["context"], qa) for article in articles for p in article["paragraphs"] for qa in p["qas"]]
    suite = squad(str(data / "squad/dev-v1.1.json"))
    answers = {task.id: task.answers for task in (*suite.train, *suite.eval)}
    missed = [answers[qa["id"]] for text, qa in pairs if qa["id"] in answers and not contains(text, answers[qa["id"]])]
    assert missed == [("four",)]  # Its paragraph says "fourth".
    step = suite.env(PERU).step(Reply("<search>Edward H. White Roger Chaffee</search>"), str)
    assert not step.calls[0].result.endswith((" H.", " B.")) and not step.calls[0].result.startswith("White")
