"""SQuAD as a search task: short questions, and the sentences of all its paragraphs as the corpus."""

import json
from collections.abc import Iterable, Iterator

import sentencex
from etils import epath

from envs.data.rows import tfds_rows
from envs.protocol import Suite, Task
from envs.rewards import squad_match
from envs.search import Index
from envs.suites.retrieval import search_suite
from envs.suites.splits import split_tasks

__all__ = ["squad"]

Row = tuple[str, str, str, str, list[str]]  # Article, paragraph, id, question, answers.


def squad(path: str | None = None, split: str = "test") -> Suite:
    """Returns SQuAD's questions of up to 14 words with answers of up to 3. A quarter of the articles are held out.

    `dev-v1.1.json` gives 5,263 training tasks and 1,738 test tasks. Searching for the question itself has a
    `retrieval_hit` of 0.69 on the first 1,000 training tasks.

    Args:
        path: A file in the official JSON format. With none, the v1.1 development set comes through TFDS.
        split: "test", or "dev" to tune on articles taken out of the training part.
    """
    questions, paragraphs = read_squad(path)
    tasks = [Task(q.id, q.question, q.answers, {"article": q.info["article"]}) for q in questions]
    train, held = split_tasks(tasks, lambda task: task.info["article"], split, 1 / 4)
    return search_suite(train, held, sentence_index(paragraphs).tool(), match=squad_match)


def read_squad(path: str | None) -> tuple[list[Task], list[str]]:
    """Reads a file in SQuAD's JSON format, or with no `path` the v1.1 development set through TFDS.

    Returns:
        The questions of up to 14 words that have an answer of up to 3, each with its "article" and "paragraph" in
            `info`, and all the paragraphs. Both are sorted, so the order of the file does not matter.
    """
    rows = sorted(_read(path) if path else _from_tfds())
    questions = [
        Task(id, question.strip(), tuple(dict.fromkeys(answers)), {"article": title, "paragraph": paragraph})
        for title, paragraph, id, question, answers in rows
        if answers and len(question.split()) <= 14 and len(answers[0].split()) <= 3
    ]
    return questions, list(dict.fromkeys(paragraph for _, paragraph, *_ in rows))


def sentence_index(paragraphs: Iterable[str]) -> Index:
    """Returns a search index of the sentences of some paragraphs."""
    sentences = (part.strip() for paragraph in paragraphs for part in sentencex.segment("en", paragraph))
    return Index.build(filter(None, sentences))


def _read(path: str) -> Iterator[Row]:
    try:
        for article in json.loads(epath.Path(path).expanduser().read_bytes())["data"]:
            for paragraph in article["paragraphs"]:
                for qa in paragraph["qas"]:
                    answers = [answer["text"] for answer in qa["answers"]]
                    yield article["title"], paragraph["context"], qa["id"], qa["question"], answers
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} (data.path) is not in SQuAD's JSON format: {error!r}") from None


def _from_tfds() -> Iterator[Row]:
    for row in tfds_rows("squad/v1.1", "validation"):
        yield row["title"], row["context"], row["id"], row["question"], row["answers"]["text"]
