import ast
import importlib.metadata
import runpy
import subprocess
import sys
from unittest import mock

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.helpers import ROOT

LEVELS = {"models": 0, "envs": 0, "sampling": 1, "rl": 2, "experiments": 3, "launch": 4}


@pytest.mark.parametrize("package", LEVELS)
def test_imports_point_one_way(package):
    forbidden = {name for name, level in LEVELS.items() if level >= LEVELS[package]} - {package}
    for path in (ROOT / package).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
            names += [node.module or ""] if isinstance(node, ast.ImportFrom) else []
            assert not forbidden & {name.split(".")[0] for name in names}, f"{path}:{node.lineno}"


def test_environments_import_no_jax():
    code = (
        "import envs, importlib, pkgutil, sys\n"
        "for module in pkgutil.walk_packages(envs.__path__, 'envs.'): importlib.import_module(module.name)\n"
        "assert 'jax' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True, cwd=ROOT)


def test_a_build_holds_every_module_and_template(tmp_path):
    build = "setup.py", "--quiet", "egg_info", f"--egg-base={tmp_path}", "build_py", f"--build-lib={tmp_path}"
    subprocess.run([sys.executable, *build], check=True, cwd=ROOT)
    for package in LEVELS:
        for path in (ROOT / package).rglob("*"):
            assert path.suffix not in (".py", ".jinja") or (tmp_path / path.relative_to(ROOT)).exists(), path


@pytest.fixture(scope="module")
def declared():
    with mock.patch("setuptools.setup") as setup:
        runpy.run_path(str(ROOT / "setup.py"))
    return setup.call_args.kwargs


def test_every_requirement_is_imported_and_has_a_lower_bound(declared):
    nodes = [
        node
        for name in LEVELS
        for path in (ROOT / name).rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
    ]
    modules = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    modules += [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    owners = importlib.metadata.packages_distributions()
    used = {canonicalize_name(owner) for module in modules for owner in owners.get(module.split(".")[0], ())}
    needs = {canonicalize_name(need.name): need.specifier for need in map(Requirement, declared["install_requires"])}
    assert not needs.keys() - used and all(needs.values())
    assert "0.25.1" not in needs["tantivy"] and "0.12.3" not in needs["orbax-checkpoint"]


def test_the_quick_tests_install_nothing_that_only_slow_ones_need(declared):
    assert not {"nbclient", "ipykernel", "transformers[serving]"} & set(declared["extras_require"]["test"])
