"""The request for an episode, its finished record, and its stored form. Sampled ids are the record, and text a view."""

import dataclasses
import enum
import hashlib
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from envs.faults import LONGEST, printable
from envs.game import Game
from envs.masking import masked_data, masked_error
from envs.protocol import Call, End, Outcome, Refused, Reply, Rewards, Step, Task, Transcript, Turn, Whose
from sampling.settings import Forks, Seats

POLICY_FAULT = "policy_fault"
"""The outcome reward that ranks an episode last in its group, after the policy has made it fail."""
LARGEST_REWARD = 1e12
"""Credit and the gradient square their numbers in float32, where much larger ones overflow."""
NO_FORKS = Forks()
_ONLY_IF_SET = "seat", "fault", "heard", "last_state", "info"
"""Fields that few episodes have, and that are not stored where they are None."""


@dataclass(frozen=True)
class Request:
    """One episode to sample, or one play of a game if it has `seats`.

    Attributes:
        env: Makes the environment for a task.
        group: The task's index in its batch. `sample` is the episode's index within that group.
        draw: Names the batch, as (seed, purpose, step, attempt), for the episode's random key.
        script: For each turn, tokens that the policy is made to emit before it samples freely.
        rank: Episodes of a lower rank decode first.
    """

    env: Callable[[Task], Any]
    task: Task
    group: int = 0
    sample: int = 0
    draw: tuple[int | str, ...] = ()
    forks: Forks = NO_FORKS
    script: Sequence[Sequence[int]] = ()
    rank: int = 0
    seats: Seats = dataclasses.field(default_factory=dict)

    @property
    def branches(self) -> bool:
        """Whether the episode is copied before some of its turns, for a tree or for probes."""
        return self.forks.tree > 1 or self.forks.values > 0

    def key(self, branch: tuple) -> np.ndarray:
        """Returns the random key, as uint32 [2], of one branch of the episode. `branch` is `()` for the root.

        It is a hash of `draw`, `group`, `sample` and `branch` alone, so it does not depend on the task, slot, host or
        timing.
        """
        name = " ".join(map(str, (*self.draw, self.group, self.sample, branch)))
        return np.frombuffer(hashlib.blake2b(name.encode(), digest_size=8).digest(), "<u4")

    def make_env(self) -> Any:
        """Returns a new environment for the task, which has not been reset.

        Raises:
            Refused: It is a game and there are no `seats`, or the reverse. The environment is closed first.
        """
        env = self.env(self.task)
        if isinstance(env, Game) == bool(self.seats):
            return env
        env.close()
        if self.seats:
            raise Refused(f"`seats` is set, but the environment {type(env).__name__} is not an envs.Game.")
        raise Refused(f"{type(env).__name__} is a game, so `seats` must say who plays each of its seats.")


class Source(enum.IntEnum):
    """Who wrote a token. Only `POLICY` tokens are trained on. `FORCED` ones close a thinking block over its budget."""

    PROMPT = 0
    POLICY = 1
    OBSERVATION = 2
    FORCED = 3


@dataclass(frozen=True, eq=False)
class Segment:
    """One append-only context. Each field has an entry for each token.

    Attributes:
        turn: The turn that a token belongs to, or that it answers; -1 in the first prompt.
        logp: The sampler's log-prob of a policy token, and 0 for the others. `entropy` likewise.
        text: The text that each token completes, for display.
        routes: The experts [tokens, layers, active] that the sampler sent its first tokens to, for the update to
            replay. They are not stored, since they are many times the size of the rest.
        top: Under score centering, the ids and the log-probs [policy tokens, K] of the sampler's likeliest tokens in
            the place of each policy token. They are not stored either.
    """

    tokens: np.ndarray
    source: np.ndarray
    turn: np.ndarray
    logp: np.ndarray
    entropy: np.ndarray
    text: tuple[str, ...]
    routes: np.ndarray | None = dataclasses.field(default=None, metadata={"stored": False})
    top: tuple[np.ndarray, ...] | None = dataclasses.field(default=None, metadata={"stored": False})

    @classmethod
    def of(cls, fields: Mapping[str, Any]) -> "Segment":
        """Makes a segment from plain lists, by the names of its fields.

        `routes` and `top` may be missing or empty, and are then None. Otherwise each is a list of consecutive chunks,
        which are concatenated: arrays for `routes`, and (ids, log-probs) pairs for `top`.
        """
        whole = {name: np.array(fields[name], np.int32) for name in ("tokens", "source", "turn")}
        real = {name: np.array(fields[name], np.float32) for name in ("logp", "entropy")}
        routes = np.concatenate(fields["routes"]) if fields.get("routes") else None
        top = tuple(map(np.concatenate, zip(*fields["top"], strict=True))) if fields.get("top") else None
        return cls(**whole, **real, text=tuple(fields["text"]), routes=routes, top=top)


@dataclass(frozen=True)
class ScoredTurn(Turn):
    """A turn with its rewards.

    Attributes:
        state: Turns that faced the same situation have the same one.
        heard: In a game, what its seat was told just before it, without any system message.
        info: The `info` of its step, if that had any.
    """

    rewards: Rewards = dataclasses.field(default_factory=dict)
    state: str = ""
    heard: str | None = None
    info: Mapping[str, float] | None = None


@dataclass(frozen=True, eq=False)
class Episode:
    """One attempt at a task.

    Attributes:
        group: The task's index in its batch. Episodes are grouped by this, never by the task's id.
        sample: The episode's index in its group.
        branch: A (turn, index) pair for each fork on the way to this episode. Earlier turns are its parent's.
        probe: The episode only measures the value of the state where it was forked, and is not trained on.
        rewards: The outcome rewards. One that was not scored is None, and so is such a metric.
        error: What went wrong, if anything did. `fault` says whose doing that was.
        clipped: How many tool results were cut to the limit.
        annotations: The numbers that `annotated` has added, by name.
        seat: In a game, the seat that it was played from. The episodes of one play share `group` and `sample`.
        last_state: The state in which it ran out of turns or context, if its environment named one.
        timed_out: The function whose missed deadline is its `error`. This is not stored.
        sketches: The sampler's sketch of each turn's gradient, [turns, D]. They are not stored either.
    """

    task: Task
    group: int
    sample: int
    branch: tuple[tuple[int, int], ...]
    probe: bool
    segments: tuple[Segment, ...]
    turns: tuple[ScoredTurn, ...]
    rewards: Rewards
    metrics: Mapping[str, float | None]
    end: End
    error: str | None = None
    clipped: int = 0
    annotations: Mapping[str, Mapping[str, Any]] = dataclasses.field(default_factory=dict)
    seat: str | None = None
    fault: Whose | None = None
    last_state: str | None = None
    timed_out: str | None = dataclasses.field(default=None, metadata={"stored": False})
    sketches: np.ndarray | None = dataclasses.field(default=None, repr=False, metadata={"stored": False})

    @property
    def valid(self) -> bool:
        """Whether the episode counts: its total reward is finite, and it has no error or has been ranked last.

        An episode that failed by the policy's fault is not valid until it has been given the reward `POLICY_FAULT`.
        """
        is_ranked = self.fault == "policy" and POLICY_FAULT in self.rewards
        return (self.error is None or is_ranked) and bool(np.isfinite(self.reward()))

    @property
    def suite(self) -> str:
        """Its task's `info["suite"]`, which a mixture sets. It is empty if the task has no such entry."""
        return str(self.task.info.get("suite", ""))

    @property
    def kind(self) -> tuple[str | None, str]:
        """Its seat, and its suite in a mixture. Episodes of another kind have other rewards and metrics."""
        return self.seat, self.suite

    @property
    def group_key(self) -> tuple[int, str]:
        """Its group, and its seat in a game. Credit compares an episode with the others that have this key."""
        return self.group, self.seat or ""

    @property
    def batch_key(self) -> tuple:
        """What tells it from every other episode of its batch. A batch is sorted by this."""
        return *self.group_key, self.sample, self.branch

    @property
    def num_policy_tokens(self) -> int:
        """How many tokens the policy sampled, over all segments."""
        return len(self.policy_tokens("turn"))

    def reward(self, from_turn: int = 0) -> float:
        """Returns the sum of the rewards from a turn on, with the outcome's. It is NaN if one was not scored."""
        paid = [*(turn.rewards for turn in self.turns[from_turn:]), self.rewards]
        return float(np.sum(np.array([value for rewards in paid for value in rewards.values()], float)))

    def paid(self) -> dict[str, float]:
        """Returns each reward's total over the turns and the outcome, by name. One that was not scored is NaN."""
        totals: dict[str, float] = {}
        for rewards in (*(turn.rewards for turn in self.turns), self.rewards):
            for name, value in rewards.items():
                totals[name] = totals.get(name, 0.0) + (math.nan if value is None else value)
        return totals

    def policy_tokens(self, field: str) -> np.ndarray:
        """Returns a field of `Segment`, such as "logp", at the tokens that the policy sampled, over all segments.

        The result is one array [policy tokens]. `field` is "tokens", "source", "turn", "logp" or "entropy".
        """
        policy = int(Source.POLICY)  # NumPy takes several times as long to compare with an enum.
        parts = [getattr(segment, field)[segment.source == policy] for segment in self.segments]
        return np.concatenate(parts or [np.zeros(0, np.int32)])

    def annotated(self, name: str, per: Literal["episode", "turn", "boundary", "token"], values: Any) -> "Episode":
        """Returns a copy with some numbers, which a credit finds in `Group.annotations[name]`, padded with zeros.

        Args:
            name: An earlier annotation of this name is replaced.
            per: What each number belongs to. There is one more "boundary" than there are turns.
            values: One number for the episode, or one for each turn, boundary or policy token.

        Raises:
            ValueError: `values` does not have the shape that `per` calls for.
        """
        turns, array = len(self.turns), np.asarray(values, float)
        shapes = {"episode": (), "turn": (turns,), "boundary": (turns + 1,), "token": self.policy_tokens("turn").shape}
        if array.shape != shapes.get(per):
            raise ValueError(f"Annotation {name!r}, per {per!r}, has shape {array.shape}; expected one of {shapes}.")
        return dataclasses.replace(self, annotations={**self.annotations, name: {"per": per, "values": array.tolist()}})

    def failed(self, fault: Whose, error: str, timed_out: str | None = None) -> "Episode":
        """Returns a copy that is marked with an error, in place of any earlier one. Its rewards and `end` are kept.

        Args:
            fault: With "world" the episode is left out of training. With "policy" a later stage ranks it last.
            timed_out: The name of the function that missed its deadline, if that is the error.
        """
        return dataclasses.replace(self, fault=fault, error=error, timed_out=timed_out)

    def transcript(self) -> Transcript:
        """Returns the episode as a reward function sees it: the task, the turns as text, and how it ended."""
        return Transcript(self.task, self.turns, self.end)

    def to_json(self) -> dict[str, Any]:
        """Returns plain data, which `from_json` reads back. It leaves out the fields that are not stored.

        In free-form data such as `task.info`, tuples and arrays come back as lists, and keys and any values that JSON
        cannot hold come back as strings.
        """
        return _plain(self)

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Episode":
        """Makes an episode from what `to_json` returned."""
        turns = (
            {**turn, "reply": Reply(**turn["reply"]), "calls": tuple(Call(**call) for call in turn["calls"])}
            for turn in data["turns"]
        )
        rebuilt: dict[str, Any] = {
            "task": Task(**{**data["task"], "answers": tuple(data["task"]["answers"])}),
            "branch": tuple(map(tuple, data["branch"])),
            "segments": tuple(map(Segment.of, data["segments"])),
            "turns": tuple(ScoredTurn(**turn) for turn in turns),
        }
        return cls(**{**data, **rebuilt})


def scored_turn(reply: Reply, step: Step, state: str = "") -> ScoredTurn:
    """Returns the record of a turn: its reply, with the calls, rewards and info of the step that answered it.

    Credentials in the calls' results are masked. It raises `Refused` if `step.info` holds anything but numbers.
    """
    calls = tuple(dataclasses.replace(call, result=masked_data(call.result)) for call in step.calls)
    return ScoredTurn(reply, calls, None, _numbers(step.rewards), state, info=_info(step) or None)


def _info(step: Step) -> dict[str, float]:
    """Returns a step's `info` as floats by name, or an empty dict if it is None.

    Raises:
        Refused: It is not a mapping, or a value is not a number within `LARGEST_REWARD`. This stops the run.
    """
    given = {} if step.info is None else step.info
    if not isinstance(given, Mapping):
        raise Refused(f"Step.info is {given!r:.60}; expected numbers by name.")
    for name, value in given.items():
        is_number = np.isscalar(value) or getattr(value, "shape", None) == ()
        if not (is_number and np.asarray(value).dtype.kind in "biuf" and abs(float(value)) <= LARGEST_REWARD):
            raise Refused(f"Step.info[{name!r}] is {value!r:.60}; expected a number within ±{LARGEST_REWARD:g}.")
    return {name: float(value) for name, value in given.items()}


def make_episode(request: Request, turns: Sequence[ScoredTurn], end: End, outcome: Outcome, **fields: Any) -> Episode:
    """Returns the record of an episode that is over, with credentials masked in its task, answer and error.

    The outcome's answer goes on the last turn, and a metric that is not finite becomes None. An unusable reward marks
    the episode as failed, as in `with_cause`.

    Args:
        outcome: The environment's score. If it has `steps`, they replace the calls and rewards of the turns, and there
            must be one for each turn, or this raises `ValueError`.
        fields: Further fields of `Episode`, such as `segments`, which is empty by default.
    """
    if outcome.steps is not None:
        turns = [_judged_again(turn, step) for turn, step in zip(turns, outcome.steps, strict=True)]
    metrics, answer = _numbers(outcome.metrics), masked_data(outcome.answer)
    episode = Episode(
        task=_masked_task(request.task),
        group=request.group,
        sample=request.sample,
        turns=(*turns[:-1], *(dataclasses.replace(turn, answer=answer) for turn in turns[-1:])),
        rewards=_numbers(outcome.rewards),
        metrics={name: value if math.isfinite(value or 0) else None for name, value in metrics.items()},
        end=end,
        error=printable(masked_error(outcome.error[:LONGEST]), 1000) if outcome.error else None,
        fault=outcome.fault if outcome.error else None,
        timed_out=outcome.timed_out,
        **{"branch": (), "probe": False, "segments": (), **fields},
    )
    return with_cause(episode)


def _masked_task(task: Task) -> Task:
    """Returns the task with any credentials in it masked."""
    fields = task.id, task.question, task.answers, task.info
    return task if (hidden := masked_data(fields)) is fields else Task(*hidden)


def _judged_again(turn: ScoredTurn, step: Step) -> ScoredTurn:
    """Returns a turn with the calls and rewards of a step that `Outcome.steps` gave only at the end."""
    again = scored_turn(turn.reply, step, turn.state)
    return dataclasses.replace(again, info=again.info or turn.info)


def _numbers(rewards: Rewards) -> Rewards:
    """Returns rewards or metrics as floats, keeping any None."""
    return {name: None if value is None else float(value) for name, value in rewards.items()}


def with_cause(episode: Episode) -> Episode:
    """Returns the episode, or a copy that is marked as failed if a reward of a turn or of the outcome is unusable.

    A reward of None says that the world failed. One that is NaN or beyond `LARGEST_REWARD` is the policy's fault, which
    wins if there are both. An episode that already has an error is returned unchanged.
    """
    if episode.error is not None:
        return episode
    paid = [
        pair for rewards in (*(turn.rewards for turn in episode.turns), episode.rewards) for pair in rewards.items()
    ]
    for name, value in paid:
        if value is not None and not abs(value) <= LARGEST_REWARD:
            cause = f"it returned {value:g}, and a reward must lie within ±{LARGEST_REWARD:g}"
            return episode.failed("policy", f"The reward {name!r} was not scored: {cause}.")
    for name, value in paid:
        if value is None:
            return episode.failed("world", f"The reward {name!r} was not scored: it returned None.")
    return episode


def _plain(value: Any) -> Any:
    """Turns records and arrays into JSON data, without the fields that are not stored. Other objects become text."""
    if dataclasses.is_dataclass(value):
        fields = {f.name: getattr(value, f.name) for f in dataclasses.fields(value) if f.metadata.get("stored", True)}
        value = {name: item for name, item in fields.items() if item is not None or name not in _ONLY_IF_SET}
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    return value if value is None or isinstance(value, str | int | float) else str(value)
