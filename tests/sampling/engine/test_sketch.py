"""The sampler's sketches, against the gradients of a plain forward pass."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from envs import Replay
from sampling import Forks, Source
from sampling.engine.sketch import token_sketches
from tests.helpers import tiny


def cosine_errors(found, exact):
    lengths = np.linalg.norm(exact, axis=1)
    return np.abs(found @ found.T - exact @ exact.T) / np.outer(lengths, lengths)


def test_the_turns_sketches_have_the_inner_products_of_the_heads_gradients():
    policy = tiny.policy()
    episodes = policy.sample(tiny.Chatter, tiny.TASKS[:1], 2, seed=0)
    model, weights, gradients, plain = policy.backbone.model, policy.weights(), [], []
    for played in episodes:
        (segment,) = played.segments
        hidden = np.asarray(jax.jit(tiny.plain_hidden, static_argnums=0)(model, weights, jnp.array(segment.tokens)))[
            :-1
        ]
        logits, tokens = hidden @ np.asarray(weights[model.head_name])[: model.tokenizer_size].T, segment.tokens[1:]
        slope = np.eye(model.tokenizer_size)[tokens] - jax.nn.softmax(logits / 0.7)
        by_token = token_sketches(logits, hidden, tokens, 0.7, model.tokenizer_size)
        for turn in range(len(played.turns)):
            own = ((segment.source == Source.POLICY) & (segment.turn == turn))[1:]
            gradients.append((slope[own].T @ hidden[own]).ravel())
            plain.append(by_token[own].sum(0))
    found = np.concatenate([episode.sketches for episode in episodes])
    np.testing.assert_allclose(found, plain, atol=1e-4)
    assert len(found) > 2 and cosine_errors(found, np.array(gradients)).mean() < 0.1


def test_a_sketch_has_the_mean_0_whatever_the_padding_of_the_vocabulary():
    random, size = np.random.default_rng(0), 700
    logits, hidden = (np.tile(random.normal(size=width), (size, 1)).astype(np.float32) for width in (size + 20, 8))
    sketches = token_sketches(logits, hidden, np.arange(size), 0.5, size)
    assert np.abs(sketches).mean() > 0.01
    np.testing.assert_allclose(jax.nn.softmax(logits[0, :size] / 0.5) @ sketches, 0, atol=1e-5)


def test_forks_have_their_parents_sketches_up_to_where_they_part():
    episodes = tiny.policy().sample(partial(Replay, tiny.Chatter), tiny.TASKS[:1], 1, seed=0, forks=Forks(tree=2))
    first, second = (episode.sketches for episode in episodes)
    assert [len(first), len(second)] == [len(episode.turns) for episode in episodes]
    assert (first[0] == second[0]).all() and (first[1] != second[1]).any()
