"""Qwen2 and 2.5, which add biases to Q, K and V, and Qwen3, which normalises Q and K.

Qwen3-MoE has experts.
"""

from dataclasses import replace

from kvdecode.models.config import Config
from kvdecode.models.families import decoder
from kvdecode.models.families.family import Family
from kvdecode.models.parts import Experts
from kvdecode.models.spec import Block, Spec

_DEFAULTS = {
    **decoder.DEFAULTS,
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
}


def _read_qwen2(config: Config) -> Spec:
    return _spec(config, decoder.read_block(config).with_mixer(qkv_bias=True))


def _read_qwen3(config: Config) -> Spec:
    block = decoder.read_block(config, biases=["attention_bias"])
    return _spec(config, block.with_mixer(qk_norm=True))


def _read_moe(config: Config) -> Spec:
    attention = replace(decoder.read_attention(config, biased=True), qk_norm=True)
    if not config.flag("use_sliding_window", False):
        config = config.with_values(sliding_window=None)
    blocks = decoder.windowed(config, Block(attention, read_experts(config)), lambda _: True)
    return decoder.read_spec(config, with_dense_layers(config, blocks))


def read_experts(config: Config) -> Experts:
    experts = decoder.read_experts(config, "moe_intermediate_size")
    return replace(experts, normalises=config.flag("norm_topk_prob", False))


def with_dense_layers(config: Config, blocks: list[Block]) -> list[Block]:
    """Some models keep a plain MLP in some layers."""
    dense, step = config.indices("mlp_only_layers", []), config.count("decoder_sparse_step", 1)
    return [
        replace(block, feed_forward=decoder.read_mlp(config, "intermediate_size"))
        if index in dense or (index + 1) % step
        else block
        for index, block in enumerate(blocks)
    ]


def _spec(config: Config, block: Block) -> Spec:
    """Most configs give a window and do not use it."""
    if not config.flag("use_sliding_window", False):
        config = config.with_values(sliding_window=None)
    whole = config.get("max_window_layers", 28)
    if type(whole) is not int:
        config.invalid("max_window_layers", "an integer")
    return decoder.read_spec(config, decoder.windowed(config, block, lambda index: index >= whole))


QWEN2 = Family(
    classes=("Qwen2ForCausalLM",), defaults=_DEFAULTS, read=_read_qwen2, modules=decoder.MODULES
)
QWEN3 = Family(
    classes=("Qwen3ForCausalLM",),
    defaults={**_DEFAULTS, "head_dim": 128},
    read=_read_qwen3,
    modules=decoder.MODULES,
)
QWEN3_MOE = Family(
    classes=("Qwen3MoeForCausalLM",),
    defaults={
        **_DEFAULTS,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_hidden_layers": 24,
        "num_key_value_heads": 4,
        "moe_intermediate_size": 768,
        "experts": 128,
        "num_experts_per_tok": 8,
    },
    read=_read_moe,
    modules=decoder.MODULES
    | decoder.in_layers(router="mlp.gate")
    | decoder.separate_experts("mlp.experts", "gate_proj", "up_proj", "down_proj"),
    other_modules=decoder.fused_experts("mlp.experts"),
)
