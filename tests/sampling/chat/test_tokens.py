import functools

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from envs import Task, ToolEnv
from envs.formats import Llama, Qwen
from models.scratch import scratch_tokenizer
from sampling.chat.tokens import CUT, HIDE, REPLY, Chat
from sampling.playing.rollout import demonstrate
from sampling.settings import Request, Sampling
from tests import tiny

SPECIAL = [
    "<|im_start|>",
    "<|im_end|>",
    "<|begin_of_text|>",
    "<|start_header_id|>",
    "<|end_header_id|>",
    "<|eot_id|>",
    "<|eom_id|>",
]
UNFLAGGED = ["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<think>", "</think>"]
QWEN_CALL = '<tool_call>\n{"name": "add", "arguments": {"a": 2, "b": 5}}\n</tool_call>'
LLAMA_CALL = '{"name": "add", "parameters": {"a": 2, "b": 5}}'


@functools.cache
def chat(family):
    """The family's real template, as the trl package ships it, on a byte tokenizer with the family's markers."""
    tokenizer = scratch_tokenizer(())
    tokenizer.add_special_tokens({"bos_token": "<|begin_of_text|>", "extra_special_tokens": SPECIAL})
    tokenizer.add_tokens([tokenizers.AddedToken(marker, special=False, normalized=False) for marker in UNFLAGGED])
    tokenizer.chat_template = tiny.template(family)
    return Chat(tokenizer, ())


def add(a: int, b: int) -> int:
    """Adds.

    Args:
        a: One number.
        b: Another.
    """
    return a + b


@pytest.mark.parametrize(
    ("family", "format", "call"),
    [
        ("qwen2_5", Qwen(), QWEN_CALL),
        ("qwen3", Qwen(), QWEN_CALL),
        ("llama3_1", Llama(), LLAMA_CALL),
        ("llama3_2", Llama(), LLAMA_CALL),
    ],
)
def test_a_native_tool_episode_is_the_templates_own_rendering(family, format, call):
    glue, task = chat(family), Task("sum", "What is 2 + 5?")
    env = functools.partial(ToolEnv, tools=[add], format=format, system="Be brief.")
    episode = demonstrate(Request(env, task), [call, "7"], glue, Sampling(max_context=4096, max_turn_tokens=99))
    prompt = env(task).reset()
    calls = [{"type": "function", "function": {"name": "add", "arguments": {"a": 2, "b": 5}}}]
    messages = [
        *prompt.messages,
        {"role": "assistant", "content": "", "tool_calls": calls},
        {"role": "tool", "content": "7"},
    ]
    expected = glue.tokenizer.apply_chat_template(
        messages, tools=prompt.tools, add_generation_prompt=True, tokenize=False
    )
    assert episode.end == "done"
    assert episode.segments[0].tokens.tolist() == [*glue.tokenizer.encode(expected + "7"), glue.end_id]


@pytest.mark.parametrize("family", ["smollm2", "qwen2", "qwen2_5", "llama3", "llama3_1"])
@pytest.mark.parametrize("ended", [False, True])
def test_turns_join_as_the_template_joins_them(family, ended):
    glue = chat(family)
    first, reply, second = (
        {"role": r, "content": c} for r, c in (("user", "Hi"), ("assistant", "Yes?"), ("user", "7"))
    )
    ids = (
        tiny.opened(glue, [first]) + glue.encode("Yes?") + [glue.end_id] * ended + tiny.followed(glue, [second], ended)
    )
    assert ids == glue.tokenizer.apply_chat_template([first, reply, second], add_generation_prompt=True)["input_ids"]


@pytest.mark.parametrize("role", ["user", "tool"])
def test_qwen3_keeps_earlier_reasoning(role):
    glue = chat("qwen3")
    ids = tiny.opened(glue, [{"role": "user", "content": "Guess"}]) + glue.encode("<think>try 6</think>six<|im_end|>")
    text = glue.decode(ids + tiny.followed(glue, [{"role": role, "content": "again"}], True))
    again = "again" if role == "user" else "<tool_response>\nagain\n</tool_response>"
    assert text.endswith(f"try 6</think>six<|im_end|>\n<|im_start|>user\n{again}<|im_end|>\n<|im_start|>assistant\n")


fragments = st.sampled_from([*SPECIAL, *UNFLAGGED, HIDE, REPLY, "0;", "<|im_", "end|>", "{{ 1 }}", "\ud800", "é漢"])
hostile = st.lists(fragments | st.text(max_size=5), max_size=8).map("".join)


@given(hostile, st.sampled_from(["qwen3", "qwen2_5", "llama3_1", "smollm2"]), st.sampled_from(["user", "tool"]))
def test_no_text_yields_a_control_token(text, family, role):
    glue = chat(family)
    controls = set(glue.tokenizer.get_added_vocab().values())
    ours, plain = (tiny.followed(glue, [{"role": role, "content": content}], False) for content in (text, "hello"))
    assert [token for token in ours if token in controls] == [token for token in plain if token in controls]
    if family == "smollm2":
        assert text.replace("\ud800", "?") in glue.decode(ours)


@given(hostile)
def test_pieces_spell_the_text(text):
    glue = chat("smollm2")
    ids = glue.encode_plain(text)
    assert "".join(glue.pieces(ids)) == glue.decode(ids)


def test_a_flood_is_cut_to_whole_characters():
    glue = chat("smollm2")
    assert glue.clip("é漢" * 400_000, 33) == "é漢" * 6 + "é" + CUT
    assert glue.clip("é漢", 5) == "é漢"


def test_tools_are_written_into_the_messages_where_the_template_would_drop_them():
    ids = tiny.opened(chat("smollm2"), [{"role": "user", "content": "?"}], [{"function": {"name": "multiply"}}])
    assert '{"name": "multiply"}' in chat("smollm2").decode(ids)
