"""A config as frozen records, one for each section. docs/reference.md describes every key."""

import dataclasses
import math
import os
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import optax

from envs.protocol import Suite
from models.backend import KERNELS, Backend, backend_of
from models.families import read_architecture
from rl.losses import LOSSES, PolicyLoss, default_mismatch_cap
from sampling.settings import Forks, Sampling, Seats, Template, at_least

SCRATCH = "scratch"
AUTO = "auto"


def _one_of(key: str, value: str, known: Collection[str]) -> None:
    if value not in known:
        raise ValueError(f"{key}={value!r} is not known: expected one of {', '.join(known)}.")


def _check_step_limit(section: str, limit: float | None) -> None:
    if limit is not None and not 0 < limit < math.inf:
        raise ValueError(f"{section}.step_limit={limit} is not valid: expected a number above 0, or None for no limit.")


@dataclass(frozen=True, kw_only=True)
class Model:
    """The `model.*` keys. `name` is a hub id, a folder, or "scratch" for random weights of a given size."""

    name: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    revision: str | None = None
    tokenizer: str | None = None
    init: str | None = None
    init_step: int | str | None = None
    dtype: str = AUTO
    attention: str = AUTO
    remat: bool | None = None
    lora_rank: int = 0
    layers: int = 2
    width: int = 64
    words: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        _one_of("model.dtype", self.dtype, (AUTO, "float32", "bfloat16"))
        _one_of("model.attention", self.attention, (AUTO, *KERNELS))
        at_least("model.", self, lora_rank=0)
        if self.init_step is not None and self.init is None:
            raise ValueError(f"model.init_step={self.init_step!r} needs model.init, the workdir whose step it is.")

    @property
    def stores_base(self) -> bool:
        """Whether checkpoints hold the frozen weights too, since `name` alone cannot give them again."""
        return bool(self.init and self.lora_rank)


@dataclass(frozen=True, kw_only=True)
class Mesh:
    """The `mesh.*` keys: the number of devices on each axis, where -1 takes all that are left."""

    data: int = 1
    fsdp: int = -1
    tensor: int = 1


@dataclass(frozen=True, kw_only=True)
class Batch:
    """The `batch.*` keys: the tasks in a step, the episodes of each, and the rounds of dynamic sampling."""

    tasks: int = 4
    group: int = 8
    resample: int = 0

    def __post_init__(self) -> None:
        at_least("batch.", self, tasks=1, group=1, resample=0)


@dataclass(frozen=True, kw_only=True)
class Packing:
    """The `packing.*` keys: how many tokens a device takes at once, in shared prefixes and in a micro-batch."""

    shared: int | None = None
    micro_batch: int | None = None

    def __post_init__(self) -> None:
        at_least("packing.", self, shared=1, micro_batch=1)


@dataclass(frozen=True, kw_only=True)
class Loss:
    """A clip that is None is that of `kind`. A `mismatch_cap` of None is the default, and 0 turns the weight off."""

    kind: str | Callable = "clip"
    clip_low: float | None = None
    clip_high: float | None = None
    kl: float = 0.0
    mismatch_cap: float | None = None
    score_centering: bool = False
    aggregation: str = "constant"
    episode_tokens: int = 256
    drop_truncated: bool = False

    def __post_init__(self) -> None:
        if isinstance(self.kind, str):
            _one_of("loss.kind", self.kind, LOSSES)
        _one_of("loss.aggregation", self.aggregation, ("token", "episode", "constant"))
        if self.score_centering and callable(self.kind):
            raise ValueError("loss.score_centering needs a built-in loss.kind, since it must know the loss's gradient.")
        at_least("loss.", self, clip_low=0, clip_high=0, kl=0, episode_tokens=1)
        if self.mismatch_cap and not self.mismatch_cap >= 1:
            raise ValueError(f"loss.mismatch_cap={self.mismatch_cap} is not valid: expected at least 1, or 0 for none.")

    @property
    def clips(self) -> tuple[float, float]:
        """The `clip_low` and `clip_high` that are used and stored."""
        low, high = LOSSES[self.kind if isinstance(self.kind, str) else "clip"].clips
        return low if self.clip_low is None else self.clip_low, high if self.clip_high is None else self.clip_high

    def build(self) -> PolicyLoss:
        """Makes the loss that these keys describe."""
        # No two partials are equal, so a function whose globals changed in a notebook is traced again.
        kind = self.kind if isinstance(self.kind, str) else partial(self.kind)
        low, high = self.clips
        cap = default_mismatch_cap(kind) if self.mismatch_cap is None else self.mismatch_cap
        return PolicyLoss(kind, 1 - low, 1 + high, self.kl, cap, self.score_centering)


@dataclass(frozen=True, kw_only=True)
class Optimizer:
    """The `optimizer.*` keys. With no `learning_rate`, `rl.rates` gives one that suits the model."""

    learning_rate: float | None = None
    step_limit: float | None = 0.03
    ramp_steps: int = 0
    schedule: str | Callable = "constant"
    transform: optax.GradientTransformation | None = None
    updates: int = 1
    minibatches: int = 1
    b1: float = 0.9
    b2: float = 0.99
    weight_decay: float = 0.0
    clip: float = 1.0

    def __post_init__(self) -> None:
        at_least("optimizer.", self, learning_rate=0, ramp_steps=0, updates=1, b1=0, b2=0, weight_decay=0, clip=1e-9)
        at_least("optimizer.", self, minibatches=1)
        _check_step_limit("optimizer", self.step_limit)
        if isinstance(self.schedule, str):
            _one_of("optimizer.schedule", self.schedule, ("constant", "cosine", "linear"))
        if max(self.b1, self.b2) >= 1:
            raise ValueError(f"optimizer.b1={self.b1} and optimizer.b2={self.b2} must be below 1.")


@dataclass(frozen=True, kw_only=True)
class Critic:
    """The `critic.*` keys. With no `level` there is no critic. With no `learning_rate` it has the policy's."""

    level: str | None = None
    learning_rate: float | None = None
    transform: optax.GradientTransformation | None = None
    updates: int = 1
    warmup_steps: int = 0
    whiten: bool = True

    def __post_init__(self) -> None:
        if self.level is not None:
            _one_of("critic.level", self.level, ("turn", "token"))
        at_least("critic.", self, learning_rate=0, updates=1, warmup_steps=0)


@dataclass(frozen=True)
class RewardModel:
    """An entry of `reward_models`, where a path alone will not do.

    Attributes:
        path: A workdir of `experiments.reward_model`, or the folder or hub id of a sequence classifier.
        level: "turn" or "outcome". By default it is what the model was trained for, and "outcome" for a classifier.
        weight: A factor on what it pays.
        max_context: An episode of more tokens, as this model reads it, ranks last. By default it is twice
            `sampling.max_context`.
    """

    path: str | os.PathLike
    level: str | None = None
    weight: float = 1.0
    max_context: int | None = None

    def __post_init__(self) -> None:
        if self.level is not None:
            _one_of("RewardModel.level", self.level, ("turn", "outcome"))
        if not math.isfinite(self.weight):
            raise ValueError(f"RewardModel.weight={self.weight} is not valid: expected a finite number.")
        at_least("RewardModel.", self, max_context=2)


@dataclass(frozen=True, kw_only=True)
class Warmup:
    """The `warmup.*` keys, for the supervised steps before RL."""

    steps: int = 0
    examples: int = 8
    learning_rate: float | None = None
    step_limit: float | None = 0.2
    path: str | None = None
    best: float = 0.1

    def __post_init__(self) -> None:
        at_least("warmup.", self, steps=0, examples=1, learning_rate=0)
        _check_step_limit("warmup", self.step_limit)
        if not 0 < self.best <= 1:
            raise ValueError(f"warmup.best={self.best} is not valid: expected more than 0 and at most 1.")


@dataclass(frozen=True, kw_only=True)
class Eval:
    """The `eval.*` keys, for the scores on held-out tasks."""

    metric: str | None = None
    every: int = 0
    tasks: int = 256
    sampled_tasks: int = 64
    samples: int = 1
    top_k: int = 0
    top_p: float = 1.0
    by: str | tuple[str, ...] = ()

    def __post_init__(self) -> None:
        at_least("eval.", self, every=0, tasks=0, sampled_tasks=0, samples=1, top_k=0)
        if not 0 < self.top_p <= 1:
            raise ValueError(f"eval.top_p={self.top_p} is not valid: expected more than 0 and at most 1.")

    @property
    def columns(self) -> list[str]:
        """The columns of `Task.info` that `by` names. In a text, commas separate them."""
        return [name for name in (self.by.split(",") if isinstance(self.by, str) else self.by) if name.strip()]


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    """The `checkpoint.*` keys: how often a run saves, and how many checkpoints it keeps."""

    every: int = 50
    keep: int = 2

    def __post_init__(self) -> None:
        at_least("checkpoint.", self, every=0, keep=2)


@dataclass(frozen=True, kw_only=True)
class Log:
    """The `log.*` keys: what a run stores and shows besides its metrics."""

    episodes_every: int = 1
    show_every: int = 10
    profile_step: int | None = None
    trackers: tuple[Callable, ...] = ()

    def __post_init__(self) -> None:
        at_least("log.", self, episodes_every=0, show_every=0, profile_step=1)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """A whole config. `suite` is called with the keys of `data` that are not None."""

    suite: Callable[..., Suite] | None = None
    data: Mapping[str, Any] = field(default_factory=lambda: {"path": None})
    seed: int = 0
    steps: int = 100
    credit: str | Callable = "fitted"
    curriculum: object = None
    stages: tuple[Callable, ...] = ()
    annotate: tuple[Callable, ...] = ()
    group_rewards: Mapping[str, Callable] = field(default_factory=dict)
    reward_models: Mapping[str, str | os.PathLike | RewardModel] = field(default_factory=dict)
    seats: Seats = field(default_factory=dict)
    snapshot_every: int = 0
    model: Model = field(default_factory=Model)
    template: Template = field(default_factory=Template)
    mesh: Mesh = field(default_factory=Mesh)
    sampling: Sampling = field(default_factory=Sampling)
    forks: Forks = field(default_factory=Forks)
    batch: Batch = field(default_factory=Batch)
    packing: Packing = field(default_factory=Packing)
    loss: Loss = field(default_factory=Loss)
    optimizer: Optimizer = field(default_factory=Optimizer)
    critic: Critic = field(default_factory=Critic)
    warmup: Warmup = field(default_factory=Warmup)
    eval: Eval = field(default_factory=Eval)
    checkpoint: Checkpoint = field(default_factory=Checkpoint)
    log: Log = field(default_factory=Log)

    def __post_init__(self) -> None:
        at_least("", self, seed=0, steps=0, snapshot_every=0)
        self._check_seats()
        for name, entry in self.reward_models.items():
            if not isinstance(entry, str | os.PathLike | RewardModel):
                raise ValueError(f"reward_models.{name}={entry!r} is not valid: expected a path or an rl.RewardModel.")
        if self.eval.metric in (*self.reward_models, *self.group_rewards):
            raise ValueError(
                f"eval.metric={self.eval.metric!r} must be a metric or a reward of the environment itself."
            )
        if self.seed >= 2**32:
            raise ValueError(f"seed={self.seed} is not valid: expected less than 2**32.")
        if self.optimizer.minibatches > self.batch.tasks:
            raise ValueError(
                f"optimizer.minibatches={self.optimizer.minibatches} is more than batch.tasks={self.batch.tasks}, "
                "and a minibatch holds whole groups."
            )
        if self.sampling.staleness and self.batch.resample:
            raise ValueError("batch.resample cannot be used with sampling.staleness, which trains on every group.")
        if self.curriculum is not None and (self.sampling.staleness or self.batch.resample or self.batch.group < 2):
            raise ValueError(
                "A curriculum chooses each step's tasks from the groups of the step before. So it needs batch.group of "
                "2 or more, and rules out batch.resample and sampling.staleness, which choose tasks in other ways."
            )
        if self.critic.level and self.forks.values:
            raise ValueError("critic.level and forks.values both give the values that credit reads. Set only one.")
        if self.largest_group > 4096:
            raise ValueError("batch.group, forks.tree and forks.depth allow more than 4,096 episodes of one task.")

    @property
    def largest_group(self) -> int:
        """The most trained episodes that one task can have: its samples, and the leaves of their trees."""
        return self.batch.group * self.forks.leaves(self.sampling.max_turns)

    def seats_played_by(self, *roles: str) -> list[str]:
        """Returns the sorted names of the seats that have one of these values in `seats`."""
        return sorted(name for name, role in self.seats.items() if role in roles)

    def _check_seats(self) -> None:
        for name, role in self.seats.items():
            if not re.fullmatch(r"\w+", name, re.ASCII):
                raise ValueError(f"seats has the name {name!r}; expected letters, digits and underscores.")
            if not callable(role) and role not in ("policy", "own", "frozen"):
                raise ValueError(f"seats.{name}={role!r} is not valid: expected policy, own, frozen or a function.")
        if self.seats and not self.seats_played_by("policy"):
            raise ValueError("One of `seats` must be 'policy'. For two separate models, set the other to 'own'.")
        if self.seats and (self.forks.tree > 1 or self.forks.values):
            raise ValueError("A game cannot fork, so `seats` rules out forks.*. Take values from a critic.")
        if self.snapshot_every and not self.seats_played_by("frozen"):
            raise ValueError(f"snapshot_every={self.snapshot_every} needs a seat in `seats` that is 'frozen'.")


def compute_type(settings: Settings, backend: Backend | None = None) -> str:
    """Returns `model.dtype`, or if that is "auto" the default of a back end, such as this process's devices."""
    if settings.model.dtype != AUTO:
        return settings.model.dtype
    return (backend or backend_of(jax.devices()[0])).defaults.dtype


def within_positions(settings: Settings, config: dict) -> Settings:
    """Returns the settings, with the default `sampling.max_context` cut to the positions in a model's `config`."""
    if settings.sampling.max_context != Sampling.max_context:
        return settings
    context = min(Sampling.max_context, read_architecture(config).max_positions)
    return dataclasses.replace(settings, sampling=dataclasses.replace(settings.sampling, max_context=context))
