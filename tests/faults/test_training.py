"""Ways in which training could go wrong in silence."""

import dataclasses
import functools
import json
import math
from pathlib import Path

import jax
import numpy as np
import pytest

import rl
from envs import Call, Outcome, Qwen, Reply, Suite, Task, ToolEnv, Transcript, Turn
from envs.rewards import contains, evidence_found, tool_ran
from envs.search import Index
from envs.suites.gsm8k import gsm8k
from envs.suites.lookup import lookup
from envs.suites.retrieval import search_suite
from envs.suites.squad import squad
from envs.suites.triviaqa import triviaqa
from experiments import runs
from experiments.config import to_settings
from experiments.stored_config import to_json
from models.scratch import scratch_tokenizer
from rl.run.metrics import pass_at_k, summarise
from rl.stages.success import with_success
from rl.update.losses import PolicyLoss
from sampling.chat.tokens import Chat
from sampling.playing.rollout import demonstrate
from sampling.settings import Request, Sampling
from tests import tiny
from tests.rl.test_groups import episode

FIXTURES = Path(__file__).parents[1] / "fixtures"
PERU = Task("peru", "What is the capital of Peru?", ("Lima",))
PASSAGES = ["Lima is the capital of Peru.", "Oslo lies on a fjord."]
ONE_LAYER = {"model__layers": 1}


def played(env, task, replies, **limits):
    limits = {"max_turns": 2, "max_turn_tokens": 300, "max_result_tokens": 64, "max_context": 2000, **limits}
    return demonstrate(Request(env, task), replies, Chat(scratch_tokenizer(()), ()), Sampling(**limits))


@pytest.fixture(params=["search", "triviaqa", "gsm8k", "lookup"])
def shipped(request, tmp_path):
    """A suite's environment and a task, with a useless call, a useful one and a wrong answer."""
    wrong = "<answer>0</answer>"
    if request.param == "search":
        suite = search_suite([PERU], [], Index.build(PASSAGES).tool())
        return suite.env, PERU, "<search>fjord</search>", "<search>Peru</search>", wrong
    if request.param == "triviaqa":
        Index.build(PASSAGES, tmp_path / "index")
        (path := tmp_path / "q.csv").write_text("question,answers\n" + "".join(f"Q{n}?,Lima\n" for n in range(8)))
        call = '<reasoning>So.</reasoning><tool>{"name": "wiki_search", "args": {"query": "%s"}}</tool>'
        env = triviaqa(str(path), str(tmp_path / "index")).env
        return env, PERU, call % "fjord", call % "Peru", f"<reasoning>So.</reasoning>{wrong}"
    if request.param == "gsm8k":
        for split in ("train", "test"):
            (tmp_path / f"{split}.jsonl").write_text(json.dumps({"question": "6 x 7?", "answer": "<<6*7=42>> #### 42"}))
        suite = gsm8k(str(tmp_path))
        return suite.env, suite.train[0], "<calculator>1+1</calculator>", "<calculator>6*7</calculator>", wrong
    suite = lookup()
    return suite.env, suite.train[0], "<look>blue0</look>", f"<look>{suite.train[0].info['start']}</look>", wrong


def test_an_unread_call_earns_nothing_and_never_answering_ranks_below_a_wrong_answer(shipped):
    env, task, useless, useful, wrong = shipped
    assert played(env, task, [useful, wrong]).reward() > played(env, task, [useless, wrong]).reward()
    unread = played(env, task, [useless, useful])
    assert unread.end == "turns" and max(unread.turns[-1].rewards.values()) <= 0
    for never in (unread, played(env, task, [useless, "I wonder."])):
        assert never.reward() < played(env, task, [useless, wrong]).reward()


def test_a_call_whose_result_does_not_fit_the_context_earns_nothing(shipped):
    env, task, _, useful, _ = shipped
    room = len(played(env, task, [useful], max_turns=1).segments[0].tokens) + 2
    cramped = played(env, task, [useful], max_context=room)
    assert cramped.end == "context" and max(cramped.turns[0].rewards.values()) <= 0


def test_a_users_own_environment_pays_a_last_call_only_if_told_to():
    envs = (tiny.tool_env(turn_rewards={"ran": tool_ran}, **own) for own in ({}, {"pay_unread": True}))
    assert [played(env, PERU, ["<echo>a</echo>"], max_turns=1).reward() for env in envs] == [0, 1]


@pytest.mark.slow
def test_kl_pulls_towards_the_warmed_up_policy_with_lora_too(tmp_path):
    runs.train(tiny.config(**ONE_LAYER, steps=1, warmup__steps=4, loss__kl=0.1, model__lora_rank=2), tmp_path)
    (row,) = (row for row in rl.load_metrics(tmp_path) if "kl" in row)
    assert row["kl"] < 1e-9


@pytest.mark.slow
def test_a_warm_up_leaves_no_extra_copy_of_the_weights():
    def copies(steps):
        trainer, first = runs.load(tiny.config(**ONE_LAYER, model__width=24, warmup__steps=steps, loss__kl=0.1))
        states = [first, *(state for state, _ in trainer.warm_up(first))]
        count = sum(array.shape == first.policy.params["embed_tokens"].shape for array in jax.live_arrays())
        for array in jax.tree.leaves([(s.policy.params, s.optimizer, s.reference) for s in states]):
            array.delete()
        return count

    assert copies(2) == copies(0) == 4


@pytest.mark.parametrize(
    ("kind", "given", "clips"),
    [("clip", {}, (0.2, 0.2)), ("gspo", {}, (3e-4, 4e-4)), ("gspo", {"loss__clip_low": 0.2}, (0.2, 4e-4))],
)
def test_each_loss_has_its_own_clip(kind, given, clips):
    loss = tiny.settings(loss__kind=kind, **given).loss
    assert loss.clips == clips
    assert 1 + tiny.settings(loss__kind="cispo").loss.clips[1] == 5


def test_the_clip_that_is_used_is_the_one_that_is_stored_and_survives_json():
    config = tiny.config(loss__kind="gspo")
    config.loss.update(json.loads(config.loss.to_json()))
    stored = to_json(to_settings(config))["loss"]
    assert (config.loss.clip_low, stored["clip_low"], PolicyLoss.of(to_settings(config).loss).low) == (
        None,
        3e-4,
        1 - 3e-4,
    )


def test_step_0_can_be_sampled():
    trainer, state = runs.load(tiny.config())
    assert len(trainer.sample(state.policy, 0)) == 8


@pytest.mark.parametrize("missing", [None, math.nan])
def test_a_metric_is_a_mean_over_the_episodes_that_have_it(missing):
    class Measuring(tiny.Chatter):
        def score(self, end):
            return Outcome({"r": 1}, {"m": 1 if self.task is PERU else missing})

    row = summarise([played(Measuring, task, ["a", "b"]) for task in (PERU, tiny.TASKS[0])])
    assert (row["m"], row["scored/m"], row["faults/invalid"]) == (1, 0.5, 0)


def test_a_suite_of_a_mix_does_not_dilute_what_only_another_has():
    def of(suite, sample, **fields):
        return episode(ord(suite), sample, 1, task=Task("id", "?", info={"suite": suite}), **fields)

    with_it = [of("a", n, metrics={"exact_match": 1}, rewards={"own": 2}) for n in range(2)]
    without = [of("b", 0), of("b", 1, end="error", error="Broken.", fault="policy")]
    row = summarise(with_it + without)
    assert (row["exact_match"], row["scored/exact_match"], row["rewards/own"]) == (1, 0.5, 2)
    assert pass_at_k(with_success(with_it + without, "exact_match"))["pass@1"] == 1
    assert summarise([*with_it, of("a", 2, end="error", error="Broken.")])["exact_match"] == 2 / 3


def broken(text: str) -> str:
    """Fails."""
    return {}["the missing key"]


def calling(tool, reply):
    return lambda: Suite(tiny.TASKS, (), tiny.tool_env(tool), lambda task, random: [reply, "<answer>a</answer>"])


@pytest.mark.parametrize(
    ("reply", "message"),
    [("<broken>a</broken>", r"(?s)raised.*in broken.*missing key"), ("<brokn>a</brokn>", "unknown")],
)
def test_a_demonstration_whose_call_fails_is_an_error(tmp_path, reply, message):
    with pytest.raises(ValueError, match=message):
        runs.train(tiny.config(**ONE_LAYER, suite=calling(broken, reply), warmup__steps=1, steps=0), tmp_path)


def test_a_demonstration_in_which_a_sound_tool_fails_is_not_trained_on(caplog):
    from rl.warmup.demonstrations import play_demonstrations

    def echo(text: str) -> float:
        return 1 / int(text)

    suite = Suite(tiny.TASKS, (), tiny.tool_env(echo), lambda task, random: [f"<echo>{task.id[-1]}</echo>"])
    kept = play_demonstrations(suite, tiny.TASKS, None, Chat(scratch_tokenizer(()), ()), Sampling())
    assert [episode.task for episode in kept] == tiny.TASKS[1:] and "['qa:0'] are left out" in caplog.text


@pytest.mark.slow
def test_a_run_whose_tool_nearly_always_raises_says_so_with_a_traceback(tmp_path, caplog, capsys):
    class AlwaysCalls(ToolEnv):
        def step(self, reply, clip):
            return super().step(Reply("<broken>a</broken>"), clip)

    suite = Suite(tiny.TASKS, (), functools.partial(AlwaysCalls, tools=[broken]))
    runs.train(tiny.config(**ONE_LAYER, suite=lambda: suite), tmp_path)
    assert caplog.text.count("nearly always fails") == 1 and 'return {}["the missing key"]' in caplog.text
    assert "calls failed" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("result", "answer"),
    [
        *[("Paris/France", "Paris"), ("1914-1918", "1914"), ("Smith's book", "Smith"), ("Lima.[3]", "Lima")],
        *[('{"city":"Lima"}', "Lima"), ("<td>Lima</td>", "Lima"), ("Lima\u2014a city", "Lima"), ("\u00a3500", "500")],
        *[("the U.S. Army", "US Army"), ("New-York", "New York"), ("1,000 men", "1000"), ("Lima\u00b3", "Lima")],
        ("[1914,1918]", "1914"),
        (json.dumps({"text": "Towns:\nBogot\u00e1"}), "Bogot\u00e1"),
    ],
)
def test_punctuation_hides_no_evidence(result, answer):
    turn = Turn(Reply(""), (Call("search", {}, result),))
    assert evidence_found(Transcript(Task("id", "?", (answer,)), (turn,))) == 1


@pytest.mark.parametrize(
    ("text", "answer"), [("3.5", "5"), ("1,000", "1"), ("Limassol", "Lima"), ("I don't", "Don"), ("I'm", "A&M")]
)
def test_part_of_a_word_or_of_a_number_is_no_evidence(text, answer):
    assert not contains(text, [answer])


def test_squads_answers_are_in_their_paragraphs_and_its_sentences_are_whole(data):
    articles = json.loads((data / "squad/dev-v1.1.json").read_bytes())["data"]
    pairs = [(p["context"], qa) for article in articles for p in article["paragraphs"] for qa in p["qas"]]
    suite = squad(str(data / "squad/dev-v1.1.json"))
    answers = {task.id: task.answers for task in (*suite.train, *suite.eval)}
    missed = [answers[qa["id"]] for text, qa in pairs if qa["id"] in answers and not contains(text, answers[qa["id"]])]
    assert missed == [("four",)]  # Its paragraph says "fourth".
    step = suite.env(PERU).step(Reply("<search>Edward H. White Roger Chaffee</search>"), str)
    assert not step.calls[0].result.endswith((" H.", " B.")) and not step.calls[0].result.startswith("White")


def test_tools_that_a_template_ignores_are_shown_whatever_the_prompt_says():
    def search(query: str) -> str:
        return query

    env = functools.partial(ToolEnv, tools=[search], format=Qwen(), system="You are a research assistant.")
    assert '"name": "search"' in "".join(played(env, PERU, ["Lima"], max_context=512).segments[0].text)


@pytest.mark.slow
def test_no_name_of_a_metric_changes_what_a_row_is(tmp_path):
    names = ["eval_score", "eval/reward", "warmup/step", "loss", "step", "format", "nonfinite"]

    class Naming(tiny.Chatter):
        def score(self, end):
            return dataclasses.replace(super().score(end), metrics=dict.fromkeys(names, 7))

    runs.train(tiny.config(**ONE_LAYER, suite=lambda: Suite(tiny.TASKS, tiny.TASKS, Naming), steps=1), tmp_path)
    before, step, after = rl.load_metrics(tmp_path)
    assert (before["step"], step["step"], after["step"], after["eval/eval_score"]) == (0, 1, 1, 7)
    assert [step["eval_score"], *(step[f"metrics/{name}"] for name in names[1:])] == [7] * 7
    assert np.isfinite(step["loss"]) and step["loss"] != 7
