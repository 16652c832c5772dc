"""From a gradient to new weights: by AdamW, or by a user's optax transformation."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from optax import ScaleByAdamState as Moments

from models.programs import Traces, compiled, trace, trace_zeros
from models.sharding import abstract
from models.transformer import Params
from rl.settings import Optimizer as Options
from rl.update.body import Body
from rl.update.heads import Head
from rl.update.network import abstract_network


@dataclass(frozen=True)
class AdamW:
    """It takes the weights a layer at a time, so their number changes nothing compiled."""

    body: Body
    head: Head
    b1: float
    b2: float
    weight_decay: float

    def shapes(self) -> Moments:
        """The shapes of its state."""
        params = abstract_network(self.body, self.head).params
        return Moments(abstract(self.body.model.mesh, (), jnp.int32), params, params)

    def trace(self) -> Traces:
        """Its programs."""
        count, params, _ = self.shapes()
        programs = {"empty count": trace_zeros(count)}
        for kind, part in _by_kind(params).items():
            inputs = part, part, part, count, part, 1.0, 1.0
            outputs = part, Moments(count, part, part)
            programs[f"step {kind}"] = trace(self._step, inputs, outputs, donated=("params", "mu", "nu"))
            programs[f"empty {kind}"] = trace_zeros(part)
        return programs

    def start(self, params: Params) -> Moments:
        """The state before the first step."""
        programs = compiled(AdamW.trace, self)
        mu, nu = ({name: programs[f"empty {_kind(name)}"]() for name in params} for _ in range(2))
        return Moments(programs["empty count"](), mu, nu)

    def apply(self, params: Params, state: Any, grads: Params, shrink: float, rate: float) -> tuple[Params, Moments]:
        """The new weights and state, in the memory of the old, after a step on `shrink * grads`."""
        programs = compiled(AdamW.trace, self)
        new, mu, nu = {}, {}, {}
        for name in params:
            inputs = params[name], state.mu[name], state.nu[name], state.count, grads[name], shrink, rate
            new[name], (count, mu[name], nu[name]) = programs[f"step {_kind(name)}"](*inputs)
        return new, Moments(count, mu, nu)

    def _step(
        self, params: Params, mu: Params, nu: Params, count: Any, grads: Params, shrink: Any, rate: Any
    ) -> tuple[Params, Moments]:
        adam = optax.scale_by_adam(self.b1, self.b2)
        updates, moments = adam.update(optax.tree.scale(shrink, grads), Moments(count, mu, nu))
        updates = optax.tree.add_scale(updates, self.weight_decay, params)
        return optax.tree.add_scale(params, -rate, updates), moments


@dataclass(frozen=True, eq=False)
class Transformed:
    """An optax transformation, which sees all the weights at once. It has its own rate, so `rate` is a factor."""

    body: Body
    head: Head
    transform: optax.GradientTransformation

    def shapes(self) -> Any:
        """The shapes of its state. An array with a weight's place and shape lies as that weight does."""
        params = abstract_network(self.body, self.head).params
        weights = dict(jax.tree.leaves_with_path(params))

        def lying(path: tuple, array: Any) -> jax.ShapeDtypeStruct:
            for start in range(len(path)):
                if (weight := weights.get(path[start:])) is not None and weight.shape == array.shape:
                    return weight.update(dtype=array.dtype)
            return abstract(self.body.model.mesh, array.shape, array.dtype)

        return jax.tree.map_with_path(lying, jax.eval_shape(self.transform.init, params))

    def trace(self) -> Traces:
        """Its programs."""
        params, state = abstract_network(self.body, self.head).params, self.shapes()
        return {
            "empty state": trace(self._init, (params,), state),
            "step": trace(self._step, (params, state, params, 1.0, 1.0), (params, state), donated=("params", "state")),
        }

    def start(self, params: Params) -> Any:
        """The state before the first step."""
        return compiled(Transformed.trace, self)["empty state"](params)

    def apply(self, params: Params, state: Any, grads: Params, shrink: float, rate: float) -> tuple[Params, Any]:
        """The new weights and state, in the memory of the old, after a step on `shrink * grads`."""
        return compiled(Transformed.trace, self)["step"](params, state, grads, shrink, rate)

    def climbing(self) -> list[str]:
        """The weights that it moves along the gradient and not against it, in a few steps on small stand-ins."""
        shapes = abstract_network(self.body, self.head).params
        ones = jax.tree.map(lambda weight: np.ones((2,) * weight.ndim, np.float32), shapes)
        state, moved = self.transform.init(ones), optax.tree.zeros_like(ones)
        for _ in range(4):
            updates, state = self.transform.update(ones, state, ones)
            moved = optax.tree.add(moved, updates)
        return [jax.tree_util.keystr(path) for path, change in jax.tree.leaves_with_path(moved) if np.all(change > 0)]

    def _init(self, params: Params) -> Any:
        # A state may hold the weights themselves, and one buffer cannot be given up twice.
        return jax.tree.map(jnp.copy, self.transform.init(params))

    def _step(self, params: Params, state: Any, grads: Params, shrink: Any, rate: Any) -> tuple[Params, Any]:
        updates, new = self.transform.update(optax.tree.scale(shrink, grads), state, params)
        params = optax.apply_updates(params, optax.tree.scale(rate, updates))
        return params, jax.tree.map(lambda now, was: now.astype(was.dtype), new, state)


Optimizer = AdamW | Transformed


def make_optimizer(body: Body, head: Head, options: Options, transform: Any = None) -> Optimizer:
    """AdamW with the `optimizer.*` keys, unless there is a `transform`."""
    if transform is None:
        return AdamW(body, head, options.b1, options.b2, options.weight_decay)
    return Transformed(body, head, transform)


def _kind(name: str) -> str:
    """Entries of the weights that are of one kind share their programs."""
    return "layer" if name.startswith("layers_") else name


def _by_kind(params: Params) -> dict[str, Params]:
    return {_kind(name): part for name, part in params.items()}
