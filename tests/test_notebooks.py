import json
import os
import sys
from pathlib import Path

import pytest

from tests.helpers import ROOT

NOTEBOOKS = {"credit": "exact_match", "tool": "exact_match", "memory": "before it has learned"}
"""Each, with some words that its viewer shows."""


def path(name):
    return ROOT / "notebooks" / f"{name}.ipynb"


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_a_notebook_stores_no_output(name):
    cells = json.loads(path(name).read_bytes())["cells"]
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in cells)


@pytest.mark.slow
@pytest.mark.parametrize("name", NOTEBOOKS)
def test_a_notebook_runs_and_trains(name, tmp_path):
    import nbformat
    from nbclient import NotebookClient

    notebook = nbformat.read(path(name), as_version=4)
    check = "import rl\nassert any(row.get('grad_norm') for row in rl.load_metrics(workdir)) and state.step == 2"
    notebook.cells.append(nbformat.v4.new_code_cell(check))
    variables = {
        "TURNCREDIT_NOTEBOOK": "small",
        "JAX_NUM_CPU_DEVICES": "1",
        "TMPDIR": str(tmp_path),
        "PYTHONPATH": str(ROOT),
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
    }
    NotebookClient(notebook, timeout=600).execute(cwd=str(tmp_path), env={**os.environ, **variables})
    shown = [output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", ())]
    assert any(NOTEBOOKS[name] in data.get("text/html", "") for data in shown)
    assert any("(ceiling)" in data.get("text/plain", "") for data in shown) == (name == "credit")
