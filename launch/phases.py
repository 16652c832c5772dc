"""The phases of a step: what each holds on a chip, which programs it runs, and whether those fit."""

import math
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from launch import hlo
from models.architecture import ATTENTION, STATE
from models.chips import GIB
from models.programs import Traces, compile_all
from rl.critic import CRITIC_GIVEN
from rl.policy import Policy
from rl.settings import Settings
from rl.trainer import make_learners
from rl.update.body import Body
from rl.update.heads import TokenHead, ValueHead
from rl.update.losses import POLICY_GIVEN, cross_entropy, squared_error
from rl.update.network import abstract_network, trace_head, trace_loss
from rl.update.optimizer import make_optimizer
from rl.update.passes import layers_of
from rl.update.scanned import Scanned
from sampling.decoding.layout import Layout
from sampling.settings import SHARED


@dataclass(frozen=True)
class Phase:
    """The bytes on each chip of the arrays that are held at one time, by name, and the programs that run meanwhile."""

    held: dict[str, int]
    programs: dict[str, jax.stages.Traced]


def per_chip(tree: Any) -> int:
    """The bytes of one chip's shards."""
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(tree))


def plan(settings: Settings, body: Body, layout: Layout, scorers: Sequence[Body] = ()) -> dict[str, Phase]:
    """Every program of a run, in its phase. The gradient comes first, as the likeliest not to fit.

    `scorers` are the bodies of the config's reward models.
    """
    learners = make_learners(settings, body)
    shapes = Policy(None, None, body, body.params, None)  # type: ignore[arg-type]
    players = {name: learner.shapes(shapes) for name, learner in learners.items()}
    player = players.pop(SHARED)
    optimizer = per_chip(player.optimizer)
    if settings.warmup.steps:  # It runs under AdamW, whatever the optimiser of RL.
        optimizer = max(optimizer, 2 * per_chip(body.params))
    always = {
        "weights": per_chip((body.params, body.base)),
        "adam": optimizer,
        "reference": per_chip(player.reference),
        "critic": per_chip(player.critic),
        "seats": per_chip(players),
        "reward_models": per_chip([abstract_network(scorer, ValueHead()).params for scorer in scorers]),
    }
    # The policy's gradient is gone before the critic's is made.
    learning = always | {"gradients": per_chip(body.params)}
    passing = learning | _held_by_a_pass(body, learning=True)
    if body.model.backend.scan_update:  # The layers' gradient leaves its stack before the optimiser steps.
        learning = learning | {"stacked_gradients": per_chip([body.params[name] for name in body.model.layer_names])}
    # With LoRA the sampler's copy is made from merged weights, which are as large as the base.
    copies = 1 + len(players)
    copied = always | {"merged": copies * per_chip(body.base), "sampler_weights": copies * per_chip(layout.weights())}
    sampling = copied | {"cache": per_chip(layout.pool()[ATTENTION]), "states": per_chip(layout.pool().get(STATE))}

    (update, steps), sampler = _update_programs(learners[SHARED], body), layout.trace()

    def take(*prefixes: str) -> dict[str, jax.stages.Traced]:
        return {name: sampler.pop(name) for name in list(sampler) if name.startswith(prefixes)}

    return {
        "gradient": Phase(passing, update),
        "optimizer": Phase(learning, steps),
        "copy": Phase(copied, take("empty stack", "load")),
        "decode": Phase(sampling, take("decode")),
        "prefill": Phase(sampling, sampler),
        **({"scoring": _scoring(always, scorers)} if scorers else {}),
    }


def _held_by_a_pass(body: Body, learning: bool) -> dict[str, int]:
    """The bytes of what a pass holds, besides the gradient of the weights."""
    counts, size = body.model.architecture.counts, body.packer.micro_batch

    def memory(kind: str) -> int:
        gradient = body.memory(kind, jnp.float32) if learning else ()
        return counts.get(kind, 0) * per_chip((body.memory(kind, body.model.dtype), gradient))

    held = {"trunk": memory(ATTENTION), "trunk_states": memory(STATE)}
    if not body.model.backend.scan_update:
        each = {kind: per_chip((body.hidden(size), body.saved(kind, size))) if learning else 0 for kind in counts}
        return held | {"activations": sum(counts[kind] * each[kind] for kind in counts) + max(each.values())}
    stack, _, tapes, _ = Scanned.shapes(body, learning)
    return held | {"activations": per_chip(tapes), "stacked_weights": per_chip(stack)}


def _scoring(always: dict[str, int], scorers: Sequence[Body]) -> Phase:
    """Reward models run one at a time, and only forward."""
    keys = max(sum(_held_by_a_pass(body, learning=False).values()) for body in scorers)
    programs = {
        f"{name} of reward model {number}": program
        for number, body in enumerate(scorers)
        for name, program in (layers_of(body).trace(body, False) | trace_head(body, ValueHead())).items()
    }
    return Phase(always | {"scorer_keys": keys}, programs)


def _update_programs(learner: Any, body: Body) -> tuple[Traces, Traces]:
    """The programs of the passes, and those of the optimisers."""

    def of(role: str, programs: Traces) -> Traces:
        return {f"{name} {role}": program for name, program in programs.items()}

    settings, head = learner.settings, learner.optimizer.head
    passes = layers_of(body).trace(body, True) | trace_loss(body, head, learner.loss, POLICY_GIVEN)
    only_forward = learner.loss.reads("reference") or learner.loss.reads("drift") or settings.optimizer.minibatches > 1
    if only_forward or settings.critic.level or settings.annotate:
        passes |= of("forward", layers_of(body).trace(body, False) | trace_head(body, head))
    steps = learner.optimizer.trace()
    if settings.warmup.steps:
        passes |= of("warm-up", trace_loss(body, TokenHead(1.0), cross_entropy, ["weight"]))
        if settings.optimizer.transform:
            steps |= of("warm-up", make_optimizer(body, head, settings.optimizer).trace())
    if settings.critic.level:
        value = ValueHead()
        passes |= of("critic", trace_head(body, value) | trace_loss(body, value, squared_error, CRITIC_GIVEN))
        steps |= of("critic", learner.critic_optimizer.trace())
    return passes, steps


def measure(phases: dict[str, Phase], capacity: float) -> tuple[dict[str, int], dict[str, dict], str | None]:
    """Each phase's peak in bytes, a description of each compiled program, and why the run does not fit, if it does not.

    Compiling stops as soon as something cannot fit.
    """
    peaks = {name: sum(phase.held.values()) for name, phase in phases.items()}
    if max(peaks.values()) > capacity:
        return peaks, {}, f"the arrays of {max(peaks, key=peaks.__getitem__)} alone are too large"
    code, described = 0, dict[str, dict]()
    for name, phase in phases.items():
        print(f"Compiling {len(phase.programs)} programs for {name}.", file=sys.stderr)
        try:
            programs = compile_all(phase.programs)
        except jax.errors.JaxRuntimeError as error:
            # A kernel that needs too much of a core's own memory is refused, however small the run.
            if "RESOURCE_EXHAUSTED" not in str(error) or re.search("[vs]mem|shared memory", str(error), re.I):
                raise
            peaks[name] = max(peaks[name], int(capacity) + 1)
            return peaks, described, f"the compiler ran out of memory in {name}: {str(error).splitlines()[0]}"
        for job, program in programs.items():
            if not (outputs := jax.tree.leaves(program.output_shardings)):
                continue  # With LoRA, there may be no gradient to allocate outside the layers.
            use: Any = program.memory_analysis()
            # What these kinds of program return is among the arrays that are held.
            is_held = job.startswith(("empty", "load", "unload"))
            results = 0 if is_held else use.output_size_in_bytes - use.alias_size_in_bytes
            peaks[name] = max(peaks[name], sum(phase.held.values()) + use.temp_size_in_bytes + results)
            code += use.generated_code_size_in_bytes
            text = program.as_text() or ""
            described[f"{name}/{job}"] = {
                "devices": outputs[0].num_devices,
                "kernel": hlo.has_kernel(text),
                "collectives": hlo.collectives(text),
                "overlapped": hlo.overlapped(text),
            }
        if peaks[name] + code > capacity:
            break
    peaks = {name: peak + code for name, peak in peaks.items()}  # Programs stay loaded between their runs.
    worst = max(peaks, key=peaks.__getitem__)
    return peaks, described, f"{worst} needs {peaks[worst] / GIB:.2f} GiB" if peaks[worst] > capacity else None


def advise(settings: Settings, layout: Layout, phases: dict[str, Phase], peaks: dict[str, int]) -> list[str]:
    """The changes that would shrink the phase that needs most memory, the one that aims at most bytes first."""
    name = max(peaks, key=peaks.__getitem__)
    sizes = phases[name].held | {name: peaks[name] - sum(phases[name].held.values())}
    model = layout.trainer
    narrow = [] if model.dtype == jnp.bfloat16 else ["Set model.dtype=bfloat16."]
    split = ["Raise mesh.tensor."] if model.mesh.shape["tensor"] < model.architecture.kv_heads else []
    spread = ["Set mesh.data=1 and mesh.fsdp=-1."] if model.mesh.shape["data"] > 1 else []
    adapt = [] if settings.model.lora_rank else ["Set model.lora_rank=16, to train adapters only."]
    remat = [] if settings.model.remat else ["Set model.remat=True."]
    tokens = layout.pages * model.backend.page
    cache = f"Set sampling.cache_tokens below {tokens}." if layout.pages > layout.row_pages else None
    remedies = {
        "weights": [*spread, "Choose a topology with more chips."],
        "adam": [*spread, *adapt],
        "gradients": [*spread, *adapt],
        "stacked_gradients": [*spread, *adapt],
        "stacked_weights": [*spread, *narrow],
        "reference": ["Set loss.kl=0."],
        "critic": [*spread, *adapt, "Set critic.level=None, with a credit that compares a group's episodes."],
        "seats": [*spread, *adapt, "Let more of the seats share the policy."],
        "reward_models": [*spread, "Choose a smaller reward model."],
        "scorer_keys": [*split, "Lower the reward model's max_context.", *narrow],
        "trunk": [*split, "Lower sampling.max_context or packing.shared.", *narrow],
        "trunk_states": [*split, "Lower sampling.max_context."],
        "activations": [*remat, "Lower packing.micro_batch.", *narrow],
        "sampler_weights": [*narrow, "Choose chips with more memory: a replica has at most one for each key head."],
        "cache": [cache or "Lower sampling.max_context.", *narrow],
        "states": ["Lower sampling.rows and sampling.slots."],
        "gradient": ["Lower packing.micro_batch.", *split],
        "prefill": ["Lower sampling.prefill_tokens."],
        "decode": ["Lower sampling.slots."],
    }
    large = [part for part in sorted(sizes, key=sizes.__getitem__, reverse=True) if sizes[part] > peaks[name] / 10]
    return list(dict.fromkeys(remedy for part in large for remedy in remedies.get(part, ())))
