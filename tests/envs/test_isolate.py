import inspect
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import psutil
import pytest

from envs.isolate import isolated
from envs.protocol import Reply, Task
from envs.runtime.extras import require
from envs.tool_env import ToolEnv
from tests.helpers import ROOT


def gone(pid):
    for _ in range(200):
        try:
            if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
                return True
        except psutil.NoSuchProcess:
            return True
        time.sleep(0.025)
    return False


def make_tool():
    def act(what: str, seconds: float = 0.0) -> int:
        """Misbehaves on request."""
        time.sleep(seconds)
        while what == "loop":
            pass
        if what == "exit":
            os._exit(3)
        if what == "raise":
            raise KeyError("no such thing")
        return os.getpid()

    return act


def test_keeps_name_signature_and_docstring():
    act = make_tool()
    tool = isolated(act)
    assert (tool.__name__, tool.__doc__, inspect.signature(tool)) == ("act", act.__doc__, inspect.signature(act))


def test_worker_is_reused_after_an_exception_and_replaced_after_a_loop_or_crash():
    tool = isolated(make_tool(), timeout=0.5)
    first = tool("pid")
    with pytest.raises(KeyError, match="no such thing"):
        tool("raise")
    assert tool(what="pid") == first != os.getpid()
    with pytest.raises(TimeoutError):
        tool("loop")
    assert not psutil.pid_exists(first)
    with pytest.raises(ChildProcessError, match="status 3"):
        tool("exit")
    idle = tool("pid")
    psutil.Process(idle).kill()
    assert gone(idle)
    assert tool("pid") not in (first, idle)


def test_an_episode_goes_on_after_a_loop_and_a_crash():
    env = ToolEnv(Task("t", "?"), tools=[isolated(partial(make_tool(), seconds=0.0), timeout=0.5)])
    steps = [env.step(Reply(f"<act>{what}</act>"), str) for what in ("loop", "exit", "raise", "pid")]
    assert [step.calls[0].error for step in steps] == ["timeout", "crashed", "raised", None]


def test_workers_are_bounded_and_neither_queueing_nor_start_up_counts_as_time():
    tool = isolated(make_tool(), timeout=0.5, workers=2, setup=lambda: time.sleep(0.6))
    with ThreadPoolExecutor(12) as threads:
        pids = set(threads.map(lambda _: tool("pid", 0.1), range(12)))
    assert len(pids) == 2
    assert tool("pid") in pids  # They outlive the threads that started them.
    del tool
    assert all(gone(pid) for pid in pids)


def test_each_thread_gets_its_own_result_from_a_coroutine():
    async def square(x):
        return x * x

    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(isolated(square, workers=2), range(200))) == [x * x for x in range(200)]


def test_an_exception_that_cannot_be_rebuilt_keeps_its_text():
    def fail():
        class Odd(Exception):
            def __init__(self, a, b):
                super().__init__(f"{a} and {b}")

        raise Odd(1, 2)

    with pytest.raises(RuntimeError, match="Odd: 1 and 2"):
        isolated(fail)()


def test_a_tool_from_a_config_file_loaded_by_path(tmp_path):
    from ml_collections.config_flags import config_flags

    (tmp_path / "mine.py").write_text("SCALE = 3\ndef helper(x): return SCALE * x\ndef tool(x): return helper(x)\n")
    assert isolated(config_flags._LoadConfigModule("config_by_path", str(tmp_path / "mine.py")).tool)(2) == 6


def test_sigkill_of_an_unguarded_script_leaves_no_child_even_inside_a_c_call(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import os, subprocess\n"
        "from envs.isolate import isolated\n"
        "os.register_at_fork(before=lambda: print('forked', flush=True))\n"
        "print('script', flush=True)\n"
        "def stuck(n):\n"
        "    child = subprocess.Popen(['sleep', '60'])\n"
        "    print('stuck', flush=True)\n"
        "    return n ** n ** n\n"
        "isolated(stuck, timeout=60)(9)\n"
    )
    env = os.environ | {"PYTHONPATH": str(ROOT)}
    with subprocess.Popen([sys.executable, script], stdout=subprocess.PIPE, text=True, env=env) as parent:
        lines = [parent.stdout.readline(), parent.stdout.readline()]
        children = psutil.Process(parent.pid).children(recursive=True)
        parent.kill()
    assert lines == ["script\n", "stuck\n"]
    assert len(children) == 3
    assert all(gone(child.pid) for child in children)


@pytest.mark.parametrize("limits", [{"timeout": 0}, {"timeout": float("nan")}, {"workers": 0}])
def test_impossible_limits_are_refused(limits):
    with pytest.raises(ValueError, match=next(iter(limits))):
        isolated(len, **limits)


def test_a_missing_extra_says_how_to_install_it_even_from_a_worker():
    with pytest.raises(ModuleNotFoundError, match=r"pip install '\.\[maths\]'"):
        isolated(len, setup=lambda: require("no_such_module", "maths"))("")
