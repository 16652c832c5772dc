import contextlib
import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from envs.maths import CHECK_SECONDS, calculator, math_equal
from tests.helpers import ROOT


@pytest.mark.parametrize(
    ("reply", "gold"),
    [
        (r"So \boxed{\frac{6}{8}}.", "0.75"),
        (r"\boxed{3}, no wait, \boxed{4}", "4"),
        (r"$\boxed 4$, of 9", "4"),
        (r"\boxed{\{1, 2\}}", r"\{2,1\}"),
        (r"\boxed{1 \text{ or } -2}", "-2, 1"),
        (r"\boxed{x = 3}", "3"),
        (r"\boxed{5\text{ cm}^2}", "5"),
        ("6 times 7, so the answer is 42.", "42"),
        ("48 + 24\n#### 72", "72"),
        ("She pays $1,000 in all.", "1000"),
        ("So $x^2+1$ it is", "1+x^2"),
        ("72.0", "72"),
    ],
)
def test_equal_answers_pass(reply, gold):
    assert math_equal(reply, gold) is True


@pytest.mark.parametrize(
    ("reply", "gold"),
    [
        (r"\boxed{3}, no wait, \boxed{4}", "3"),
        (r"\boxed{3}, no wait, \boxed{4", "3"),
        (r"It is 3: \boxed{}", "3"),
        ("sqrt(4)", "4"),
        ("2 x", "2"),
        ("2 xy", "2"),
        ("3 million", "3"),
        ("It is not 3", "3"),
        ("-3", "3"),
        ("", ""),
        ("1" * 10**6, "1"),
    ],
    ids=lambda text: text[:30],
)
def test_other_answers_fail(reply, gold):
    assert math_equal(reply, gold) is False


@pytest.mark.parametrize(
    "hedge",
    ["3 or 4", "3, 4", "3;4", r"3 \text{ or } 4", r"3 \text{ or 4}", r"3\text{ (maybe 4)}", "x=3, x=4", "3$ or $4"],
)
def test_a_hedge_matches_neither_value(hedge):
    assert not any(math_equal(reply, gold) for reply in (hedge, rf"\boxed{{{hedge}}}") for gold in "34")


@given(st.fractions(-1000, 1000, max_denominator=50), st.integers(1, 9))
def test_fractions_compare_by_value(x, scale):
    reply = rf"\boxed{{\frac{{{x.numerator * scale}}}{{{x.denominator * scale}}}}}"
    assert math_equal(reply, str(x)) and not math_equal(reply, str(x + 1))


@pytest.mark.slow
def test_a_hung_check_off_the_main_thread_fails_in_time_and_harms_no_later_one():
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(math_equal, "3/4", "0.75").result()
        assert not thread.submit(math_equal, "8^{8^{8^8}}", "0.75").result(CHECK_SECONDS + 2)
        assert thread.submit(math_equal, "3/4", "0.75").result()


def test_an_unguarded_script_runs_once_and_imports_neither_math_verify_nor_jax(tmp_path):
    (tmp_path / "script.py").write_text(
        "import sys\nfrom envs.rewards import math_equal\n"
        "print(math_equal('3/4', '0.75'), {'math_verify', 'jax'} & set(sys.modules))\n"
    )
    env = os.environ | {"PYTHONPATH": str(ROOT)}
    run = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert (run.stdout, run.stderr) == ("True set()\n", "")


@pytest.mark.slow
def test_works_in_a_notebook():
    import nbclient
    import nbformat

    cell = nbformat.v4.new_code_cell(
        "from envs.isolate import isolated\nfrom envs.maths import math_equal\n"
        "def double(x): return 2 * x\nprint(math_equal('3/4', '0.75'), isolated(double)(4))"
    )
    nbclient.NotebookClient(nbformat.v4.new_notebook(cells=[cell]), resources={"metadata": {"path": ROOT}}).execute()
    assert "".join(output.text for output in cell.outputs) == "True 8\n"


@pytest.mark.slow
def test_math500_solutions_match_their_own_answers_and_not_the_next(data):
    rows = json.loads((data / "math500/math500_test.json").read_text())
    start = time.monotonic()
    own = sum(math_equal(row["solution"], row["answer"]) for row in rows)
    seconds = time.monotonic() - start
    pairs = [(a, b) for a, b in zip(rows, rows[1:] + rows[:1], strict=True) if a["answer"] != b["answer"]]
    shifted = [(a["answer"], b["answer"]) for a, b in pairs if math_equal(a["solution"], b["answer"])]
    print(f"own: {own} of {len(rows)} in {seconds:.1f} s; shifted: {shifted} of {len(pairs)}")
    assert own >= 495 and len(shifted) <= 2


@pytest.mark.parametrize(
    ("expression", "result"),
    [("0.1+0.2", "0.3"), ("48/2", "24"), ("2^10", "1024"), ("1,200*.5", "600"), ("9**.5", "3"), ("(-1)**10**99", "1")],
)
def test_calculator_is_exact(expression, result):
    assert calculator(expression) == result


@pytest.mark.parametrize(
    "expression",
    [
        "9**9**9",
        ".5**9**99",
        "9**-9**9",
        "1e999",
        "9**300*9**300",
        "1/0",
        "(-1)**.5",
        "abs(1)",
        "2(3)",
        "()",
        "1+" * 999,
    ],
    ids=lambda text: text[:20],
)
def test_calculator_refuses_quickly(expression):
    start = time.process_time()
    with pytest.raises(ValueError):
        calculator(expression)
    assert time.process_time() - start < 0.5


@given(
    st.recursive(
        st.integers(-99, 99).map(str),
        lambda part: st.builds("({} {} {})".format, part, st.sampled_from("+-*"), part),
        max_leaves=12,
    )
)
def test_calculator_agrees_with_python(expression):
    assert calculator(expression) == str(eval(expression))


@given(st.text() | st.text("0129.e+-*/%()^, "))
def test_calculator_raises_only_value_errors(text):
    with contextlib.suppress(ValueError):
        float(calculator(text))
