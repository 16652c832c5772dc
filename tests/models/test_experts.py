"""The mixture of experts against every expert applied to every token."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from models.architecture import Experts
from models.experts import Routing, mix
from models.sharding import make_mesh
from tests.helpers.tiny import distance

EXPERTS = Experts(count=8, active=2, normalised=False)


def inputs():
    random = np.random.default_rng(0)
    shapes = {"gate_proj": (8, 12, 16), "up_proj": (8, 12, 16), "down_proj": (8, 16, 12)}
    matrices = {name: np.float32(random.normal(size=shape) / 4) for name, shape in shapes.items()}
    return matrices, np.float32(random.normal(size=(2, 37, 16))), np.float32(random.normal(size=(2, 37, 8)))


def dense(matrices, x, scores, real):
    chances = jax.nn.softmax(scores)
    shares = chances * (chances >= jnp.sort(chances)[..., -2:-1]) * real[..., None]
    gate, up = (jnp.einsum("efw,btw->btef", matrices[name], x) for name in ("gate_proj", "up_proj"))
    return jnp.einsum("ewf,btef,bte->btw", matrices["down_proj"], jax.nn.silu(gate) * up, shares)


@pytest.mark.parametrize("every_expert", [False, True])
def test_no_token_is_dropped_when_all_crowd_onto_one_device_and_padding_gets_nothing(every_expert):
    (matrices, x, scores), mesh = inputs(), make_mesh(fsdp=2, tensor=2)
    scores += np.float32([0, 0, 0, 0, 0, 4, 0, -9])  # Every token chooses expert 5, and none expert 7.
    real = np.arange(37) < np.array([[37], [20]])

    def sparse(matrices, x, scores, real):
        return mix(mesh, EXPERTS, matrices, x, scores, Routing(real), every_expert)[0]

    def both_ways(function):
        out, pull = jax.vjp(lambda *arrays: function(*arrays, real), matrices, x, scores)
        return out, pull(jnp.cos(x))

    found, expected = (jax.jit(both_ways, static_argnums=0)(function) for function in (sparse, dense))
    assert max(jax.tree.leaves(jax.tree.map(distance, found, expected))) < 1e-5


@pytest.mark.parametrize(("chosen", "finite"), [((1, 6), True), ((1, 5), False)])
def test_only_the_chosen_experts_of_the_indexed_layer_are_read(chosen, finite):
    matrices, x, scores = inputs()
    stacks = {name: np.full((3, *matrix.shape), np.nan, np.float32) for name, matrix in matrices.items()}
    for name, stack in stacks.items():
        stack[2, [1, 6]] = matrices[name][[1, 6]]
    scores[..., chosen] += 20
    out, _ = jax.jit(mix, static_argnums=(0, 1))(make_mesh(fsdp=1), EXPERTS, stacks, x, scores, Routing(layer=2))
    assert np.isfinite(out).all() == finite
