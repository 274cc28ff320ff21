"""Mistral: Llama with a sliding window, which later releases turn off.

Mixtral has experts. Ministral 3 sharpens attention at far positions.
"""

from dataclasses import replace

from kvdecode.models.config import Config
from kvdecode.models.families import decoder
from kvdecode.models.families.family import Family
from kvdecode.models.rotary import rope_section
from kvdecode.models.spec import Block, Spec

_MINISTRAL_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 16384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}


def _read(config: Config) -> Spec:
    return _spec(config, decoder.read_block(config))


def _read_mixtral(config: Config) -> Spec:
    experts = decoder.read_experts(config, "intermediate_size")
    return _spec(config, Block(decoder.read_attention(config), experts))


def _read_ministral3(config: Config) -> Spec:
    rope = Config(rope_section(config) or _MINISTRAL_ROPE, config.where)
    block = decoder.read_block(config.with_values(rope_parameters=rope.values))
    if rope.get("llama_4_scaling_beta"):
        growth = rope.number("llama_4_scaling_beta"), rope.count("original_max_position_embeddings")
        block = block.with_mixer(growth=growth)
    return _spec(config, block)


def _spec(config: Config, block: Block) -> Spec:
    return decoder.read_spec(config, decoder.windowed(config, block, lambda _: True))


MISTRAL = Family(
    classes=("MistralForCausalLM",),
    defaults={
        **decoder.DEFAULTS,
        "intermediate_size": 14336,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "sliding_window": 4096,
    },
    read=_read,
    modules=decoder.MODULES,
)
_LATER = {**MISTRAL.defaults, "sliding_window": None, "rms_norm_eps": 1e-5}
MIXTRAL = Family(
    classes=("MixtralForCausalLM",),
    defaults={**_LATER, "rope_theta": 1e6, "experts": 8, "num_experts_per_tok": 2},
    read=_read_mixtral,
    modules=decoder.MODULES
    | decoder.in_layers(router="block_sparse_moe.gate")
    | decoder.separate_experts("block_sparse_moe.experts", "w1", "w3", "w2"),
    other_modules=decoder.in_layers(router="mlp.gate") | decoder.fused_experts("mlp.experts"),
)
MINISTRAL3 = replace(
    MISTRAL,
    classes=("Ministral3ForCausalLM",),
    defaults={
        **_LATER,
        "vocab_size": 131072,
        "num_hidden_layers": 34,
        "head_dim": 128,
        "max_position_embeddings": 262144,
    },
    read=_read_ministral3,
)
