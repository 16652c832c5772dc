"""What a batch of episodes says about a run, and the warnings that its history calls for."""

import json
import math
import typing
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from envs.protocol import Call, End
from rl.groups import by_group
from sampling.episode import Episode

CALL_ERRORS = typing.get_args(typing.get_args(Call.__annotations__["error"])[0])
WINDOW = 5
"""Steps over which a warning's sign must hold."""
LARGE_GAP = {"float32": 1e-3, "bfloat16": 0.1}
"""For each compute type, a `logp_gap` that its rounding does not explain."""


def summarise(episodes: Sequence[Episode]) -> dict[str, float]:
    """Means over episodes, counts of faults, and the same means for each part of a mixture."""
    calls = [call for episode in episodes for turn in episode.turns for call in turn.calls]
    errors, ends = Counter(call.error for call in calls), Counter(episode.end for episode in episodes)
    row = {
        **_means(episodes),
        **{f"end/{end}": ends[end] / len(episodes) for end in typing.get_args(End)},
        **{f"faults/{error}": errors[error] for error in CALL_ERRORS},
        "faults/clipped": sum(episode.clipped for episode in episodes),
        "faults/invalid": sum(not episode.valid for episode in episodes),
        "same_call": _same_call(episodes),
        "malformed": (errors["malformed"] + errors["unknown_tool"] + errors["bad_arguments"]) / max(len(calls), 1),
    }
    for suite in sorted({e.task.info["suite"] for e in episodes if "suite" in e.task.info}):
        part = _means([episode for episode in episodes if episode.task.info.get("suite") == suite])
        row.update({f"suite/{suite}/{name}": value for name, value in part.items()})
    return row


def _means(episodes: Sequence[Episode]) -> dict[str, float]:
    """A metric is a mean over all episodes, so one that failed counts as 0. Rewards are over the valid ones."""
    valid, row = [episode for episode in episodes if episode.valid], defaultdict[str, float](float)
    for episode in episodes:
        for name, value in {
            "turns": len(episode.turns),
            "policy_tokens": len(episode.policy_tokens("turn")),
            **episode.metrics,
        }.items():
            row[name] += value
    row = defaultdict(float, {name: total / len(episodes) for name, total in row.items()})
    for episode in valid:
        for rewards in (*(turn.rewards for turn in episode.turns), episode.rewards):
            for name, paid in rewards.items():
                row[f"rewards/{name}"] += (paid or 0) / len(valid)
    row["reward"] = float(np.mean([episode.reward() for episode in valid])) if valid else math.nan
    if valid:
        row["entropy"] = float(np.concatenate([episode.policy_tokens("entropy") for episode in valid]).mean())
    if best := [episode.policy_tokens("logp") for episode in valid if episode.reward() > row["reward"]]:
        row["logp_rewarded"] = float(np.concatenate(best).mean())
    return dict(row)


def _same_call(episodes: Sequence[Episode]) -> float:
    """The share of calls that were also made, word for word, for another question."""
    calls = [
        (json.dumps([call.name, dict(call.args)], sort_keys=True, default=str), episode.task.question)
        for episode in episodes
        for turn in episode.turns
        for call in turn.calls
        if call.error != "malformed"
    ]
    questions = Counter(call for call, _ in set(calls))
    return sum(questions[call] > 1 for call, _ in calls) / max(len(calls), 1)


def pass_at_k(episodes: Sequence[Episode]) -> dict[str, float]:
    """For k of 1, 2, 4 and so on, and all samples: the chance that k of a task's samples hold an exact match."""
    groups = by_group(episodes)
    size = len(groups[0])
    if size < 2 or not any("exact_match" in episode.metrics for episode in episodes):
        return {}
    wrong = [sum(episode.metrics.get("exact_match", 0) < 1 for episode in group) for group in groups]
    ks = sorted({size, *(2**n for n in range(size.bit_length()))})
    return {f"pass@{k}": float(np.mean([1 - math.comb(n, k) / math.comb(size, k) for n in wrong])) for k in ks}


def warnings(rows: Sequence[Mapping[str, float | None]], dtype: str) -> Iterator[str]:
    """What looks wrong in the newest training rows, each with its likely cause."""

    def means(name: str) -> np.ndarray:
        values = np.array([row.get(name) or 0.0 for row in rows])
        return np.convolve(values, np.ones(WINDOW) / WINDOW, "valid") if len(rows) >= WINDOW else np.zeros(1)

    if rows[-1].get("nonfinite"):
        yield (
            "A gradient was not finite, and its update was skipped. "
            "Lower optimizer.learning_rate, or check the rewards' scale."
        )
    if rows[-1].get("end/prompt"):
        yield "Some prompts do not fit sampling.max_context. They are counted in end/prompt and not trained on."
    if len(rows) >= WINDOW and all(row.get("faults/invalid") for row in rows[-WINDOW:]):
        yield (
            "Every recent step has invalid episodes, which leave the baseline and the loss. "
            "If a reward fails on what the policy did, such as giving no answer, the gradient is biased: pay a number."
        )
    gap = means("logp_gap")
    if gap[-1] > LARGE_GAP[dtype] or gap[-1] > max(10 * gap[0], 1e-4):
        yield (
            "logp_gap is large or growing: sampler and trainer disagree, likely by rounding. "
            "Set loss.mismatch_cap=2 or model.dtype=float32."
        )
    if means("no_signal")[-1] > 0.999:
        yield (
            "No group has any signal: each task's episodes earn the same. "
            "The tasks are too easy or too hard, or the format needs warmup.steps."
        )
    if rows[-1].get("end/length") == 1 or means("end/length")[-1] + means("end/context")[-1] > 0.5:
        yield "Most episodes are truncated. Raise sampling.max_turn_tokens or sampling.max_context."
    if (use := means("tool_use")).max() > 0.2 and use[-1] < use.max() / 4:
        yield (
            "Tool use has collapsed: answering directly pays as well as calling. "
            "Pay for useful calls with a turn reward."
        )
    if (entropy := means("entropy"))[-1] < entropy.max() / 20:
        yield (
            "Entropy has collapsed, so groups hardly differ. "
            "Unless the task is solved, lower optimizer.learning_rate or set loss.kl."
        )
