"""Episodes with text, for the pages that show them."""

import dataclasses

from envs.protocol import Reply, Task
from sampling.episode import Episode, ScoredTurn, Segment, Source

PROMPT, POLICY, OBSERVATION, FORCED = Source


def segment(*tokens):
    text, source, turn = zip(*tokens, strict=True)
    zeros = [0] * len(text)
    return Segment.of({"tokens": zeros, "source": source, "turn": turn, "logp": zeros, "entropy": zeros, "text": text})


def episode(sample, hit=0.0, outcome=0.0, said="ask", result="found", **changes):
    tokens = ("Q?", PROMPT, -1), (said, POLICY, 0), (result, OBSERVATION, 0), ("tell", POLICY, 1)
    turns = ScoredTurn(Reply(said), rewards={"hit": hit}), ScoredTurn(Reply("tell"))
    made = Episode(Task("t", "Q?"), 0, sample, (), False, (segment(*tokens),), turns, {"right": outcome}, {}, "done")
    return dataclasses.replace(made, **changes)


GROUP = [episode(n, *paid) for n, paid in enumerate([(0.7, 1.9), (0.2, 0.4), (0.7, 0.4), (0.0, 1.9)])]
