"""The manual's samples, run as written and in order, in an empty folder."""

import os
import re
import shlex
import subprocess
import sys

import pytest

from experiments.configs import base
from tests.helpers import ROOT

MANUAL = ["README.md", *sorted(f"docs/{path.name}" for path in ROOT.glob("docs/*.md"))]
STUDIES = "experiments/studies/figures/README.md"
PAGES = [*MANUAL, "CHANGELOG.md"]
LONG = re.compile(
    r"\.(benchmark|wikipedia|studies)|launch\.(tpu|preflight)|--config=(?!smoke|lab|cues)|# (ask|opposites)\.py"
)
"""Samples that need a cloud, a download or more than a few minutes. Other slow tests run some."""


def blocks(page, language):
    found = re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.S | re.M)
    return [block for block in found if not LONG.search(block)]


def commands(page):
    lines = (line for block in blocks(page, "bash") for line in block.splitlines())
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("python ")]


@pytest.mark.parametrize("page", [*PAGES, STUDIES])
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", (ROOT / page).read_text()):
        path = (ROOT / page).parent / target if target else ROOT / page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w-]", "", heading.lower().replace(" ", "-")) for heading in headings]


@pytest.mark.parametrize("page", [*MANUAL, STUDIES])
def test_the_source_files_that_a_page_names_exist(page):
    named = re.findall(r"[` ]((?:envs|experiments|launch|models|rl|sampling|tests)/[\w./]*)", (ROOT / page).read_text())
    assert [path for path in named if not (ROOT / path).exists()] == []


def test_the_reference_lists_every_config_key_once():
    keys = []
    for name, value in base.get_config().to_dict().items():
        keys += [f"{name}.{key}" for key in value] if value and isinstance(value, dict) else [name]
    rows = re.findall(r"^\| (.*?) \|", (ROOT / "docs/reference.md").read_text(), re.M)
    listed = re.findall(r"`([\w.]+?)(?:\.NAME|\.\*)?`", " ".join(rows))
    assert [key for key in keys if listed.count(key) != 1] == []


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if commands(page) or blocks(page, "python")])
def test_samples_run(page, tmp_path):
    for name in ("train.csv", "test.csv"):
        (tmp_path / name).write_text("question,answer\nWhat is 6 times 7?,42\n")
    env = {**os.environ, "JAX_NUM_CPU_DEVICES": "1", "PYTHONPATH": str(ROOT), "HF_HUB_OFFLINE": "1"}
    (tmp_path / "page.py").write_text("\n".join(blocks(page, "python")))
    for words in (*commands(page), ["page.py"]):
        done = subprocess.run([sys.executable, *words], cwd=tmp_path, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        print(done.stdout[-1500:])
