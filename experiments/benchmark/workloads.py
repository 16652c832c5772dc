"""Workloads of exact token counts, timed through the real sampler and update, and the hardware's limits for them."""

import contextlib
import dataclasses
import itertools
import re
import time
import timeit
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from random import Random

import jax
import jax.numpy as jnp
import numpy as np

from envs.protocol import Clip, End, Env, Outcome, Prompt, Reply, Step, Suite, Task
from models.architecture import Architecture
from models.backend import backend_of
from models.devices import peak_bytes
from models.head import precision
from models.stopwatch import measuring
from rl.groups import with_advantages
from rl.policy import Policy, load_policy, sample_episodes
from rl.settings import SCRATCH, Batch, Packing, Settings
from rl.state import State
from rl.trainer import Trainer
from sampling.chat.tokens import ChatTokenizer
from sampling.episode import Request
from sampling.settings import Sampling

STEPS = 12
FASTEST, SLOWEST = 0.05, 20.0
"""A call takes over `t` seconds with the chance `sqrt(FASTEST / t)`, until it times out. The median is 0.2."""


@dataclass(frozen=True)
class Workload:
    """Tasks x group episodes. Lengths are in tokens, chat glue included. Only prompts are shared between rows.

    Attributes:
        reply: The length of a reply, or its median if there is a `spread`.
        spread: The standard deviation of the logarithm of a reply's length.
        context: If it is given, this is `sampling.max_context`, and the run chooses its own cache, rows and chunks.
    """

    tasks: int
    group: int
    system: int
    task: int
    turns: int
    reply: int
    result: int
    spread: float = 0.0
    context: int | None = None

    @property
    def episodes(self) -> int:
        """Counts the episodes of a step."""
        return self.tasks * self.group

    @property
    def shared(self) -> int:
        """Counts the distinct tokens of all the prompts."""
        return self.system + self.tasks * self.task

    @property
    def unshared(self) -> int:
        """Counts the tokens of an episode after its prompt, if its replies have the length `reply`."""
        return self.turns * (self.reply + self.result) - self.result

    def reply_lengths(self) -> np.ndarray:
        """Returns the tokens of each reply, as [episodes, turns]. They are the same in every step."""
        factors = np.random.default_rng(0).lognormal(0, self.spread, (self.episodes, self.turns))
        return np.clip(self.reply * factors, 2, Sampling.max_turn_tokens - 1).astype(int)

    def own_tokens(self) -> np.ndarray:
        """Counts the tokens of each episode after its prompt, as [episodes]."""
        return self.reply_lengths().sum(1) + (self.turns - 1) * self.result

    def settings(self, base: Settings, slots: int | None = None) -> Settings:
        """Returns `base` with this workload's limits.

        With no `context`, the limits just hold the workload, and a micro-batch has whole episodes.
        """
        model = replace(base.model, words=(*base.model.words, *WORDS)) if base.model.name == SCRATCH else base.model
        longest_reply, longest = int(self.reply_lengths().max()), self.system + self.task + int(self.own_tokens().max())
        if self.context:
            sampling = replace(
                base.sampling,
                max_turns=self.turns,
                max_turn_tokens=longest_reply,
                max_context=max(self.context, longest),
                slots=slots or base.sampling.slots,
            )
            return replace(base, model=model, sampling=sampling, batch=Batch(tasks=self.tasks, group=self.group))
        episodes, shared = self.episodes, self.shared
        usual = backend_of(jax.devices()[0]).defaults
        prefill, micro_batch = max(usual.prefill_tokens, 16 * episodes), usual.micro_batch
        sampling = Sampling(
            max_turns=self.turns,
            max_turn_tokens=longest_reply,
            max_context=longest,
            slots=slots or episodes,
            rows=min(episodes, 2 * (slots or episodes)),
            prefill_tokens=min(prefill, episodes * self.result),
            deterministic=base.sampling.deterministic,
        )
        whole = np.clip(micro_batch // self.unshared, 1, episodes)
        micro_batch = int(whole * self.unshared + (shared if whole == episodes else 0))
        return replace(base, model=model, sampling=sampling, packing=Packing(shared=shared, micro_batch=micro_batch))


WORKLOADS = {
    "short": Workload(4, 8, 96, 32, 3, 24, 64),
    "long": Workload(1, 8, 96, 32, 8, 16, 64),
    "large": Workload(16, 8, 256, 128, 3, 128, 256),
    "tail": Workload(32, 8, 256, 128, 3, 150, 256, spread=0.9, context=Sampling.max_context),
    "32k": Workload(1, 4, 256, 128, 62, 32, 480, context=31_648),
    "crowd": Workload(64, 8, 96, 32, 101, 16, 64),
    "stragglers": Workload(4, 4, 24, 16, 3, 4, 16),
}
WORDS = tuple(" " + "".join(letters) for letters in itertools.product("abcdef", repeat=3))
"""Tokens for the noise, where the model has no tokenizer of its own."""


class Noise:
    """Random text of a known number of tokens."""

    def __init__(self, chat: ChatTokenizer, workload: Workload) -> None:
        self.chat, self.workload, self.random = chat, workload, Random(0)
        words = [word for word in chat.vocabulary if re.fullmatch(" [a-z]{3,}", word)]
        single = {word: ids[0] for word in words if len(ids := chat.encode_plain(word)) == 1}
        self.words, self.ids = list(single), list(single.values())
        if not self.words:
            raise ValueError("model.name: the benchmark needs a tokenizer with tokens for whole words.")
        system, user = ({"role": role, "content": self.words[0]} for role in ("system", "user"))
        opening, marker = chat.encode_prompt(Prompt([system, user])), self.ids[0]
        shared = opening.index(marker, opening.index(marker) + 1)
        self.system = self.text(workload.system - shared + 1)
        self.question = workload.task - (len(opening) - shared) + 1
        self.result = workload.result - len(chat.encode_prompt(Prompt([user], follows=0), ended=True)) + 1

    def text(self, tokens: int) -> str:
        """Draws a text of exactly so many tokens."""
        return "".join(self.random.choices(self.words, k=tokens))

    def replies(self, lengths: Iterable[int]) -> list[list[int]]:
        """Draws token ids that force the length of each turn. The engine still computes and samples every token."""
        return [[*self.random.choices(self.ids, k=length - 1), self.chat.end_id] for length in lengths]


class NoiseEnv(Env):
    """Answers every turn but the last with noise, after a wait of up to `latency` seconds. Pays at random."""

    def __init__(self, noise: Noise, latency: float, task: Task) -> None:
        self.noise, self.latency, self.task, self.turns = noise, latency, task, 0

    def reset(self) -> Prompt:
        """Returns the shared system prompt and the task's question."""
        return Prompt(
            [{"role": "system", "content": self.noise.system}, {"role": "user", "content": self.task.question}]
        )

    def step(self, reply: Reply, clip: Clip) -> Step:
        """Answers with noise, or ends the episode after the workload's last turn."""
        self.turns += 1
        if self.turns == self.noise.workload.turns:
            return Step()
        if self.latency:
            time.sleep(self.noise.random.uniform(0, self.latency))
        return Step([{"role": "user", "content": self.noise.text(self.noise.result)}])

    def score(self, end: End) -> Outcome:
        """Pays a random reward."""
        return Outcome({"noise": self.noise.random.random()})


def noise_requests(noise: Noise, repeat: int, latency: float = 0) -> list[Request]:
    """Builds the requests for one step's episodes, on new tasks."""
    tasks = [Task(str(index), noise.text(noise.question)) for index in range(noise.workload.tasks)]
    scripts = map(noise.replies, noise.workload.reply_lengths())
    return [
        Request(partial(NoiseEnv, noise, latency), task, group, sample, (repeat,), script=next(scripts))
        for group, task in enumerate(tasks)
        for sample in range(noise.workload.group)
    ]


class _ScriptedTrainer(Trainer):
    """A trainer whose groups are a workload's. `batch(step)` makes them, and may be called ahead of a timing."""

    def __init__(self, settings: Settings, suite: Suite, policy: Policy, noise: Noise) -> None:
        super().__init__(settings, suite, policy.backbone)
        self.batch = lru_cache(settings.sampling.staleness + 2)(partial(noise_requests, noise))

    def make_requests(self, state: State, step: int, groups: Iterable[int], attempt: int = 0) -> list[Request]:
        return [request for group in groups for request in self.batch(step) if request.group == group]


def measure(workload: Workload, settings: Settings, latency: float, repeats: int, update: bool) -> dict[str, float]:
    """Returns the median figures of `repeats` steps, after a short one that compiles and is not counted."""
    rows = steps(workload, settings, load_policy(settings), latency, update, short_first=True)
    with contextlib.closing(rows):
        first, *later = itertools.islice(rows, repeats + 1)
    return {**medians(later), "compile_s": first.get("time/compile", 0.0), "peak_gb": peak_gb()}


def medians(rows: Sequence[dict[str, float]]) -> dict[str, float]:
    """Returns the median of each figure over some steps."""
    return {name: float(np.median([row.get(name, 0) for row in rows])) for name in rows[0]}


def peak_gb() -> float:
    """Returns the most memory that the first device has held, in GB. For a CPU, that is this process's."""
    return ((jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use") or peak_bytes()) / 1e9


def steps(
    workload: Workload,
    settings: Settings,
    policy: Policy,
    latency: float = 0,
    update: bool = True,
    short_first: bool = False,
) -> Generator[dict[str, float], None, None]:
    """Takes one step after another, and yields the times and token counts of each.

    Args:
        latency: If not 0, each step is also sampled with tools that take up to this many seconds.
        update: Whether to train on the episodes, or only to sample them.
        short_first: Whether the first step, which compiles, has shorter episodes. Under staleness it never has.
    """
    chat, staleness = policy.sampler.chat, settings.sampling.staleness
    if staleness and (latency or not update):
        raise ValueError("sampling.staleness overlaps whole steps, so it rules out --latency and --sample_only.")
    noise = Noise(chat, workload)
    brief = Noise(chat, replace(workload, turns=min(workload.turns, 2), reply=min(workload.reply, 4), spread=0))
    lengths = set((workload.system + workload.task + workload.own_tokens()).tolist())
    suite = Suite([Task("noise", "")], (), partial(NoiseEnv, noise, 0))  # A credit has a memory only for tasks.
    trainer = _ScriptedTrainer(settings, suite, policy, noise)
    state = trainer.start(policy)
    del policy  # The state's weights replace these.

    with contextlib.closing(trainer):
        for repeat in itertools.count():
            is_whole = bool(repeat or staleness or not short_first)
            if staleness:
                for ahead in range(staleness + 1):
                    trainer.batch(state.step + 1 + ahead)
                with measuring(whole="sample") as spent:
                    state, episodes = trainer.sample_batch(state)
            else:
                requests = noise_requests(noise if is_whole else brief, repeat)
                with measuring(whole="sample") as spent:
                    episodes = sample_episodes(state.policy, requests)
            seconds = spent.pop("time/sample")
            # Deterministic sampling never overlaps tools with the device, so this is then all that the host did.
            host = seconds - spent["time/prefill"] - spent["time/decode"]
            row = {"sample_s": seconds, **spent, "host_s": host, "host_tokens_per_s": spent["tokens/decode"] / host}
            if is_whole and not {len(episode.segments[0].tokens) for episode in episodes} <= lengths:
                raise ValueError("model.name: this tokenizer does not give the workload's exact lengths.")
            if update:
                episodes = episodes if is_whole else episodes[:2]
                if short_first and repeat == 1 and not settings.critic.level:
                    trainer.advantages(episodes, state)  # Credit compiles for the size of a batch, which is new here.
                with measuring(whole="learn") as spent:
                    episodes = trainer.with_values(state, episodes) if settings.critic.level else episodes
                    credited = with_advantages(episodes, trainer.advantages(episodes, state))
                    state, learned = trainer.update_weights(state, credited)
                    state = state.replace(step=state.step + 1)
                row |= {"step_s": seconds + spent.pop("time/learn"), "logp_gap": learned["logp_gap"]}
                row |= {name: row.get(name, 0) + amount for name, amount in spent.items()}
            if latency and repeat:
                requests = noise_requests(noise, repeat, latency)
                with measuring(whole="sample") as spent:
                    sample_episodes(state.policy, requests)
                row |= {"slow_tools_s": spent["time/sample"], "slow_tools_ratio": spent["time/sample"] / seconds}
            yield row


class Straggler(NoiseEnv):
    """Goes on after every reply. A task's calls take the same times in every run, in the order in which they come."""

    def __init__(self, noise: Noise, calls: Mapping[str, Iterator[int]] | None, task: Task) -> None:
        super().__init__(noise, 0, task)
        self.calls = calls

    def step(self, reply: Reply, clip: Clip) -> Step:
        """Answers with noise after a delay that has a heavy tail."""
        if not (messages := super().step(reply, clip).messages):
            return Step()
        if self.calls is not None:
            luck = Random(f"{self.task.id} {next(self.calls[self.task.id])}")
            time.sleep(min(FASTEST * luck.paretovariate(0.5), SLOWEST))
        return Step(prompt=Prompt(messages, follows=self.turns - 1))


def measure_stragglers(workload: Workload, settings: Settings, staleness: int) -> dict[str, float]:
    """Measures the episodes trained on in a second, over whole steps whose tools are sometimes very slow.

    A first step with instant tools compiles, and is not counted.
    """
    sampling = dataclasses.replace(
        settings.sampling,
        max_context=settings.sampling.max_context + workload.turns,  # A reply that is cut needs a token to close it.
        rows=workload.episodes * (staleness + 1),
        staleness=staleness,
        deterministic=False,
    )
    settings = dataclasses.replace(settings, sampling=sampling, batch=Batch(tasks=workload.tasks, group=workload.group))
    policy = load_policy(settings)
    noise = Noise(policy.sampler.chat, workload)
    tasks = [Task(str(index), noise.text(noise.question)) for index in range(STEPS * workload.tasks)]

    def run(state: State | None, steps: int, calls: Mapping[str, Iterator[int]] | None) -> tuple[State, list[dict]]:
        suite, rows = Suite(tasks, (), partial(Straggler, noise, calls)), []
        with contextlib.closing(Trainer(dataclasses.replace(settings, steps=steps), suite, policy.backbone)) as trainer:
            state = state or trainer.start(policy)
            for _ in range(steps):
                state, row, _ = trainer.step(state)
                rows.append(row)
        return dataclasses.replace(state, step=0), rows

    state, (first,) = run(None, 1, None)
    started = time.perf_counter()
    _, rows = run(state, STEPS, {task.id: itertools.count() for task in tasks})
    seconds = time.perf_counter() - started
    names = "time/tools", "time/update", "turns", "lag/mean", "tokens/prefill"
    means = {name: float(np.mean([row.get(name, 0) for row in rows])) for name in names}
    speed = {"episodes_per_s": STEPS * workload.episodes / seconds, "step_s": seconds / STEPS, "staleness": staleness}
    return speed | means | {"compile_s": first["time/compile"]}


def _best_seconds(function: Callable[[jax.Array], jax.Array], x: jax.Array, calls: int) -> float:
    """Returns a function's shortest time. Several calls are queued together, which hides the cost of launching."""
    compiled = jax.jit(function)
    return min(timeit.repeat(lambda: jax.block_until_ready([compiled(x) for _ in range(calls)]), number=1)) / calls


def matmul_peak(dtype: str) -> float:
    """Measures the FLOP/s of a large square matmul, times the number of devices."""
    size = 2048 if jax.default_backend() == "cpu" else 8192
    x = jax.random.normal(jax.random.key(0), (size, size), dtype)
    seconds = _best_seconds(lambda x: jnp.matmul(x, x, precision=precision(x.dtype)), x, calls=8)
    return 2 * size**3 / seconds * jax.device_count()


def bandwidth() -> float:
    """Measures the bytes a second at which one device reads and writes a large array."""
    x = jnp.ones(2**24 if jax.default_backend() == "cpu" else 2**29)
    return 2 * x.nbytes / _best_seconds(jnp.negative, x, calls=4)


def least_flop(model: Architecture, workload: Workload) -> float:
    """Counts the FLOP of a forward pass over each distinct token once, with the head at policy tokens only.

    Attention is not counted.
    """
    tokens, decoded = workload.shared + int(workload.own_tokens().sum()), int(workload.reply_lengths().sum())
    return 2 * (tokens * model.layers * model.layer_weights() + decoded * model.width * model.vocabulary)


def least_decoding_bytes(model: Architecture, workload: Workload, itemsize: int, overlapped: bool = False) -> float:
    """Counts the bytes that decoding must read if all the episodes are in one batch.

    Each decoding step reads the weights that it uses, and each distinct key and value, once. The longest episode
    decides the number of steps, unless batches are `overlapped`, as under `sampling.staleness`.
    """
    decoded = workload.reply_lengths().sum(1)
    steps = float(decoded.mean() if overlapped else decoded.max())
    rows = float(decoded.sum() / steps)
    mean_tokens = workload.shared + float(workload.own_tokens() @ decoded) / steps / 2
    weights = model.layers * model.layer_weights(rows) + model.width * model.vocabulary
    each_step = weights + model.keys_seen(mean_tokens) * 2 * model.kv_heads * model.head_size
    states = rows * model.state_size * 2 * 4  # Each is read and written, in float32.
    return steps * (each_step * itemsize + states)
