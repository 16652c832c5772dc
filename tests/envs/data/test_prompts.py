"""Task files whose prompts are chats."""

import csv
import json

import pyarrow
import pyarrow.parquet
import pytest

from envs import ToolEnv
from envs.tasks import load_tasks

PROMPT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": 'Capital of "Peru"?'}]


@pytest.mark.parametrize("form", ["jsonl", "parquet", "json cell", "python cell", "numpy cell", "parts"])
def test_a_prompt_may_be_a_list_of_messages(tmp_path, form):
    row = {"prompt": PROMPT, "reward_model": {"ground_truth": "Lima"}}
    if form == "parts":
        row["prompt"] = [
            {"Role": m["role"].title(), "content": [{"type": "text", "text": m["content"]}]} for m in PROMPT
        ]
    if form == "parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), path := tmp_path / "tasks.parquet")
    elif form.endswith("cell"):
        spell = {"json": json.dumps, "python": repr, "numpy": lambda v: repr(v).replace("}, {", "}\n {")}[form[:-5]]
        with (path := tmp_path / "tasks.csv").open("w") as file:
            csv.writer(file).writerows([row, map(spell, row.values())])
    else:
        (path := tmp_path / "tasks.jsonl").write_text(json.dumps(row))
    (task,) = load_tasks(path, "prompt", "reward_model.ground_truth")
    assert (task.question, task.answers) == (PROMPT[1]["content"], ("Lima",))
    assert ToolEnv(task).reset().unguided().messages == PROMPT


def test_earlier_turns_of_a_prompt_come_after_both_system_messages():
    examples = [{"role": "user", "content": "Of Norway?"}, {"role": "assistant", "content": "Oslo"}]
    (task,) = load_tasks([{"question": [PROMPT[0], *examples, PROMPT[1]]}], answers=None)
    system = {"role": "system", "content": "Search.\n\nBe brief."}
    assert ToolEnv(task, system="Search.").reset().unguided().messages == [system, *examples, PROMPT[1]]


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ([*PROMPT, {"role": "assistant", "content": "Lima"}], "ends with a message of the assistant"),
        ([{"role": "user", "content": [{"type": "image"}]}], "Only text"),
        ([{"role": "narrator", "content": "?"}], "the role 'narrator'"),
        (json.dumps(PROMPT)[:-9], "not valid JSON"),
    ],
)
def test_a_chat_that_is_no_prompt_is_refused_with_its_cause(prompt, message):
    with pytest.raises(ValueError, match=f"row 1.*{message}"):
        load_tasks([{"question": prompt}], answers=None)
