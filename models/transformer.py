"""The transformer. Callers supply attention, so the sampler and the trainer share every other line."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int

from models.architecture import Architecture
from models.backend import Backend
from models.experts import Matrices, mix
from models.head import project
from models.sharding import abstract, constrain, shards

Params = Any
Attend = Callable[[Array, Array, Array, Any], tuple[Array, Any]]
"""(queries [B, T, heads, size], keys, values [B, T, kv_heads, size], a layer's memory) -> (output, new memory)."""
Mix = Callable[[Matrices, Array, Array], Array]
"""(the experts' matrices, their input [B, T, W], the router's scores [B, T, experts]) -> their output."""
Keep = Callable[[str, Any], Any]
"""Is shown each costly result of a layer by name, and returns it. The update saves them for its backward pass."""
Rotation = tuple[Float[Array, "B T 1 half"], Float[Array, "B T 1 half"]]
"""The cosine and sine of each position's rotary angles."""


class Linear(nn.Module):
    features: int
    axes: tuple[str | None, str]
    bias: bool = False
    dtype: Any = None

    @nn.compact
    def __call__(self, x: Array) -> Array:
        init: Any = nn.with_partitioning(nn.initializers.lecun_normal(in_axis=1, out_axis=0), self.axes)
        y = project(self.param("weight", init, (self.features, x.shape[-1])), x, self.dtype or x.dtype)
        if self.bias:
            init = nn.with_partitioning(nn.initializers.zeros, self.axes[:1])
            y += self.param("bias", init, (self.features,)).astype(x.dtype)
        return y


class Norm(nn.Module):
    architecture: Architecture

    @nn.compact
    def __call__(self, x: Array) -> Array:
        a = self.architecture
        neutral = nn.initializers.zeros if a.norm_offset else nn.initializers.ones
        weight: Any = self.param("weight", nn.with_partitioning(neutral, (None,)), x.shape[-1:])
        wide = x.astype(jnp.float32)
        wide *= jax.lax.rsqrt(jnp.mean(wide**2, axis=-1, keepdims=True) + a.norm_epsilon)
        if a.norm_offset:
            return (wide * (1 + weight.astype(x.dtype).astype(jnp.float32))).astype(x.dtype)
        return wide.astype(x.dtype) * weight.astype(x.dtype)


def rotate(x: Float[Array, "B T H D"], cos: Array, sin: Array) -> Float[Array, "B T H D"]:
    """Rotary positions, pairing the two halves of a head as Hugging Face checkpoints do."""
    left, right = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([left * cos - right * sin, right * cos + left * sin], axis=-1).astype(x.dtype)


class ExpertMatrices(nn.Module):
    """Declares the matrices of a layer's experts."""

    architecture: Architecture
    count: int

    @nn.compact
    def __call__(self) -> Matrices:
        inward = self.count, self.architecture.mlp_width, self.architecture.width
        outward = self.count, self.architecture.width, self.architecture.mlp_width
        shapes = {"gate_proj": inward, "up_proj": inward, "down_proj": outward}
        if not self.is_initializing():  # The sampler passes a stack of all the layers', whose shapes `param` refuses.
            return {name: self.get_variable("params", name) for name in shapes}
        normal = nn.initializers.lecun_normal(in_axis=2, out_axis=1, batch_axis=0)
        init: Any = nn.with_partitioning(normal, ("experts", None, None))
        return {name: self.param(name, init, shape) for name, shape in shapes.items()}


class Layer(nn.Module):
    """Attention, then a gated MLP or a mixture of them. Submodules carry the names of a checkpoint's tensors."""

    architecture: Architecture
    attend: Attend
    mix: Mix
    keep: Keep = lambda name, value: value

    @nn.compact
    def __call__(self, x: Float[Array, "B T W"], rotation: Rotation, memory: Any) -> tuple[Array, Any]:
        a = self.architecture

        def linear(name: str, x: Array, features: int, axes: tuple[str, str], bias: bool = False) -> Array:
            return self.keep(name, Linear(features, axes, bias, name=name)(x))

        h = Norm(a, name="input_layernorm")(x)
        q, k, v = (
            linear(name, h, heads * a.head_size, ("heads", "width"), a.qkv_bias).reshape(*x.shape[:2], heads, -1)
            for name, heads in (("q_proj", a.heads), ("k_proj", a.kv_heads), ("v_proj", a.kv_heads))
        )
        if a.qk_norm:
            q, k = Norm(a, name="q_norm")(q), Norm(a, name="k_norm")(k)
        # The rotation is in float32, so scaling it costs the queries no further rounding.
        scaled = rotation if a.query_scale == 1 else [part * a.query_scale for part in rotation]
        h, memory = self.attend(rotate(q, *scaled), rotate(k, *rotation), v, memory)
        h = linear("o_proj", h.reshape(*x.shape[:2], -1), a.width, ("width", "heads"))

        if not a.output_norms:
            x += h
            return x + self.mlp(Norm(a, name="post_attention_layernorm")(x)), memory
        x += Norm(a, name="post_attention_layernorm")(h)
        h = self.keep("down_proj", self.mlp(Norm(a, name="pre_feedforward_layernorm")(x)))
        return x + Norm(a, name="post_feedforward_layernorm")(h), memory

    @nn.nowrap
    def mlp(self, x: Float[Array, "B T W"]) -> Float[Array, "B T W"]:
        """The second half of the layer, between its norms."""
        a = self.architecture
        if a.experts:
            # Scores in bfloat16 would often tie, and a tie decides which experts run.
            router = Linear(a.experts.count, (None, "width"), dtype=jnp.float32, name="router")
            matrices = ExpertMatrices(a, a.experts.count, name="experts")()
            return self.mix(matrices, x, self.keep("router", router(x)))
        gate = self.keep("gate_proj", Linear(a.mlp_width, ("mlp", "width"), name="gate_proj")(x))
        up = self.keep("up_proj", Linear(a.mlp_width, ("mlp", "width"), name="up_proj")(x))
        opened = nn.gelu(gate, approximate=True) if a.gelu else nn.silu(gate)
        return Linear(a.width, ("width", "mlp"), name="down_proj")(opened * up)


@dataclass(frozen=True)
class Transformer:
    """The stages from tokens to final hidden states: `embed`, a `layer` for each of `layer_names`, and `norm`.

    The sampler and the update each loop over the layers in their own way. `models.head` gives the probabilities.

    Attributes:
        known: How many ids the tokenizer has. A head's further rows are padding and get no probability.
        dtype: The compute type. Weights are cast to it where they are used.
        remat: Recompute each layer in the backward pass, keeping only its input.
    """

    architecture: Architecture
    mesh: Mesh
    known: int
    backend: Backend
    dtype: Any = jnp.float32
    remat: bool = False

    def clone(self, **changes: Any) -> "Transformer":
        """A copy with some fields changed."""
        return dataclasses.replace(self, **changes)

    @property
    def layer_names(self) -> list[str]:
        """Each layer's key in the weights."""
        return [f"layers_{index}" for index in range(self.architecture.layers)]

    @property
    def head_name(self) -> str:
        """The output embedding's key in the weights."""
        return "embed_tokens" if self.architecture.tied else "lm_head"

    def embed(self, weights: Params, tokens: Int[Array, "B T"]) -> Float[Array, "B T W"]:
        """The first layer's input."""
        return self.scale_embedding(weights["embed_tokens"][tokens].astype(self.dtype))

    def scale_embedding(self, x: Float[Array, "B T W"]) -> Float[Array, "B T W"]:
        """Applies the factor that lies between the embedding and the first layer, in either direction."""
        scale = self.architecture.embedding_scale
        return x if scale == 1 else x * scale

    def oldest(self, positions: Int[Array, "B T"], slides: bool) -> Int[Array, "B T"] | None:
        """The first position that each token sees in a layer that `slides` or does not. None if no layer does."""
        sliding = self.architecture.sliding
        if sliding is None:
            return None
        return jnp.maximum(positions - sliding.window + 1, 0) if slides else jnp.zeros_like(positions)

    def rotation(self, positions: Int[Array, "B T"], slides: bool = False) -> Rotation:
        """The rotation of some positions, in a layer that `slides` or does not."""
        a = self.architecture
        frequencies = a.sliding.frequencies if slides and a.sliding else a.frequencies
        angles = positions[..., None, None] * jnp.array(frequencies, jnp.float32)
        cos, sin = jnp.cos(angles), jnp.sin(angles)
        # XLA would fuse the sines into every head of every layer. It does not repeat a division, even one by 1.
        one = cos**2 + sin**2
        return cos / one, sin / one

    def of_layer(self, by_kind: Mapping[bool, Any], index: Array) -> Any:
        """A layer's entry, in a loop over the layers, of arrays that go by whether a layer slides."""
        slides = self.architecture.slides
        if len(by_kind) == 1:
            return by_kind[slides[0]]
        return jax.tree.map(partial(jnp.where, jnp.array(slides)[index]), by_kind[True], by_kind[False])

    def layer(
        self,
        weights: Params,
        x: Array,
        rotation: Rotation,
        attend: Attend,
        memory: Any,
        keep: Keep = Layer.keep,
        real: Bool[Array, "B T"] | None = None,
        index: Array | int = 0,
    ) -> tuple[Float[Array, "B T W"], Any]:
        """A layer's output and its new memory, from that layer's weights.

        Experts skip the tokens that are not `real`. Their weights may be a stack, in which this layer's are at `index`.
        """

        def through_experts(matrices: Matrices, x: Array, scores: Array) -> Array:
            assert self.architecture.experts
            return mix(self.mesh, self.architecture.experts, matrices, x, scores, real, index)

        module = Layer(self.architecture, attend, through_experts, keep)
        x, memory = module.apply({"params": weights}, constrain(self.mesh, x, "rows"), rotation, memory)
        return constrain(self.mesh, x, "rows"), memory

    def norm(self, weights: Params, x: Float[Array, "... W"]) -> Any:
        """The last layer's output as the head reads it."""
        return Norm(self.architecture).apply({"params": weights["norm"]}, x)


class _Weights(nn.Module):
    """Declares every weight of a model."""

    architecture: Architecture

    @nn.compact
    def __call__(self) -> None:
        a = self.architecture
        init: Any = nn.with_partitioning(nn.initializers.normal(a.width**-0.5), ("vocabulary", "width"))
        for name in ("embed_tokens",) if a.tied else ("embed_tokens", "lm_head"):
            self.param(name, init, (a.vocabulary, a.width))
        x, angle = jnp.zeros((1, 1, a.width)), jnp.zeros(a.head_size // 2)
        for index in range(a.layers):
            layer = Layer(a, lambda q, k, v, memory: (q, memory), lambda matrices, x, scores: x, name=f"layers_{index}")
            layer(x, (angle, angle), None)
        Norm(a, name="norm")(x)


def initialise(model: Transformer, key: Array) -> Params:
    """Random float32 weights."""
    return nn.unbox(_Weights(model.architecture).init(key)["params"])


@lru_cache(maxsize=16)
def _declared(architecture: Architecture) -> Params:
    return jax.eval_shape(lambda: _Weights(architecture).init(jax.random.key(0))["params"])


def abstract_params(model: Transformer, dtype: Any = jnp.float32) -> Params:
    """The shapes and shardings of the weights, with nothing allocated."""
    heads, tensor = model.architecture.kv_heads, shards(model.mesh, "heads")
    if heads % tensor:
        raise ValueError(f"mesh.tensor={tensor} must divide the model's {heads} key-value heads.")
    experts, owners = model.architecture.experts, shards(model.mesh, "experts")
    if experts and experts.count % owners:
        raise ValueError(
            f"mesh.fsdp times mesh.tensor is {owners}, which must divide the model's {experts.count} experts. "
            "Give the other devices to mesh.data."
        )
    shapes = jax.tree.map(
        lambda box: abstract(model.mesh, box.value.shape, dtype, *box.names),
        _declared(dataclasses.replace(model.architecture, layers=1)),
        is_leaf=lambda node: isinstance(node, nn.Partitioned),
    )
    return shapes | dict.fromkeys(model.layer_names, shapes["layers_0"])
