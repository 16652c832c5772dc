import json
from random import Random

import pytest

from envs.maths import calculator
from envs.protocol import Reply
from envs.suites.gsm8k import gsm8k

ROWS = [
    {
        "question": "3 crates hold 400 each; 200 break. Left?",
        "answer": "<<3=3>> <<3*400=1200>> <<1200-200=1000>>\n#### 1,000",
    },
    {"question": "Double 1 five times.", "answer": "<<1*2=2>> <<2*2=4>> <<4*2=8>> <<8*2=16>> <<16*2=32>>\n#### 32"},
]


def write(folder, rows):
    for split in ("train", "test"):
        (folder / f"{split}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return str(folder)


@pytest.fixture
def suite(tmp_path):
    return gsm8k(write(tmp_path, ROWS))


def play(suite, task, replies):
    env = suite.env(task)
    assert "1200" not in str(env.reset())
    return [env.step(Reply(reply), str).rewards["useful_call"] for reply in replies], env.fork().score("done")


def test_a_demonstration_earns_every_reward(suite):
    replies = suite.demonstrate(suite.train[0], Random(0))
    assert replies == ["<calculator>3*400</calculator>", "<calculator>1200-200</calculator>", "<answer>1000</answer>"]
    paid, outcome = play(suite, suite.train[0], replies)
    assert (paid, outcome.rewards) == ([0.25, 0.25, 0], {"exact_match": 1, "unanswered": 0})
    assert outcome.metrics["exact_match"] == outcome.metrics["tool_use"] == 1


def test_echoes_repeats_errors_and_stray_sums_earn_nothing(suite):
    calls = ["1200", "1200*1", "3+400", "1200x", "400*3", "400+400+400"]
    paid, outcome = play(suite, suite.train[0], [f"<calculator>{call}</calculator>" for call in calls])
    assert (paid, outcome.rewards) == ([0, 0, 0, 0, 0.25, 0], {"exact_match": 0, "unanswered": -0.1})


@pytest.mark.parametrize(
    ("answer", "right"), [("$1,000", 1), ("1000.0", 1), ("10.00", 0), ("-1000", 0), ("1000 or 9", 0)]
)
def test_answers_compare_as_numbers(suite, answer, right):
    assert play(suite, suite.eval[0], [f"<answer>{answer}</answer>"])[1].metrics["exact_match"] == right


def test_a_long_solution_is_folded_into_four_calls(suite):
    replies = suite.demonstrate(suite.train[1], Random(0))
    assert len(replies) == 5 and replies[0] == "<calculator>(1*2)*(1*2)</calculator>"


def test_the_dev_split_is_taken_out_of_training(tmp_path):
    suite = gsm8k(write(tmp_path, ROWS), "dev")
    assert [[task.id for task in part] for part in (suite.train, suite.eval)] == [["train:2"], ["train:1"]]


def test_another_format_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"train:1 .*####"):
        gsm8k(write(tmp_path, [{"question": "1 + 1?", "answer": "2"}]))


def test_the_real_files_load_and_every_demonstration_computes_its_steps(data):
    suite = gsm8k(str(data / "gsm8k"))
    assert (len(suite.train), len(suite.eval)) == (7473, 1319)
    reached = 0
    for task in suite.train:
        calls = suite.demonstrate(task, Random(0))[:-1]
        results = [calculator(call.removeprefix("<calculator>").removesuffix("</calculator>")) for call in calls]
        assert list(map(float, results)) == pytest.approx([float(result) for _, result in task.info["steps"][-4:]])
        reached += results[-1:] == list(task.answers)
    print(f"The last call gives the answer in {reached} of {len(suite.train)}.")
    assert reached > 0.9 * len(suite.train)
