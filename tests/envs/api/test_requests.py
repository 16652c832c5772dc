import pytest

from envs.api.requests import PENALTIES, SAMPLING, ApiError, read_body

HELLO = {"messages": [{"role": "user", "content": "Hello"}]}


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("messages", []),
        ("messages", None),
        ("temperature", 3),
        ("temperature", True),
        ("max_tokens", True),
        ("max_completion_tokens", 0),
        ("top_k", -2),
        ("n", 0),
        ("n", 129),
        ("stop", [1]),
        ("stream", "yes"),
        ("tool_choice", {"function": {"name": "absent"}}),
        ("response_format", {"type": "json_schema", "json_schema": {"schema": {"type": 7}}}),
        ("chat_template_kwargs", []),
    ],
)
def test_a_bad_field_is_refused_by_its_name(name, value):
    with pytest.raises(ApiError, match=name) as refusal:
        read_body(HELLO | {name: value})
    assert (refusal.value.status, refusal.value.body["error"]["param"]) == (400, name)


def test_nulls_and_neutral_values_ask_for_nothing():
    neutral = {"top_p": 1.0, "top_k": -1, "seed": None, "presence_penalty": 0, "logit_bias": {}, "n": 1, "user": "me"}
    assert read_body(HELLO | neutral).changed(SAMPLING | PENALTIES) == {}
    changed = {"temperature": 0, "min_p": 0.1}
    assert read_body(HELLO | changed).changed(SAMPLING | PENALTIES) == changed


def test_other_spellings_of_a_field_mean_the_same():
    request = read_body(
        HELLO | {"max_completion_tokens": 20.0, "max_tokens": 5, "stop": "END", "enable_thinking": False}
    )
    assert (request.max_tokens, request.stop, request.variables) == (20, ["END"], {"enable_thinking": False})
