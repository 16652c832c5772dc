"""Each problem that `inspect` can name is planted in a task that a tiny model has been warmed up on."""

import functools
import subprocess
import sys

import jax
import pytest

from envs import Suite, Task, ToolEnv
from envs.rewards import evidence_found, exact_match
from experiments import runs
from experiments.config import changed, load_config
from experiments.inspection import command as inspect
from experiments.studies.arms import warmed_up
from tests.helpers import ROOT, tiny

COLOURS = "red", "tan"
WORDS = ("<look>", "</look>", "<answer>", "</answer>", "<result>", "</result>", *COLOURS)
TASKS = [Task(str(n), f"Box {n}?", (COLOURS[n % 2],)) for n in range(40)]


def look(box: str) -> str:
    """Looks."""
    return COLOURS[len(box) % 2]


def demonstrate(task, random):
    call = f"<look>{'x' * random.randint(1, 2)}</look>"
    return [call] * (random.random() < 0.8) + [f"<answer>{random.choice(COLOURS)}</answer>"]


def boxes(train=TASKS[8:], shown=demonstrate, **changes):
    options = {"tools": [look], "turn_rewards": {"found": evidence_found}, "outcome_rewards": {"right": exact_match}}
    return Suite(train, TASKS[:8], functools.partial(ToolEnv, **options | changes), shown)


def config(**keys):
    sizes = {"model__words": WORDS, "model__layers": 1, "sampling__max_turn_tokens": 8, "sampling__max_context": 64}
    warmup = {"warmup__steps": 60, "warmup__learning_rate": 1e-2, "warmup__examples": 4}
    return tiny.config(**{"suite": boxes, "credit": "reward_to_go", **sizes, **warmup, **keys})


@functools.cache
def warm_weights():
    return jax.device_get(warmed_up(config())[1].policy.params)


@pytest.fixture
def inspected(monkeypatch):
    """Inspects a changed task with the weights that were warmed up on the sound one."""
    load, weights = runs.load, warm_weights()

    def with_warm_weights(config, *_):
        trainer, state = load(config)
        return trainer, trainer.start(jax.tree.unflatten(jax.tree.structure(state.policy), jax.tree.leaves(weights)))

    monkeypatch.setattr(runs, "load", with_warm_weights)
    return lambda keys=(), **changes: inspect.inspect(
        config(suite=functools.partial(boxes, **changes), warmup__steps=0, **dict(keys))
    )


def renamed(box: str) -> str:
    """Looks."""
    return "red"


def failing(box: str) -> str:
    """Looks."""
    return {}[box]


def wordy(box: str) -> str:
    """Looks."""
    return look(box) + " and so on" * 9


failing.__name__ = wordy.__name__ = "look"
LONG = [Task(str(n), f"Box {n}?" + "?" * 100 * (n % 4 == 0), ("red",)) for n in range(8, 40)]
PLANTED = {
    "Prompts are too long": ("sampling.max_context", {"train": LONG}),
    "Replies are cut": ("sampling.max_turn_tokens", {"keys": {"sampling__max_turn_tokens": 2}}),
    "The context fills up": ("sampling.max_context", {"tools": [wordy]}),
    "Turns run out": ("sampling.max_turns", {"keys": {"sampling__max_turns": 1}}),
    "Results are cut": ("sampling.max_result_tokens", {"tools": [wordy], "keys": {"sampling__max_result_tokens": 8}}),
    "Calls do not parse": ("warmup.steps", {"tools": [renamed], "shown": None}),
    "A tool fails": ("KeyError", {"tools": [failing]}),
    "A reward raises": ("test_inspect.py", {"outcome_rewards": {"right": lambda t: len(t.answer) > 3}}),
    "A reward never varies": ("'typo' is 0", {"outcome_rewards": {"right": exact_match, "typo": lambda t: t == "red"}}),
    "All groups tie": ("batch.group", {"turn_rewards": {}, "outcome_rewards": {"r": lambda t: int(t.task.id) % 5 / 9}}),
    "Not answering pays": ("refuse", {"outcome_rewards": {"right": lambda t: (t.answer or "") in t.task.answers[0]}}),
    "Tasks are in both splits": ("2 of 8", {"train": [Task("x", " box 1?"), *TASKS[7:]]}),
}


@pytest.mark.slow
def test_a_sound_task_has_no_problem_and_the_command_shows_what_is_trained(inspected, monkeypatch, tmp_path, capsys):
    monkeypatch.setattr("experiments.cli.load_config", lambda *_: config(warmup__steps=0))
    monkeypatch.setattr(sys, "argv", ["inspect", f"--out={tmp_path / 'page.html'}"])
    inspect.main()
    shown = capsys.readouterr().out
    assert "⟦<look>x" in shown and "</look>⟧" in shown and "A step takes about" in shown
    assert "Nothing was found" in shown and (tmp_path / "page.html").read_text().count('class="tc-episode') == 16


@pytest.mark.slow
@pytest.mark.parametrize("name", PLANTED)
def test_a_planted_problem_is_named_with_its_remedy(name, inspected):
    words, changes = PLANTED[name]
    found = {problem.name: problem for problem in inspected(**changes).problems}
    assert name in found and words in " ".join(found[name]), found


@pytest.mark.slow
def test_a_cost_that_outweighs_an_attempt_pays_for_silence(inspected):
    costly = {"right": exact_match, "length": lambda t: -sum(turn.reply.tokens for turn in t.turns) / 2}
    (problem,) = inspected(outcome_rewards=costly).problems
    assert problem.name == "Not answering pays" and "on average" in problem.seen


@pytest.mark.slow
def test_an_environment_that_raises_is_named(inspected):
    found = inspected(compact=lambda transcript: 1 / 0).problems
    assert any(problem.name == "Episodes fail" and "ZeroDivisionError" in problem.seen for problem in found)


@pytest.mark.slow
@pytest.mark.parametrize(("guide", "name"), [(False, "The prompt does not name the tool"), (True, "No tool is called")])
def test_an_untrained_model_that_makes_no_call_is_told_from_a_prompt_that_names_no_tool(guide, name):
    untrained = config(warmup__steps=0, template__guide=guide, sampling__max_context=256, model__words=())
    assert name in [problem.name for problem in inspect.inspect(untrained).problems]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["cues", "lab", "gem", "textarena", "signalling", "kuhn", "dilemma"])
def test_a_shipped_config_of_a_tiny_model_has_no_problem(name):
    assert not inspect.inspect(changed(load_config(name), {"mesh.fsdp": 1})).problems


@pytest.mark.slow
@pytest.mark.parametrize("name", ["almanac", "almanac_agent", "textworld", "squad", "briefing"])
def test_a_shipped_config_of_smollm2_has_no_problem(name, data):
    config = changed(load_config(name), {"mesh.fsdp": 1})
    if name == "squad":
        config.data.path = str(next(data.rglob("dev-v1.1.json")))
    assert not inspect.inspect(config).problems


@pytest.mark.slow
def test_a_misspelt_measure_is_refused_as_training_would(inspected):
    with pytest.raises(ValueError, match="'rigth' is no metric"):
        inspected({"eval__metric": "rigth"})


def test_the_command_does_not_hide_pythons_inspect_from_a_command_that_is_run_by_its_path():
    code = "import inspect; inspect.signature(print)"
    subprocess.run([sys.executable, "-S", "-c", code], cwd=ROOT / "experiments", check=True)
