"""Workloads of exact token counts, played through the real sampler and update."""

import itertools
import re
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from random import Random

import jax
import numpy as np

from envs import Suite
from envs.protocol import Clip, End, Env, Outcome, Prompt, Reply, Step, Task
from models.backend import backend_of
from models.stopwatch import measuring
from rl import step
from rl.policy import Policy, load_policy, play
from rl.settings import SCRATCH, Packing, Settings
from rl.trainer import Trainer
from sampling.chat.tokens import Chat
from sampling.decoding.host_memory import peak_bytes
from sampling.episode import Episode
from sampling.settings import Request, Sampling


@dataclass(frozen=True)
class Workload:
    """Tasks x group episodes. Lengths are in tokens, chat glue included. Only prompts are shared between rows."""

    tasks: int
    group: int
    system: int
    task: int
    turns: int
    reply: int
    result: int

    @property
    def episodes(self) -> int:
        return self.tasks * self.group

    @property
    def shared(self) -> int:
        """The distinct tokens of all the prompts."""
        return self.system + self.tasks * self.task

    @property
    def unshared(self) -> int:
        """The tokens of an episode after its prompt."""
        return self.turns * (self.reply + self.result) - self.result

    def settings(self, base: Settings, slots: int | None = None) -> Settings:
        """Limits that just hold the workload, and a micro-batch of whole episodes that suits the device."""
        episodes, shared = self.episodes, self.shared
        usual = backend_of(jax.devices()[0]).defaults
        prefill, micro_batch = max(usual.prefill_tokens, 16 * episodes), usual.micro_batch
        sampling = Sampling(
            max_turns=self.turns,
            max_turn_tokens=self.reply,
            max_context=self.system + self.task + self.unshared,
            slots=slots or episodes,
            rows=min(episodes, 2 * (slots or episodes)),
            prefill_tokens=min(prefill, episodes * self.result),
            deterministic=base.sampling.deterministic,
        )
        whole = np.clip(micro_batch // self.unshared, 1, episodes)
        micro_batch = int(whole * self.unshared + (shared if whole == episodes else 0))
        model = replace(base.model, words=(*base.model.words, *WORDS)) if base.model.name == SCRATCH else base.model
        return replace(base, model=model, sampling=sampling, packing=Packing(shared=shared, micro_batch=micro_batch))


WORKLOADS = {
    "short": Workload(4, 8, 96, 32, 3, 24, 64),
    "long": Workload(1, 8, 96, 32, 8, 16, 64),
    "large": Workload(16, 8, 256, 128, 3, 128, 256),
    "crowd": Workload(64, 8, 96, 32, 101, 16, 64),
    "stragglers": Workload(4, 4, 24, 16, 3, 4, 16),
}
WORDS = tuple(" " + "".join(letters) for letters in itertools.product("abcdef", repeat=3))
"""Tokens for the noise, where the model has no tokenizer of its own."""


class Noise:
    """Random text of a known number of tokens."""

    def __init__(self, chat: Chat, workload: Workload) -> None:
        self.chat, self.workload, self.random = chat, workload, Random(0)
        words = [word for word in chat.spellings if re.fullmatch(" [a-z]{3,}", word)]
        self.words = [word for word in words if len(chat.encode_plain(word)) == 1]
        if not self.words:
            raise ValueError("model.name: the benchmark needs a tokenizer with tokens for whole words.")
        system, user = ({"role": role, "content": self.words[0]} for role in ("system", "user"))
        opening, marker = chat.of_prompt(Prompt([system, user])), chat.encode_plain(self.words[0])[0]
        shared = opening.index(marker, opening.index(marker) + 1)
        self.system = self.text(workload.system - shared + 1)
        self.question = workload.task - (len(opening) - shared) + 1
        self.result = workload.result - len(chat.of_prompt(Prompt([user], follows=0), ended=True)) + 1

    def text(self, tokens: int) -> str:
        return "".join(self.random.choices(self.words, k=tokens))

    def replies(self) -> list[list[int]]:
        """A script that forces the length of each turn. The engine still computes and samples every token."""
        texts = (self.text(self.workload.reply - 1) for _ in range(self.workload.turns))
        return [[*self.chat.encode_plain(text), self.chat.end_id] for text in texts]


class NoiseEnv(Env):
    """Answers every turn but the last with noise, after a wait of up to `latency` seconds. Pays at random."""

    def __init__(self, noise: Noise, latency: float, task: Task) -> None:
        self.noise, self.latency, self.task, self.turns = noise, latency, task, 0

    def reset(self) -> Prompt:
        return Prompt(
            [{"role": "system", "content": self.noise.system}, {"role": "user", "content": self.task.question}]
        )

    def step(self, reply: Reply, clip: Clip) -> Step:
        self.turns += 1
        if self.turns == self.noise.workload.turns:
            return Step()
        if self.latency:
            time.sleep(self.noise.random.uniform(0, self.latency))
        return Step([{"role": "user", "content": self.noise.text(self.noise.result)}])

    def score(self, end: End) -> Outcome:
        return Outcome({"noise": self.noise.random.random()})


def noise_requests(noise: Noise, repeat: int, latency: float = 0) -> list[Request]:
    """One step's episodes, on new tasks."""
    tasks = [Task(str(index), noise.text(noise.question)) for index in range(noise.workload.tasks)]
    return [
        Request(partial(NoiseEnv, noise, latency), task, group, sample, (repeat,), script=noise.replies())
        for group, task in enumerate(tasks)
        for sample in range(noise.workload.group)
    ]


def measure(workload: Workload, settings: Settings, latency: float, repeats: int, update: bool) -> dict[str, float]:
    """The median of some steps, after a short one that runs every program and is not counted."""
    rows = steps(workload, settings, load_policy(settings), latency, update, short_first=True)
    first, *later = itertools.islice(rows, repeats + 1)
    return {**medians(later), "compile_s": first.get("time/compile", 0.0), "peak_gb": peak_gb()}


def medians(rows: Sequence[dict[str, float]]) -> dict[str, float]:
    """Of each figure of some steps."""
    return {name: float(np.median([row[name] for row in rows])) for name in rows[0]}


def peak_gb() -> float:
    """The most memory that the first device has held, which for a CPU is this process's."""
    return ((jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use") or peak_bytes()) / 1e9


def steps(
    workload: Workload,
    settings: Settings,
    policy: Policy,
    latency: float = 0,
    update: bool = True,
    short_first: bool = False,
) -> Iterator[dict[str, float]]:
    """The figures of one step after another."""
    noise = Noise(policy.sampler.chat, workload)
    trainer = Trainer(settings, Suite((), (), partial(NoiseEnv, noise, 0)), policy.body)
    state = trainer.start(policy)

    def sample(repeat: int, latency: float = 0) -> tuple[list[Episode], dict[str, float]]:
        requests = noise_requests(noise, repeat, latency)
        if short_first and not repeat:  # It ends at a third turn that is too long.
            requests = [replace(r, script=[*r.script[:2], list(r.script[0][:-1]) * 2]) for r in requests]
        with measuring(whole="sample") as spent:
            episodes = play(state.policy, requests)
        return episodes, {"sample_s": spent.pop("time/sample"), **spent}

    for repeat in itertools.count():
        is_whole = repeat or not short_first
        episodes, row = sample(repeat)
        seconds, started = row["sample_s"], time.perf_counter()
        # Deterministic sampling never overlaps tools with the device, so this is then all that the host did.
        host = seconds - row["time/prefill"] - row["time/decode"]
        row |= {"host_s": host, "host_tokens_per_s": row["tokens/decode"] / host}
        if is_whole and {len(episode.segments[0].tokens) for episode in episodes} != {settings.sampling.max_context}:
            raise ValueError("model.name: this tokenizer does not give the workload's exact lengths.")
        if update:
            episodes = episodes if is_whole else episodes[:2]
            with measuring() as spent:
                episodes = trainer.with_values(state, episodes) if settings.critic.level else episodes
                credited = step.with_advantages(episodes, trainer.advantages(episodes))
                state, learned = step.update(trainer.run, state, credited)
            row |= {"step_s": seconds + time.perf_counter() - started, "logp_gap": learned["logp_gap"]}
            row |= {name: row.get(name, 0) + amount for name, amount in spent.items()}
        if latency and repeat:
            row["slow_tools_s"] = sample(repeat, latency)[1]["sample_s"]
            row["slow_tools_ratio"] = row["slow_tools_s"] / seconds
        yield row
