"""The decoder that Llama made usual, of which most families are a variation."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from kvdecode.models.config import (
    ACTIVATIONS,
    MAX_EXPERTS,
    MAX_HEAD_SIZE,
    MAX_LAYERS,
    MAX_TAPS,
    Config,
)
from kvdecode.models.families.family import Bare
from kvdecode.models.ops import Activation
from kvdecode.models.parts import Attention, Experts, Mlp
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


def in_layers(**stored: str) -> dict[str, str]:
    """Entries of `Family.modules`, from the names that modules have within a layer."""
    return {
        f"layers.{{}}.{ours}": type(its)("model.layers.{}." + its) for ours, its in stored.items()
    }


def fused_experts(at: str) -> dict[str, str]:
    """As transformers holds experts in memory, and as some checkpoints store them."""
    both, down = Bare(f"{at}.gate_up_proj"), Bare(f"{at}.down_proj")
    return in_layers(expert_gate=both, expert_up=both, expert_down=down)


def separate_experts(at: str, gate: str, up: str, down: str) -> dict[str, str]:
    names = {"expert_gate": gate, "expert_up": up, "expert_down": down}
    return in_layers(**{ours: f"{at}.*.{its}" for ours, its in names.items()})


MODULES = {"embedding": "model.embed_tokens", "final_norm": "model.norm", "head": "lm_head"}
MODULES |= in_layers(
    attention_norm="input_layernorm",
    query="self_attn.q_proj",
    key="self_attn.k_proj",
    value="self_attn.v_proj",
    query_norm="self_attn.q_norm",
    key_norm="self_attn.k_norm",
    output="self_attn.o_proj",
    mlp_norm="post_attention_layernorm",
    gate="mlp.gate_proj",
    up="mlp.up_proj",
    down="mlp.down_proj",
)
FULL, SLIDING = LAYER_TYPES = "full_attention", "sliding_attention"


def read_block(config: Config, *, biases: Sequence[str] = (), partial: bool = False) -> Block:
    """`biases` are the flags that the family heeds, and `partial` lets part of a head rotate."""
    mlp = read_mlp(config, "intermediate_size")
    has_bias = "mlp_bias" in biases and config.flag("mlp_bias", False)
    attention = read_attention(config, biased="attention_bias" in biases, partial=partial)
    return Block(attention, replace(mlp, bias=has_bias))


def read_attention(config: Config, *, biased: bool = False, partial: bool = False) -> Attention:
    heads = config.count("num_attention_heads")
    kv_heads = config.count("num_key_value_heads", heads)
    if heads % kv_heads:
        config.invalid("num_key_value_heads", f"a divisor of num_attention_heads ({heads})")
    head_size = config.count(
        "head_dim", config.count("hidden_size") // heads, at_most=MAX_HEAD_SIZE
    )
    biased = biased and config.flag("attention_bias", False)
    return Attention(
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        scale=head_size**-0.5,
        qkv_bias=biased,
        output_bias=biased,
        rotary=read_rotary(config, head_size, partial=partial),
    )


def read_mlp(config: Config, width: str) -> Mlp:
    return Mlp(width=config.count(width), activation=read_activation(config))


def read_activation(config: Config) -> Activation:
    return config.choice("hidden_act", ACTIVATIONS, "silu")


def read_experts(config: Config, width: str, chosen: str = "num_experts_per_tok") -> Experts:
    """transformers takes either name for their number. A family's default is `experts`."""
    names = "num_local_experts", "num_experts"
    key = next((name for name in names if config.get(name) is not None), names[0])
    count = config.count(key, config.get("experts"), at_most=MAX_EXPERTS)
    if count < 2:
        config.invalid(key, "at least 2")
    return Experts(
        count=count,
        chosen=config.count(chosen, at_most=count),
        width=config.count(width),
        activation=read_activation(config),
    )


def read_taps(config: Config, key: str) -> int:
    if (taps := config.count(key, at_most=MAX_TAPS)) < 2:
        config.invalid(key, "at least 2")
    return taps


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
