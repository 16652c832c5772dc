import csv
import gzip
import json

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from envs.tasks import load_passages, load_tasks

ROWS = [{"question": "Year, please?", "answer": 1969}, {"question": "首都?", "answer": "東京"}]
CLEAN = [("Year, please?", ("1969",)), ("首都?", ("東京",))]
CSV = 'question,answer\n"Year, please?",1969\n首都?,東京\n'
JSONL = "".join(json.dumps(row) + "\n" for row in ROWS)


def load(folder, name, content, **options):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return [(task.question, task.answers) for task in load_tasks(folder / name, **options)]


SAVED = {
    "clean.csv": CSV,
    "windows.CSV": "\ufeff" + CSV.replace("\n", "\r\n\r\n"),
    "titled.csv": "My quiz;;\n;;\n Question ;ANSWER;\nYear, please?;1969;\n;;\n首都?;東京;\n",
    "joined.csv": CSV.replace("首都", "question,answer\n首都"),
    "tabs.tsv": "answer\tquestion\n1969\tYear,\xa0please?\n東京\t首都?",
    "packed.csv.gz": gzip.compress(CSV.encode()),
    "windows.jsonl": "\ufeff\r\n" + JSONL.replace("\n", "\r\n\r\n"),
    "floats.jsonl": JSONL.replace("1969", "1969.0"),
    "lines.json": JSONL,
    "array.json": json.dumps(ROWS, indent=2),
    "wrapped.json.gz": gzip.compress(json.dumps({"version": 1, "Data": ROWS}).encode()),
}
BROKEN = {
    "utf16.csv": (CSV.encode("utf-16"), "line 1 .* UTF-8"),
    "latin.csv": ("question,answer\nq,a\nCafé?,b".encode("cp1252"), "line 3 .* UTF-8"),
    "comma.csv": ("Title\nquestion,answer\nYear, please?,1969\n", "line 3 has more cells"),
    "quote.csv": ('question,answer\n"open,1\nnext,2\n', "line 2: .*quotation"),
    "empty.csv": ("question,answer\nq,a\nq,\n", "line 3: 'answer' is empty"),
    "header.csv": ("prompt,answer\nq,a\n", "no header .*prompt,answer"),
    "twice.csv": ("question,answer,Answer\nq,a,b\n", "line 1: .*'answer' twice"),
    "cut.jsonl": (JSONL + '\n{"question": ', "line 4 is not valid JSON"),
    "comma.json": ('\n[\n\n{"question": "q",\n"answer" 1}]', "line 5 is not valid JSON"),
    "column.jsonl": (JSONL + '{"question": "q", "gold": 1}', "line 3 has no column 'answer'.*question, gold"),
    "nested.json": ('[{"question": "q", "answer": {"text": "a"}}]', "item 1: .*'answer.text'"),
    "scalar.json": ("[1]", "item 1: expected an object"),
    "deep.json": ("[" * 100_000, "cannot be read"),
    "cut.jsonl.gz": (gzip.compress(JSONL.encode())[:-12], "cannot be read"),
    "none.jsonl": ("\n", "holds no tasks"),
    "fake.parquet": (CSV, "Parquet"),
    "book.xlsx": ("", "expected a file ending in"),
}


@pytest.mark.parametrize("name", SAVED)
def test_files_as_people_save_them_load_the_same(tmp_path, name):
    assert load(tmp_path, name, SAVED[name]) == CLEAN


@pytest.mark.parametrize("name", BROKEN)
def test_a_bad_file_is_refused_with_its_name_place_and_cause(tmp_path, name):
    with pytest.raises(ValueError, match=f"{name}.*{BROKEN[name][1]}"):
        load(tmp_path, name, BROKEN[name][0])


def test_parquet_lists_and_other_encodings_load_the_same(tmp_path):
    table = pyarrow.table({"question": [q for q, _ in CLEAN], "answer": [list(a) for _, a in CLEAN]})
    pyarrow.parquet.write_table(table, tmp_path / "t.parquet")
    assert [(task.question, task.answers) for task in load_tasks(tmp_path / "t.parquet")] == CLEAN
    assert [(task.question, task.answers) for task in load_tasks(ROWS)] == CLEAN
    assert load(tmp_path, "t.csv", CSV.encode("utf-16"), encoding="utf-16") == CLEAN


@given(
    st.lists(st.tuples(*[st.text('ab,;"\t|\n é漢').map(str.strip).filter(bool)] * 2), min_size=1),
    st.sampled_from(",;\t"),
)
def test_what_the_csv_module_writes_reads_back(tmp_path_factory, rows, delimiter):
    path = tmp_path_factory.getbasetemp() / "written.csv"
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=delimiter).writerows([("question", "answer"), *rows])
    assert [(task.question, *task.answers) for task in load_tasks(path)] == rows


@pytest.mark.parametrize("cell", ['["it\'s", "b"]', "[\"it's\", 'b']", "[\"it's\"\n 'b']"])
def test_a_printed_list_is_several_answers_but_an_interval_is_one(cell):
    tasks = load_tasks([{"question": "q", "answer": cell}, {"question": "q", "answer": "[0, 1]"}])
    assert [task.answers for task in tasks] == [("it's", "b"), ("[0, 1]",)]


def test_columns_can_be_nested_kept_and_used_as_unique_ids():
    row = {"n": 0, "q": "Why?", "gold": [{"text": "a"}, {"text": 0}], "level": 3}
    (task,) = load_tasks([row], "q", "gold.text", "n", info=["level"])
    assert (task.id, task.answers, task.info) == ("0", ("a", "0"), {"level": 3})
    with pytest.raises(ValueError, match="row 2 repeats the id '0'"):
        load_tasks([row, row], "q", None, "n")


def test_passages_stream(tmp_path):
    (tmp_path / "c.txt").write_bytes("\ufeffone two\r\n\r\nthree\r\n".encode())
    assert list(load_passages(tmp_path / "c.txt")) == ["one two", "three"]
    (tmp_path / "c.jsonl").write_text('{"text": "", "title": "S"}\n{"text": "a b c", "title": "T"}\nbroken')
    passages = load_passages(tmp_path / "c.jsonl", title="title", words=2)
    assert [next(passages), next(passages)] == ["T. a b", "T. c"]
    with pytest.raises(ValueError, match="line 3"):
        next(passages)


@pytest.mark.parametrize(
    ("name", "columns", "size"),
    [
        ("nq/nq-open-oracle.jsonl.gz", {"answers": "answers"}, 2655),
        ("triviaqa/triviaqa_test.jsonl", {"answers": "answers"}, 1000),
        ("triviaqa/triviaqa_sample.json", {"answers": "answer.aliases", "id": "QuestionId"}, 1),
        ("hotpotqa/hotpotqa_train.json", {"id": "_id"}, 100),
        ("hotpotqa/hotpotqa_dev300_with_context.json", {"answers": "answers", "id": "id"}, 300),
        ("musique/musique_train.json", {"id": "id"}, 100),
        ("gsm8k/train.jsonl", {}, 7473),
        ("gsm8k/test.jsonl", {}, 1319),
        ("math500/math500_test.json", {"question": "problem", "id": "unique_id"}, 500),
    ],
)
def test_public_data_sets_load(data, name, columns, size):
    assert len(load_tasks(data / name, **columns)) == size


def test_a_nested_public_corpus_loads(data):
    assert sum(1 for _ in load_passages(data / "nq/nq-open-oracle.jsonl.gz", "ctxs.text")) == 2655


def test_one_name_is_one_column_of_info():
    (task,) = load_tasks([{"question": "?", "answer": "a", "level": 3}], info="level")
    assert task.info == {"level": 3}
