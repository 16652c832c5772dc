import re
from html.parser import HTMLParser

import hypothesis
import jax.numpy as jnp
import pytest
from hypothesis import strategies as st

from envs.protocol import Call, Reply, Task
from experiments.viewer import view
from rl.credit import Credit
from sampling.episode import ScoredTurn
from tests.helpers.transcripts import FORCED, GROUP, POLICY, PROMPT, episode, segment


class Page(HTMLParser):
    """What a browser would make of some HTML: its tags, and each piece of text with the attributes around it."""

    def __init__(self, html):
        super().__init__()
        self.tags, self.pieces, self._open = [], [], []
        self.feed(html)
        assert not self._open
        self.text = " ".join(text for text, _ in self.pieces)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, [name for name, _ in attrs]))
        self._open.append(dict(attrs))

    def handle_endtag(self, tag):
        self._open.pop()

    def handle_data(self, data):
        if self._open and self.lasttag != "style":
            self.pieces.append((data, self._open[-1]))

    def of(self, name):
        return [(text, attrs) for text, attrs in self.pieces if name in attrs.get("class", "").split()]

    def credited(self):
        return [(text, float(attrs["title"])) for text, attrs in self.of("tc-policy")]


def test_credits_stand_side_by_side_and_hidden_episodes_are_scored():
    page = Page(view(GROUP, ["grpo_or", "mt_grpo"], where=lambda e: e.sample > 0, limit=1)._repr_html_())
    assert page.credited() == [("ask", -0.866), ("ask", -1.43), ("tell", -0.866), ("tell", -0.866)]
    assert page.text.index("grpo_or") < page.text.index("mt_grpo")
    assert all(text in page.text for text in ("1 of 4 episodes", "hit 0.2", "right 0.4", "total reward 0.6"))


def test_colour_has_the_sign_and_size_of_the_advantage():
    stored = [e.annotated("advantage", "token", a) for e, a in zip(GROUP, [(2, 1), (-2, 0)], strict=False)]
    styles = [attrs["style"] for _, attrs in Page(view(stored).html).of("tc-policy")]
    best, good, worst, neutral = ([float(x) for x in re.findall(r"[\d.]+", style)] for style in styles)
    assert best[:3] == good[:3] and best[2] > best[0] and worst[0] > worst[2]
    assert best[3] == worst[3] > good[3] > neutral[3] == 0


def test_episodes_with_no_stored_advantage_are_plain():
    assert [attrs for _, attrs in Page(view(GROUP[:1]).html).of("tc-policy")] == [{"class": "tc-policy"}] * 2


def test_advantages_skip_forced_tokens_and_carry_across_segments():
    first = segment(("Q?", PROMPT, -1), ("a", POLICY, 0), ("</think>", FORCED, 0), ("b", POLICY, 0))
    second = segment(("summary", PROMPT, 0), ("c", POLICY, 1), ("d", POLICY, 1))
    count = Credit(lambda group: group.total_reward(), token=lambda group, _: jnp.cumsum(group.turn >= 0, 1) * 1.0)
    page = Page(view([episode(0, segments=(first, second)), episode(1)], {"count": count}, limit=1).html)
    assert page.credited() == [("a", 1), ("b", 2), ("c", 3), ("d", 4)]
    assert page.of("tc-forced")[0][0] == "</think>"
    assert [text for text, _ in page.of("tc-prompt")] == ["Q?", "summary"] and "segment 1" in page.text


def test_probes_give_values_and_are_not_shown():
    def probe(sample, turn, outcome):
        return episode(sample, outcome=outcome, said="probing", probe=True, branch=((turn, 0),))

    probes = [probe(sample, turn, outcome) for sample in (0, 1) for turn, outcome in ((0, 0.25), (1, 0.75))]
    page = Page(view([episode(0, outcome=1.0), episode(1), *probes], "fork_values").html)
    assert page.credited() == [("ask", 0.5), ("tell", 0.25), ("ask", 0.5), ("tell", -0.75)]


def test_forks_faults_and_end_reasons_are_named():
    unread = ScoredTurn(Reply("ask"), (Call("", {}, "no", "malformed"),))
    episodes = [
        episode(0, branch=((1, 0),), end="length", turns=(unread,)),
        episode(1, outcome=None),
        episode(2, segments=(), turns=(), end="prompt", error="too long"),
    ]
    text = Page(view(episodes).html).text
    named = "fork 0 before turn 1", "turn 0, shared", "end: length", "call: malformed", "right not scored"
    assert all(name in text for name in (*named, "invalid: too long"))


def hostile(text):
    turn = ScoredTurn(Reply(text), (Call(text, {}, text, "raised"),), rewards={text: 1.0})
    made = episode(0, said=text, result=text, task=Task(text, text, (text,)), error=text, turns=(turn, turn))
    return view([made.annotated("advantage", "token", [1, 2])], {text: None}).html


def test_a_script_in_a_tool_result_shows_as_text():
    attack = '"></div><script>alert(1)</script>'
    assert "<script" not in hostile(attack)
    assert Page(hostile(attack)).of("tc-observation")[0][0] == attack


@hypothesis.settings(max_examples=10)
@hypothesis.given(
    st.lists(st.sampled_from(["<b>", '" x="', "&lt;", "{{7}}", "<!--", "\ud800", "\0", "\u202e"]), min_size=1)
)
def test_no_text_changes_the_structure_of_the_page(parts):
    html = hostile("".join(parts))
    assert Page(html.encode().decode()).tags == Page(hostile("plain")).tags
    assert "\0" not in html and "\u202e" not in html


def test_styles_reach_nothing_outside_the_view():
    rules = re.findall(r"([^{}]+)\{", re.search(r"<style>(.*)</style>", view(GROUP).html, re.S)[1])
    assert rules and all(part.strip().startswith(".tc-view") for rule in rules for part in rule.split(","))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"credits": "grpo"}, "mt_grpo"),
        ({"credits": []}, "credits is empty"),
        ({"limit": 0}, "limit=0"),
        ({"episodes": "runs/almanac"}, "rl.load_episodes"),
        ({"episodes": GROUP * 2}, "several batches"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        view(**{"episodes": GROUP, **arguments})
