"""The shape of a transformer, read strictly from a Hugging Face `config.json`."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from models import rope
from models.rope import FULL, SLIDING

FAMILIES = ("llama", "qwen2", "qwen3", "qwen3_moe", "gemma3_text", "gemma3")
SUPPORTED: dict[str, tuple[Any, ...]] = {
    "attention_bias": (False,),
    "mlp_bias": (False,),
    "use_sliding_window": (False,),
    "use_bidirectional_attention": (False,),
    "attn_logit_softcapping": (None,),
    "final_logit_softcapping": (None,),
    "rope_interleaved": (False,),
    "partial_rotary_factor": (1,),
    "quantization_config": (None,),
    "rope_type": rope.KINDS,
    "type": rope.KINDS,
    "decoder_sparse_step": (1,),
    "mlp_only_layers": ([],),
}
"""The values that an option may have, if a config states it."""
GEMMA_DEFAULTS = {
    "vocab_size": 262_208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131_072,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}
"""What transformers assumes. Gemma's published configs state only what differs."""


@dataclass(frozen=True)
class Sliding:
    """The `layers` in which a token sees only the last `window` tokens, itself included, and their own rotation."""

    layers: tuple[int, ...]
    window: int
    frequencies: tuple[float, ...]


@dataclass(frozen=True)
class Experts:
    """Each layer has `count` MLPs, and a token goes through `active` of them. `normalised` shares sum to 1."""

    count: int
    active: int
    normalised: bool


@dataclass(frozen=True)
class Architecture:
    """One decoder for Llama, Qwen2 (biased projections), Qwen3 (normalised queries and keys), its MoE, and Gemma 3.

    Attributes:
        mlp_width: That of one expert, where there are experts.
        gelu: The MLP's gate is GELU in its tanh form, and not SiLU.
        norm_offset: A norm multiplies by 1 plus its weight.
        output_norms: The outputs of attention and of the MLP are normalised, as well as their inputs.
        query_scale: A factor on attention's scores, besides the usual `head_size**-0.5`.
    """

    vocabulary: int
    width: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    mlp_width: int
    max_positions: int
    norm_epsilon: float
    frequencies: tuple[float, ...]
    tied: bool
    qkv_bias: bool
    qk_norm: bool
    gelu: bool = False
    norm_offset: bool = False
    output_norms: bool = False
    embedding_scale: float = 1.0
    query_scale: float = 1.0
    sliding: Sliding | None = None
    experts: Experts | None = None

    @property
    def slides(self) -> tuple[bool, ...]:
        """Whether each layer has a window."""
        windowed = self.sliding.layers if self.sliding else ()
        return tuple(index in windowed for index in range(self.layers))

    @property
    def mlp_weights(self) -> int:
        """The entries of one MLP's matrices."""
        return 3 * self.width * self.mlp_width

    def layer_weights(self, tokens: float = 1) -> float:
        """The entries of one layer's matrices that so many tokens use between them, if experts are chosen evenly."""
        attention = 2 * self.width * self.head_size * (self.heads + self.kv_heads)
        if not self.experts:
            return attention + self.mlp_weights
        count = self.experts.count
        idle = (1 - self.experts.active / count) ** tokens
        return attention + self.width * count + (1 - idle) * count * self.mlp_weights

    def keys_seen(self, position: float) -> float:
        """How many keys a token at some position sees, summed over the layers."""
        near = min(position, self.sliding.window) if self.sliding else position
        return sum(near if slides else position for slides in self.slides)


def text_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """The config of the text model inside a multimodal Gemma 3. Any other config stays as it is."""
    if config.get("model_type") != "gemma3":
        return dict(config)
    outer = "bos_token_id", "eos_token_id", "pad_token_id", "tie_word_embeddings", "quantization_config"
    shared = {key: config[key] for key in outer if config.get(key) is not None}
    names = {"model_type": "gemma3_text", "architectures": ["Gemma3ForCausalLM"]}
    return (config.get("text_config") or {}) | shared | names


def read_architecture(config: Mapping[str, Any]) -> Architecture:
    """Reads the layout of transformers 4 or 5. An option that would change the logits is refused by name."""
    config = text_config(config)
    family = config.get("model_type")
    if family not in FAMILIES:
        raise ValueError(f"model.name: model_type {family!r} is not supported; known: {', '.join(FAMILIES)}.")
    _refuse_unsupported(config)
    try:
        if family == "gemma3_text":
            return _read_gemma(GEMMA_DEFAULTS | config)
        return _read_experts(config) if family == "qwen3_moe" else _read_dense(config)
    except KeyError as missing:
        raise ValueError(f"model.name: the model's config has no {missing}.") from None


def _refuse_unsupported(config: dict[str, Any]) -> None:
    gemma = config["model_type"] == "gemma3_text"
    activation = {"hidden_activation": ("gelu_pytorch_tanh",)} if gemma else {"hidden_act": ("silu",)}
    ropes = rope.read_ropes(config)
    for layer_type, own in ropes.items():
        # Transformers 4 cannot scale a sliding layer's rotation, so an export would give other logits there.
        unscaled = {"rope_type": ("default",)} if layer_type == SLIDING else {}
        stated = config | own
        for option, values in (SUPPORTED | activation | unscaled).items():
            if stated.get(option) not in (None, *values):
                raise ValueError(f"model.name: {option}={stated[option]!r} is not supported; expected one of {values}.")
    if set(config.get("layer_types") or ()) - ropes.keys():
        raise ValueError(f"model.name: layer_types other than {' and '.join(ropes)} are not supported.")


def _read_dense(config: dict[str, Any]) -> Architecture:
    family, heads = config["model_type"], config["num_attention_heads"]
    head_size = config.get("head_dim") or (128 if family == "qwen3" else config["hidden_size"] // heads)
    return Architecture(
        vocabulary=config["vocab_size"],
        width=config["hidden_size"],
        layers=config["num_hidden_layers"],
        heads=heads,
        kv_heads=config.get("num_key_value_heads") or heads,
        head_size=head_size,
        mlp_width=config["moe_intermediate_size" if family == "qwen3_moe" else "intermediate_size"],
        max_positions=config["max_position_embeddings"],
        norm_epsilon=config.get("rms_norm_eps", 1e-6),
        frequencies=rope.frequencies(rope.read_ropes(config)[FULL], head_size),
        tied=config.get("tie_word_embeddings", False),
        qkv_bias=family == "qwen2",
        qk_norm=family in ("qwen3", "qwen3_moe", "gemma3_text"),
    )


def _read_experts(config: dict[str, Any]) -> Architecture:
    count = config.get("num_local_experts") or config["num_experts"]  # The first is the name in transformers 5.
    active = config["num_experts_per_tok"]
    if not 1 <= active <= count:
        raise ValueError(f"model.name: num_experts_per_tok={active} must lie between 1 and num_experts={count}.")
    experts = Experts(count, active, normalised=config.get("norm_topk_prob", False))
    return dataclasses.replace(_read_dense(config), experts=experts)


def _read_gemma(config: dict[str, Any]) -> Architecture:
    dense, period = _read_dense(config), config.get("sliding_window_pattern", 6)
    periodic = [SLIDING if (index + 1) % period else FULL for index in range(dense.layers)]
    layer_types = config.get("layer_types") or periodic
    if len(layer_types) != dense.layers:
        raise ValueError(f"model.name: there are {len(layer_types)} layer_types for num_hidden_layers={dense.layers}.")
    layers = tuple(index for index, layer_type in enumerate(layer_types) if layer_type == SLIDING)
    window = config["sliding_window"]
    if layers and (window or 0) < 1:
        raise ValueError(f"model.name: sliding_window={window} must be positive where layers slide.")
    frequencies = rope.frequencies(rope.read_ropes(config)[SLIDING], dense.head_size)
    return dataclasses.replace(
        dense,
        gelu=True,
        norm_offset=True,
        output_norms=True,
        embedding_scale=dense.width**0.5,
        query_scale=(dense.head_size / config["query_pre_attn_scalar"]) ** 0.5,
        sliding=Sliding(layers, window, frequencies) if layers else None,
    )
