"""Runs the passes of `rl.passes` over any number of sequences, in one compiled shape."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from models import lora
from models.sharding import abstract, shardings
from models.transformer import Params, Transformer, abstract_params
from rl import passes
from rl.losses import Objective, Tokens
from rl.packing import Pack, Packer, Scored
from sampling.memory import release_memory
from sampling.replica import Stopwatch


class Scorer:
    """Log-probs and gradients of a model. `params` and `base` are the shapes of what is trained and what is frozen."""

    def __init__(self, model: Transformer, packer: Packer, lora_rank: int) -> None:
        self.model, self.packer, self.lora_rank, self.spent = model, packer, lora_rank, Stopwatch()
        self.params, self.base = abstract_params(model), None
        if lora_rank:
            adapters = jax.eval_shape(lambda base: lora.initialise(base, lora_rank, jax.random.key(0)), self.params)
            self.params, self.base = jax.tree.map(lambda x: self._abstract(x), adapters), self.params
        empty = packer.empty()
        self._pack = Pack(
            jax.tree.map(lambda x: self._abstract(x, "rows"), empty.trunk),
            jax.tree.map(lambda x: self._abstract(x, None, "rows"), empty.micro),
            self._abstract(empty.used),
        )
        self._everywhere = self._pack.used.sharding
        self._programs: dict[str, jax.stages.Compiled] = {}
        self._zeros = jax.jit(lambda: jax.tree.map(jnp.zeros_like, self.params), out_shardings=shardings(self.params))

    def lower(self, kind: str | None) -> jax.stages.Lowered:
        """The gradient program for a kind of loss, or for None the program that gives log-probs alone."""
        if kind is None:
            program = jax.jit(functools.partial(passes.forward, self.model), out_shardings=self._everywhere)
            return program.lower(self.params, self.base, self._pack, 1.0)
        outputs = shardings(self.params), self._everywhere, self._everywhere
        program = jax.jit(functools.partial(passes.accumulate, self.model), donate_argnums=2, out_shardings=outputs)
        tokens = tuple(Tokens(*[entry.update(dtype=jnp.float32)] * 6) for entry in _entries(self._pack))
        objective = Objective(kind, 1.0, 1.0, 0.0, 0.0, 1.0, True)
        return program.lower(self.params, self.base, self.params, self._pack, tokens, objective)

    def program(self, kind: str | None) -> jax.stages.Compiled:
        """`lower(kind)`, compiled on first use."""
        if str(kind) not in self._programs:
            with self.spent.timing("compile"):
                self._programs[str(kind)] = _compiled(self.model, self.packer, self.lora_rank, kind)
        return self._programs[str(kind)]

    def logp(self, params: Params, base: Params | None, sequences: Sequence[Scored], temperature: float) -> np.ndarray:
        """The log-probs of all the scored tokens, one sequence after another."""
        program, logp = self.program(None), _blank(sequences)
        for pack in self.packer.pack(sequences):
            _scatter(logp, pack, program(params, base, _place(pack, self._pack), float(temperature)))
        return logp[:-1]

    def gradient(
        self, params: Params, base: Params | None, sequences: Sequence[Scored], tokens: Tokens, objective: Objective
    ) -> tuple[Params, float, np.ndarray]:
        """The gradient of the total loss, that loss, and the log-probs. `tokens` follows the order of `logp`."""
        program = self.program(objective.kind)
        release_memory()
        grads, loss, logp = self._zeros(), 0.0, _blank(sequences)
        padded = jax.tree.map(lambda x: np.append(x, 0).astype(np.float32), tokens)
        for pack in self.packer.pack(sequences):
            pair = tuple(
                jax.tree.map(lambda x, entry=entry, like=like: _place(x[entry], like), padded)
                for entry, like in zip(_entries(pack), _entries(self._pack), strict=True)
            )
            grads, part, values = program(params, base, grads, _place(pack, self._pack), pair, objective)
            loss += float(part)
            _scatter(logp, pack, values)
            real = sum(int((part.tree.first >= 0).sum()) for part in (pack.trunk, pack.micro))
            self.spent["tokens/trained"] += real
            self.spent["tokens/padding"] += pack.trunk.tokens.size + pack.micro.tokens[: pack.used].size - real
        return grads, loss, logp[:-1]

    def _abstract(self, x: Any, *axes: str | None) -> Any:
        return abstract(self.model.mesh, x.shape, x.dtype, *axes, *[None] * (x.ndim - len(axes)))


@functools.lru_cache(maxsize=4)  # The arms of a comparison would each trace the same programs.
def _compiled(model: Transformer, packer: Packer, lora_rank: int, kind: str | None) -> jax.stages.Compiled:
    return Scorer(model, packer, lora_rank).lower(kind).compile()


def _entries(pack: Pack) -> tuple[Any, Any]:
    return pack.trunk.entry, pack.micro.entry


def _blank(sequences: Sequence[Scored]) -> np.ndarray:
    """Room for each scored token, and a last place that padding's index of -1 falls on."""
    return np.zeros(sum(len(sequence.places) for sequence in sequences) + 1, np.float32)


def _scatter(into: np.ndarray, pack: Pack, values: passes.Pair) -> None:
    for entry, value in zip(_entries(pack), values, strict=True):
        into[entry] = np.asarray(value)


def _place(tree: Any, like: Any) -> Any:
    """Every host builds the whole pack, and gives its own devices their rows."""
    return jax.tree.map(lambda x, y: jax.make_array_from_callback(x.shape, y.sharding, x.__getitem__), tree, like)
