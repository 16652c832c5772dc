"""A credit's memory in a real run of the tiny model."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rl
from envs import Suite
from experiments import runs
from experiments.compare import compare
from experiments.viewer import view
from rl.credit import Credit, check_credit, dr_grpo
from sampling import Episode
from tests.helpers import tiny, whispers
from tests.helpers.episodes import episode
from tests.helpers.remembering import counted, no_episodes, running


def first_advantages(episodes):
    return [episode.annotations["advantage"]["values"][0] for episode in episodes]


def test_a_step_is_credited_by_the_memory_of_the_steps_before_it():
    trainer, state = tiny.started(tiny.settings(credit=running), tiny.policy())
    state, metrics, first = trainer.step(state)
    rewards = [episode.reward() for episode in first]
    assert first_advantages(first) == pytest.approx(rewards)
    assert (metrics["credit/total"], metrics["credit/count"]) == (pytest.approx(sum(rewards)), 8)

    before = jax.device_get(state)
    state, _, second = trainer.step(state)
    assert first_advantages(second) == pytest.approx([e.reward() - np.mean(rewards) for e in second])
    by_hand, _ = trainer.update(before, second, trainer.advantages(second, before))
    assert by_hand.memory == state.memory and state.memory["count"] == 16
    with pytest.raises(ValueError, match=r"advantages\(episodes, state\)"):
        trainer.advantages(second)

    shown = view(second, {"then": running.at(before.memory)}).html
    assert shown == view(second, {"then": None}).html
    assert "mine, before it has learned" in view(second, {"mine": running}).html


@pytest.mark.slow
def test_each_seat_has_a_memory_of_its_own():
    settings = tiny.settings(credit=running, seats={"ann": "policy", "bob": "policy"})
    trainer, state = tiny.started(settings, tiny.policy(), whispers.whispers())
    state, metrics, _ = trainer.step(state)
    assert metrics["credit/ann/total"] < 100 < 800 <= metrics["credit/bob/total"]
    assert max(map(abs, first_advantages(trainer.step(state)[2]))) < 10


@pytest.mark.slow
def test_each_suite_of_a_mixture_has_a_memory_of_its_own():
    tasks = [dataclasses.replace(task, info={"suite": name}) for task, name in zip(tiny.TASKS, "ab", strict=False)]
    trainer, state = tiny.started(tiny.settings(credit=running), tiny.policy(), Suite(tasks, [], tiny.Chatter))
    state, _, first = trainer.step(state)
    means = {name: np.mean([episode.reward() for episode in first if episode.suite == name]) for name in "ab"}
    second = trainer.step(state)[2]
    assert means["a"] != means["b"]
    assert first_advantages(second) == pytest.approx([episode.reward() - means[episode.suite] for episode in second])


def test_a_function_that_wraps_a_credit_with_a_memory_is_refused_since_that_would_never_learn():
    with pytest.raises(ValueError, match="the group holds none"):
        rl.advantages([episode(0, 0, 1), episode(0, 1, 0)], lambda group: running(group) / 2)


@pytest.mark.slow
def test_arms_with_and_without_a_memory_share_a_warm_up_and_their_runs_reopen(tmp_path):
    config = tiny.config(warmup__steps=1, **tiny.ONE_LAYER)
    compare(config, {"plain": "dr_grpo", "running": running, "fitted": "fitted"}, tmp_path, seeds=1)
    assert rl.load_metrics(tmp_path / "seed-0/fitted")[-2]["credit/lag_0"] >= 1
    config.credit = running
    assert runs.load(config, tmp_path / "seed-0/running")[1].memory["count"] == 16
    assert runs.load(config, tmp_path / "seed-0/fitted")[1].memory["count"] == 0
    config.credit = "dr_grpo"
    assert runs.load(config, tmp_path / "seed-0/running")[1].memory is None


def summed_sketches(memory, groups):
    return groups.annotations["sketch"].sum((0, 1, 2))


@pytest.mark.parametrize(("size", "factor"), [(64, 2), (300, 1)])
def test_an_update_gets_the_samplers_sketches_at_the_size_that_it_asks_for(size, factor):
    credit = dr_grpo().replace(init=lambda: jnp.zeros(size), update=summed_sketches, sketch=size)
    trainer, state = tiny.started(tiny.settings(credit=credit), tiny.policy())
    state, _, episodes = trainer.step(state)
    total = np.concatenate([episode.sketches for episode in episodes]).sum(0)
    assert total.all()
    np.testing.assert_allclose(state.memory, factor * np.pad(total, (0, 44))[:size], atol=1e-3)


def test_a_credit_that_updates_first_sees_its_own_batch_once():
    trainer, state = tiny.started(tiny.settings(credit=running.replace(updates_first=True)), tiny.policy())
    state, _, episodes = trainer.step(state)
    rewards = np.array([episode.reward() for episode in episodes])
    assert first_advantages(episodes) == pytest.approx(rewards - rewards.mean(), abs=1e-5)
    assert state.memory["count"] == 8 and rewards.mean() != 0


def test_a_loop_of_ones_own_needs_no_state_and_no_sketches_for_the_default_credit():
    trainer, state = tiny.started(tiny.settings(credit=rl.settings.Settings.credit), tiny.policy())
    episodes = [Episode.from_json(own.to_json()) for own in trainer.sample(state.policy, 1)]
    advantages = trainer.advantages(episodes)
    np.testing.assert_array_equal(np.concatenate(advantages), np.concatenate(rl.advantages(episodes, "reward_to_go")))
    larger = [dataclasses.replace(own, group=0, sample=number) for number, own in enumerate(episodes)]
    state, metrics = trainer.update(state, larger, advantages)
    assert metrics["grad_norm"] > 0 and metrics["credit/lag_1"] == 1


def with_update(update):
    return dr_grpo().replace(init=no_episodes, update=update)


def reads_invalid(memory, groups):
    return memory | {"total": jnp.nansum(groups.outcome_rewards["format"])}


def divides_by_the_count(memory, groups):
    return counted(memory, groups) | {"total": counted(memory, groups)["total"] / groups.valid.sum()}


def branches(memory, groups):
    return counted(memory, groups) if groups.valid.any() else memory


def fails_later(group):
    return dr_grpo().trajectory(group) * jnp.sqrt(1.0 - group.memory["count"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("credit", "finding"),
    [
        (with_update(reads_invalid), "leak: an invalid episode changes the memory"),
        (with_update(divides_by_the_count), "NaN: update .* no valid episode"),
        (
            with_update(lambda memory, groups: memory | {"total": 1 / groups.valid.sum()}),
            "infinity for a batch with no",
        ),
        (with_update(lambda memory, groups: memory | {"count": groups.num_turns}), "width: more padding"),
        (with_update(lambda memory, groups: memory | {"count": groups.last_turn().sum()}), "These are several groups"),
        (with_update(branches), "jit: update fails"),
        (with_update(lambda memory, groups: memory | {"total": np.random.rand()}), "chance: two calls of update"),
        (with_update(lambda memory, groups: memory | {"count": 0.5}), r"expected the types and shapes .*int32\[\]"),
        (with_update(counted).replace(trajectory=fails_later), "NaN: it returns NaN"),
        (running.replace(metrics=lambda memory: {"all": np.ones(2)}), "metrics: it returns"),
    ],
)
def test_check_credit_finds_the_faults_of_a_memory(credit, finding):
    with pytest.raises(ValueError, match=finding):
        check_credit(credit)


@pytest.mark.parametrize("leaf", ["text", np.array(["a", "b"]), object(), np.zeros(0), jax.random.key(0)])
def test_a_memory_that_no_checkpoint_could_hold_is_refused_by_its_name(leaf):
    with pytest.raises(ValueError, match=r"(?s)Credit\.init returned .* as memory\['odd'\]"):
        running.replace(init=lambda: {"count": 0.0, "odd": leaf}).at()


def test_half_a_memory_is_refused():
    with pytest.raises(ValueError, match=r"needs both Credit\.init and Credit\.update"):
        Credit(dr_grpo().trajectory, update=counted)
    with pytest.raises(ValueError, match="expected the types and shapes"):
        running.at({"total": 0.0})
