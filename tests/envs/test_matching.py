"""What counts as evidence for an answer."""

import json

import pytest

from envs import Call, Reply, Task, Transcript, Turn
from envs.rewards import contains, evidence_found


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
