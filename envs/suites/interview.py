"""Many of SQuAD's questions in one episode, with each answer paid at once by its F1 score.

In the plain suite the policy reads a passage and answers four questions about it in one conversation, and then goes on
to the next passage. An answer hardly changes a later reward, so a turn's own reward is nearly all the credit it needs.

With `search`, it has no passage. It first writes a query for each question, and later answers from the sentence that
the query found. Nothing pays a query but that answer, one or two turns later, so a turn's own reward cannot teach it.
"""

import copy
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from random import Random
from typing import Any

from envs.protocol import Call, Clip, End, Env, Outcome, Prompt, Reply, Step, Suite, Task
from envs.rewards import contains, squad_normalize
from envs.suites.splits import shuffled, split_tasks
from envs.suites.squad import read_squad, sentence_index

__all__ = ["interview"]

ASKED = 4
"""The questions about each passage."""
LONGEST_PASSAGE = 100
"""In words."""
ANSWER = {"role": "system", "content": "Answer with a few words from the text."}
QUERY = {"role": "system", "content": "Write a search query."}


def interview(path: str | None = None, turns: int = 12, search: bool = False, split: str = "test") -> Suite:
    """Returns episodes of many short questions. A sixth of the articles are held out, with all their passages.

    Args:
        path: A file in SQuAD's JSON format. With none, the v1.1 development set comes through TFDS.
        turns: The turns of an episode. Each is an answer, or with `search` half of them are queries.
        search: Whether the policy must search for each question's text, in the sentences of the whole file.
        split: "test", or "dev" to tune on articles taken out of the training part.
    """
    if not (isinstance(turns, int) and turns > 0 and turns % ASKED == 0):
        raise ValueError(f"data.turns is {turns!r}; expected a positive multiple of {ASKED}.")
    questions, paragraphs = read_squad(path)
    parts = split_tasks(questions, lambda task: task.info["article"], split, 1 / 6)
    if search:
        train, held = (_as_tasks(part, turns // 2, with_passage=False) for part in parts)
        tool = sentence_index(paragraphs).tool()
        return Suite(train, held, partial(Searches, search=tool), partial(_with_queries, tool), "f1")
    train, held = (_as_tasks(_by_passage(part), turns, with_passage=True) for part in parts)
    return Suite(train, held, Conversation, _gold_answers, "f1")


def _by_passage(questions: Sequence[Task]) -> list[Task]:
    """Returns `ASKED` consecutive questions for each short passage that has so many, with the passages shuffled."""
    about = defaultdict(list)
    for question in questions:
        about[question.info["paragraph"]].append(question)
    usable = [own[:ASKED] for text, own in about.items() if len(own) >= ASKED and len(text.split()) <= LONGEST_PASSAGE]
    return list(itertools.chain(*shuffled(usable)))


def _as_tasks(questions: Sequence[Task], size: int, with_passage: bool) -> list[Task]:
    """Returns a task for each `size` consecutive questions, which it holds in `info["asked"]`."""
    if len(questions) < size:
        passages = f", {ASKED} for each passage of up to {LONGEST_PASSAGE} words" if with_passage else ""
        raise ValueError(
            f"An episode needs {size} short questions{passages}, and a split of data.path has {len(questions)}. "
            "Use a larger file, or lower data.turns."
        )

    def entry(one: Task, number: int) -> dict[str, Any]:
        passage = {"passage": one.info["paragraph"]} if with_passage and number % ASKED == 0 else {}
        return {**passage, "question": one.question, "answers": list(one.answers)}

    chunks = (questions[start : start + size] for start in range(0, len(questions) - size + 1, size))
    return [
        Task(own[0].id, " ".join(one.question for one in own), info={"asked": list(map(entry, own, range(size)))})
        for own in chunks
    ]


def f1(reply: str, answers: Sequence[str]) -> float:
    """Returns SQuAD's F1 score: the harmonic mean of a reply's precision and recall in words, for the best answer."""
    said = Counter(squad_normalize(reply).split())
    wanted = (Counter(squad_normalize(answer).split()) for answer in answers)
    return max(2 * (said & words).total() / max(said.total() + words.total(), 1) for words in wanted)


class _Questions(Env):
    """What the two environments share: paying an answer, and the episode's scores."""

    def __init__(self, task: Task) -> None:
        self.asked: Sequence[Mapping[str, Any]] = task.info["asked"]
        self.replies: tuple[str, ...] = ()

    def answer(self, reply: Reply) -> dict[str, float]:
        """Records the answer to the next question, and returns its rewards. A cut reply counts as it stands."""
        answers = self.asked[len(self.replies)]["answers"]
        self.replies += (reply.text,)
        return {"answer": f1(reply.text, answers)}

    def score(self, end: End) -> Outcome:
        """Reports the mean `f1` and `exact_match` over all the questions. One that was never reached counts as 0."""
        pairs = [(reply, one["answers"]) for reply, one in zip(self.replies, self.asked, strict=False)]
        exact = sum(squad_normalize(reply) in map(squad_normalize, answers) for reply, answers in pairs)
        totals = {"f1": sum(itertools.starmap(f1, pairs)), "exact_match": exact}
        return Outcome(metrics={name: total / len(self.asked) for name, total in totals.items()})

    def fork(self) -> "_Questions":
        """Returns a copy of the environment at this turn."""
        return copy.copy(self)


class Conversation(_Questions):
    """Asks the questions in turn. A new passage replaces the context, and its questions and answers follow it."""

    def reset(self) -> Prompt:
        """Returns the prompt of the next question."""
        turn = len(self.replies)
        if "passage" in (one := self.asked[turn]):
            return Prompt([ANSWER, _user(one["passage"], one["question"])])
        return Prompt([_user(one["question"])], follows=turn - 1)

    def step(self, reply: Reply, clip: Clip) -> Step:
        """Pays the answer, and asks the next question."""
        rewards = self.answer(reply)
        if len(self.replies) == len(self.asked):
            return Step(rewards=rewards, end="done")
        return Step(prompt=self.reset(), rewards=rewards)


class Searches(_Questions):
    """Takes the questions in rounds of one and of two, by turns. A round has its queries first, and then its answers.

    Each turn has a context of its own: the question, and for an answer the sentence that its query found.
    """

    def __init__(self, task: Task, search: Callable[[str], str]) -> None:
        super().__init__(task)
        self._search, self._schedule = search, _schedule(len(self.asked))
        self._found: tuple[str, ...] = ()

    def reset(self) -> Prompt:
        """Returns the prompt of the next query or answer."""
        is_query, number = self._schedule[len(self._found) + len(self.replies)]
        question = self.asked[number]["question"]
        return Prompt([QUERY, _user(question)] if is_query else [ANSWER, _user(self._found[number], question)])

    def step(self, reply: Reply, clip: Clip) -> Step:
        """Searches for a query, which is paid nothing, or pays an answer."""
        is_query, _ = self._schedule[len(self._found) + len(self.replies)]
        if is_query:
            self._found += (clip(self._search(reply.text)),)
            return Step(calls=(Call("search", {"query": reply.text}, self._found[-1]),), prompt=self.reset())
        rewards = self.answer(reply)
        if len(self.replies) == len(self.asked):
            return Step(rewards=rewards, end="done")
        return Step(prompt=self.reset(), rewards=rewards)

    def score(self, end: End) -> Outcome:
        """Also reports `retrieval_hit`, the share of the questions whose query found an accepted answer."""
        hits = sum(contains(text, one["answers"]) for text, one in zip(self._found, self.asked, strict=False))
        return Outcome(metrics={**super().score(end).metrics, "retrieval_hit": hits / len(self.asked)})


def _schedule(questions: int) -> list[tuple[bool, int]]:
    """Returns, for each turn of `Searches`, whether it is a query and the number of its question."""
    starts = [number for number in range(questions) if number % 3 < 2]
    rounds = itertools.starmap(range, itertools.pairwise([*starts, questions]))
    return [(is_query, number) for own in rounds for is_query in (True, False) for number in own]


def _user(*paragraphs: str) -> dict[str, str]:
    return {"role": "user", "content": "\n\n".join(paragraphs)}


def _gold_answers(task: Task, random: Random) -> list[str]:
    """Returns a warm-up example: the first accepted answer to each question."""
    return [one["answers"][0] for one in task.info["asked"]]


def _with_queries(search: Callable[[str], str], task: Task, random: Random) -> list[str]:
    """Returns a warm-up example that leaves RL to find which query pays: the whole question, or its first word alone.

    It answers only from what a query found, and otherwise says "unknown".
    """
    asked = task.info["asked"]
    queries = [random.choice([one["question"], one["question"].partition(" ")[0]]) for one in asked]
    answers = [
        next((answer for answer in one["answers"] if contains(search(query), answer)), "unknown")
        for one, query in zip(asked, queries, strict=True)
    ]
    return [(queries if is_query else answers)[number] for is_query, number in _schedule(len(asked))]
