"""Real tokenizers, templates and task files."""

import csv
import datetime
import functools
import json

import pyarrow
import pyarrow.parquet
import pytest
import tokenizers
import transformers
from tokenizers import decoders, normalizers, pre_tokenizers

from envs import Task, ToolEnv
from envs.search import Index
from envs.tasks import load_tasks
from experiments import runs
from experiments.config import load_config, to_settings
from sampling.chat.tokens import Chat
from sampling.playing.rollout import demonstrate
from sampling.settings import Request, Sampling, Template
from tests import tiny
from tests.sampling.chat.test_tokens import chat

TEMPLATE = (
    "{{ opening }}{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)


def sentencepiece(style, opening):
    """A tokenizer with each of the ways in which SentencePiece models are converted."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    if style == "prepend":
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.Fuse(), decoders.Strip(" ", 1, 0)])
    else:
        scheme = "first" if style == "swallowing" else style
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
        backend.decoder = decoders.Metaspace(prepend_scheme=scheme, split=False)
    alphabet = [chr(code) for code in (10, *range(33, 127))]
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=110, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator(["go on now"] * 9, trainer)
    markers = [tokenizers.AddedToken(m, normalized=False, rstrip=style == "swallowing") for m in ("<s>", "</s>")]
    backend.add_special_tokens(markers)
    return transformers.TokenizersBackend(
        tokenizer_object=backend, chat_template=TEMPLATE.replace("{{ opening }}", opening)
    )


@pytest.mark.parametrize("opening", ["", "Chat:"])
@pytest.mark.parametrize("style", ["first", "always", "prepend", "swallowing"])
def test_a_tokenizer_that_marks_first_words_gives_the_ids_and_the_text_of_the_whole_chat(style, opening):
    tokenizer = sentencepiece(style, opening)
    replies, env = ["<echo>go on now</echo>", "go on now"], functools.partial(ToolEnv, tools=[tiny.echo], max_calls=2)
    episode = demonstrate(
        Request(env, Task("id", "go on now")), replies, Chat(tokenizer, (), Template(guide=False)), Sampling()
    )
    contents = "go on now", replies[0], "<result>go on now</result>", replies[1]
    messages = [{"role": ("user", "assistant")[n % 2], "content": content} for n, content in enumerate(contents)]
    text = tokenizer.apply_chat_template(messages, tokenize=False).removesuffix("\n")
    assert episode.segments[0].tokens.tolist() == tokenizer.encode(text)
    assert "".join(episode.segments[0].text) == (text.replace("</s>\n", "</s>") if style == "swallowing" else text)
    assert [turn.reply.text for turn in episode.turns] == replies


@pytest.mark.parametrize("family", ["qwen2_5", "llama3_1"])
@pytest.mark.parametrize("content", [{"content": None}, {}])
def test_a_tool_call_without_content_renders_as_the_template_alone_does(family, content):
    def messages(argument):
        calls = [{"type": "function", "function": {"name": "add", "arguments": {"a": argument}}}]
        asking = {"role": "assistant", "tool_calls": calls, **content}
        return [{"role": "user", "content": "?"}, asking, {"role": "tool", "content": "7"}]

    glue = chat(family)
    assert (
        tiny.opened(glue, messages(2))
        == glue.tokenizer.apply_chat_template(messages(2), add_generation_prompt=True)["input_ids"]
    )
    marked = tiny.opened(glue, messages(glue.decode([glue.end_id])))
    assert marked.count(glue.end_id) == tiny.opened(glue, messages(2)).count(glue.end_id)


def rendered(family, *overrides):
    template = to_settings(load_config("base", overrides)).template
    glue = Chat(chat(family).tokenizer, (), template)
    return glue.decode(tiny.opened(glue, [{"role": "user", "content": "?"}]))


def test_template_variables_and_the_date_can_be_set():
    assert rendered("qwen3", ("template.variables.enable_thinking", "false")).endswith("<think>\n\n</think>\n\n")
    assert rendered("qwen3").endswith("assistant\n")
    assert "Today Date: 05 Jan 2025" in rendered("llama3_2", ("template.date", "2025-01-05"))
    assert "Today Date: soon" in rendered("llama3_2", ("template.variables.date_string", "soon"))
    with pytest.raises(ValueError, match="YYYY-MM-DD"):
        rendered("llama3_2", ("template.date", "01/05/2025"))


def test_a_run_keeps_its_first_date(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "models.scratch.TEMPLATE", '{{ strftime_now("%Y-%m-%d") }}' + TEMPLATE.replace("</s>", "<|end|>")
    )
    config = tiny.config(steps=0, model__layers=1)
    runs.train(config, tmp_path)
    stored = (tmp_path / "config.json").read_text()
    (tmp_path / "config.json").write_text(stored.replace(datetime.date.today().isoformat(), "2020-02-02"))
    for trainer, state in (runs.train(config, tmp_path), runs.load(config, tmp_path)):
        assert "".join(trainer.sample(state.policy, 1)[0].segments[0].text).startswith("2020-02-02")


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


@pytest.mark.parametrize(
    ("passage", "other", "query"),
    [
        ("แมวนอนบนหลังคาบ้าน", "คนหางานทำในเมืองหลวง", "หลังคา"),
        ("ແມວນອນຢູ່ເທິງຫຼັງຄາເຮືອນ", "ຂ້ອຍມັກກິນເຂົ້າ", "ຫຼັງຄາ"),
        ("ឆ្មាដេកនៅលើដំបូលផ្ទះ", "ខ្ញុំចូលចិត្តញ៉ាំបាយ", "ដំបូល"),
        ("ကြောင်ကအိမ်ခေါင်မိုးပေါ်မှာအိပ်နေတယ်", "ထမင်းစားပြီးပြီလား", "ခေါင်မိုး"),
        ("고양이가 지붕에서 잔다", "나는 밥을 먹는다", "지붕"),
    ],
    ids=["Thai", "Lao", "Khmer", "Burmese", "Korean"],
)
def test_search_finds_a_word_that_no_space_sets_apart(passage, other, query):
    assert Index.build([other, "A cat sleeps.", passage]).search(query) == [passage]
