import json
import math
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from envs import search
from envs.search import Index
from tests.helpers import ROOT

PASSAGES = [
    "Lima is the capital of Peru.",
    "Rivers flooded Zürich.",
    "東京は日本の首都です。",
    "Москва — столица России.",
]
SYNTAX = [*'+-"():^~*[]{}\\/', " AND ", " NOT ", "terms:", "position:", " ", "\0", "\ud800"]


@pytest.fixture(scope="module")
def index():
    return Index.build(PASSAGES)


@pytest.mark.parametrize(("query", "best"), [("FLOODING river", 1), ("zurich", 1), ("首都", 2), ("москва", 3)])
def test_stems_accents_and_scripts_match(index, query, best):
    assert index.search(query, 4) == [PASSAGES[best]]


@settings(max_examples=200)
@given(st.lists(st.sampled_from(SYNTAX) | st.text()).map("".join))
def test_any_query_gives_a_passage_or_says_there_is_none(index, query):
    assert index.tool()(query) in [*PASSAGES, "No results."]


@given(*[st.lists(st.sampled_from(SYNTAX), max_size=8).map("".join)] * 2)
def test_query_syntax_means_nothing(index, before, after):
    assert index.search(f"{before}-Peru^{after}", 4) == PASSAGES[:1]


def test_ranking_follows_the_bm25_formula_from_many_threads():
    random, words = Random(0), [f"w{n}" for n in range(40)]
    passages = [random.choices(words, range(1, 41), k=random.randint(2, 20)) for _ in range(200)]
    index, mean = Index.build(map(" ".join, passages)), sum(map(len, passages)) / 200
    idf = {w: math.log(1 + (200.5 - n) / (n + 0.5)) for w in words for n in [sum(w in p for p in passages)]}

    def best(query):
        def score(p):
            return sum(idf[w] * p.count(w) / (p.count(w) + 1.2 * (0.25 + 0.75 * len(p) / mean)) for w in query)

        return [" ".join(p) for p in sorted(passages, key=score, reverse=True)[:3]]

    queries = [random.sample(words, 3) for _ in range(50)]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda query: index.search(" ".join(query), 3), queries)) == list(map(best, queries))


def test_ties_go_to_the_first_indexed_across_segments(tmp_path, monkeypatch):
    monkeypatch.setattr(search, "_WRITER_BYTES", 15_000_000)
    # Long passages first, so that a later segment holds more passages and tantivy ranks it ahead.
    filler = (" ".join(f"x{n}y{m}" for m in range(500)) for n in range(300))
    Index.build(["tie first", *filler, *(f"tie n{n}" for n in range(2000))], tmp_path / "index")
    assert len(json.loads((tmp_path / "index/meta.json").read_text())["segments"]) > 1
    assert Index.open(tmp_path / "index").search("tie", 2) == ["tie first", "tie n0"]


def test_a_failed_build_leaves_nothing_and_an_index_is_never_overwritten(tmp_path):
    with pytest.raises(ZeroDivisionError):
        Index.build((str(1 / n) for n in (1, 0)), tmp_path / "index")
    assert not list(tmp_path.iterdir())
    with pytest.raises(FileNotFoundError, match=r"envs\.wikipedia"):
        Index.open(tmp_path / "index")
    Index.build(PASSAGES, tmp_path / "index")
    with pytest.raises(FileExistsError):
        Index.build(["other"], tmp_path / "index")
    with pytest.raises(ValueError, match="no passages"):
        Index.build([])


def test_the_wikipedia_command_indexes_titled_passages(tmp_path):
    (tmp_path / "wiki.tsv").write_text("id\ttext\ttitle\n1\tone two three four five\tCounting\n")
    command = [sys.executable, "-m", "envs.wikipedia", f"--out={tmp_path}/index", f"--corpus={tmp_path}/wiki.tsv"]
    assert "Indexed 2 passages" in subprocess.check_output([*command, "--words=3"], cwd=ROOT, text=True)
    assert Index.open(tmp_path / "index").search("five") == ["Counting. four five"]
    again = subprocess.run(command, cwd=ROOT, text=True, capture_output=True)
    assert again.returncode == 1 and "not empty" in again.stderr and "Traceback" not in again.stderr


SCALE = """
import itertools, json, random, re, sys, time
from envs.search import Index

size, folder = int(sys.argv[1]), sys.argv[2]
words, zipf = [f"w{n}" for n in range(100_000)], list(itertools.accumulate(1 / n for n in range(50, 100_050)))
def passage(n): return " ".join(random.Random(n).choices(words, cum_weights=zipf, k=30))
# getrusage would report the peak of the parent, if that is higher.
def peak(): return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) // 1024
start = time.process_time()
index = Index.build(map(passage, range(size)), folder)
built, build_mb = time.process_time(), peak()
hits = sum(index.search(" ".join(passage(n).split()[:6])) == [passage(n)] for n in range(0, size, size // 1000))
times = dict(index_s=built - start, search_ms=time.process_time() - built)  # Seconds for 1,000 are milliseconds each.
print(json.dumps(dict(times, build_mb=build_mb, peak_mb=peak(), hits=hits)))
"""


@pytest.mark.slow
def test_a_million_passages_cost_about_ten_times_a_hundred_thousand(tmp_path):
    commands = ([sys.executable, "-c", SCALE, size, str(tmp_path / size)] for size in ("100000", "1000000"))
    small, large = (json.loads(subprocess.check_output(command, cwd=ROOT)) for command in commands)
    print(small, large, sep="\n")
    assert large["hits"] >= 990
    assert large["index_s"] < 15 * small["index_s"] and large["search_ms"] < 15 * small["search_ms"]
    assert large["peak_mb"] < 4 * small["peak_mb"]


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
