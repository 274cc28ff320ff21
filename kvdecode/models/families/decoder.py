"""The decoder that Llama made usual, of which most families are a variation."""

from collections.abc import Callable, Sequence

from kvdecode.models.config import ACTIVATIONS, MAX_HEAD_SIZE, MAX_LAYERS, Config
from kvdecode.models.parts import Attention, Mlp
from kvdecode.models.rotary import read_rotary
from kvdecode.models.spec import Block, Spec

DEFAULTS = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 2048,
}
"""Llama's values for absent keys. Other families list where theirs differ."""
MODULES = {
    "embedding": "model.embed_tokens",
    "layers.{}.attention_norm": "model.layers.{}.input_layernorm",
    "layers.{}.query": "model.layers.{}.self_attn.q_proj",
    "layers.{}.key": "model.layers.{}.self_attn.k_proj",
    "layers.{}.value": "model.layers.{}.self_attn.v_proj",
    "layers.{}.query_norm": "model.layers.{}.self_attn.q_norm",
    "layers.{}.key_norm": "model.layers.{}.self_attn.k_norm",
    "layers.{}.output": "model.layers.{}.self_attn.o_proj",
    "layers.{}.mlp_norm": "model.layers.{}.post_attention_layernorm",
    "layers.{}.gate": "model.layers.{}.mlp.gate_proj",
    "layers.{}.up": "model.layers.{}.mlp.up_proj",
    "layers.{}.down": "model.layers.{}.mlp.down_proj",
    "final_norm": "model.norm",
    "head": "lm_head",
}
FULL, SLIDING = LAYER_TYPES = "full_attention", "sliding_attention"


def read_block(config: Config, *, biases: Sequence[str] = (), partial: bool = False) -> Block:
    """`biases` are the flags that the family heeds, and `partial` lets part of a head rotate."""
    heads = config.count("num_attention_heads")
    kv_heads = config.count("num_key_value_heads", heads)
    if heads % kv_heads:
        config.invalid("num_key_value_heads", f"a divisor of num_attention_heads ({heads})")
    head_size = config.count(
        "head_dim", config.count("hidden_size") // heads, at_most=MAX_HEAD_SIZE
    )
    biased = {key for key in biases if config.flag(key, False)}
    attention = Attention(
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        scale=head_size**-0.5,
        qkv_bias="attention_bias" in biased,
        output_bias="attention_bias" in biased,
        rotary=read_rotary(config, head_size, partial=partial),
    )
    mlp = Mlp(
        width=config.count("intermediate_size"),
        activation=config.choice("hidden_act", ACTIVATIONS, "silu"),
        bias="mlp_bias" in biased,
    )
    return Block(attention, mlp)


def depth(config: Config) -> int:
    return config.count("num_hidden_layers", at_most=MAX_LAYERS)


def uniform(config: Config, block: Block) -> list[Block]:
    """The blocks of a family that has no sliding windows."""
    if _window(config) is not None:
        config.unsupported("sliding_window", "Use a model that attends to its whole context.")
    return [block] * depth(config)


def windowed(
    config: Config, block: Block, slides: Callable[[int], bool], local: Block | None = None
) -> list[Block]:
    """`slides` stands in for `layer_types`. Blocks that slide are like `local`, if it is given."""
    usual = [SLIDING if slides(index) else FULL for index in range(depth(config))]
    kinds = {FULL: block, SLIDING: (local or block).with_mixer(window=_window(config))}
    return [kinds[kind] for kind in config.per_layer("layer_types", LAYER_TYPES, usual)]


def read_spec(config: Config, blocks: Sequence[Block]) -> Spec:
    return Spec(
        vocab_size=config.count("vocab_size"),
        width=config.count("hidden_size"),
        max_length=config.count("max_position_embeddings"),
        blocks=tuple(blocks),
        norm="rms",
        epsilon=config.number("rms_norm_eps", 1e-6),
        tied=config.flag("tie_word_embeddings", False),
    )


def _window(config: Config) -> int | None:
    """None also for one that no sequence can outgrow."""
    max_length = config.count("max_position_embeddings")
    window = config.count("sliding_window", max_length)
    return window if window < max_length else None
