"""Granite: Llama with multipliers on the embeddings, scores, residuals and logits.

GraniteMoe has experts. GraniteMoeHybrid has a shared expert too, and Mamba-2 in most layers.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from kvdecode.models.config import MAX_HEAD_SIZE, Config
from kvdecode.models.families import decoder
from kvdecode.models.families.family import Bare, Family
from kvdecode.models.parts import Mamba2
from kvdecode.models.spec import Block, FeedForward, Spec

_MAMBA = "mamba", "linear_attention"


def _read(config: Config) -> Spec:
    block = decoder.read_block(config, biases=["attention_bias", "mlp_bias"])
    return _spec(config, decoder.uniform(config, _with_scores_scaled(config, block)))


def _read_moe(config: Config) -> Spec:
    block = _attending(config, decoder.read_experts(config, "intermediate_size"))
    return _spec(config, decoder.uniform(config, block))


def _read_hybrid(config: Config) -> Spec:
    feed_forward: FeedForward = (shared := decoder.read_mlp(config, "shared_intermediate_size"))
    if config.whole("num_local_experts", 8):
        feed_forward = replace(decoder.read_experts(config, "intermediate_size"), shared=shared)
    attending = _attending(config, feed_forward)
    if config.get("position_embedding_type") != "rope":
        attending = attending.with_mixer(rotary=None)
    key = "layer_types" if config.get("layers_block_type") is None else "layers_block_type"
    usual = [_MAMBA[0]] * decoder.depth(config)
    kinds = config.per_layer(key, [*_MAMBA, "attention", decoder.FULL], usual)
    blocks = [Block(_mamba(config), feed_forward) if k in _MAMBA else attending for k in kinds]
    return _spec(config, blocks)


def _mamba(config: Config) -> Mamba2:
    if config.get("time_step_limit") not in (None, [0, math.inf], [0, {"__float__": "Infinity"}]):
        config.unsupported("time_step_limit", "Use a model that does not limit it.")
    width = config.count("mamba_expand", 2) * config.count("hidden_size")
    heads, groups = config.count("mamba_n_heads", 128), config.count("mamba_n_groups", 1)
    if width % heads or heads % groups:
        config.invalid("mamba_n_heads", f"a divisor of {width} and a multiple of {groups}")
    return Mamba2(
        heads=heads,
        key_heads=groups,
        key_size=config.count("mamba_d_state", 256, at_most=MAX_HEAD_SIZE),
        value_size=width // heads,
        taps=decoder.read_taps(config, "mamba_d_conv"),
        activation=decoder.read_activation(config),
        conv_bias=config.flag("mamba_conv_bias", True),
        bias=config.flag("mamba_proj_bias", False),
    )


def _attending(config: Config, feed_forward: FeedForward) -> Block:
    block = Block(decoder.read_attention(config, biased=True), feed_forward)
    return _with_scores_scaled(config, block)


def _with_scores_scaled(config: Config, block: Block) -> Block:
    return block.with_mixer(scale=config.number("attention_multiplier", 1))


def _spec(config: Config, blocks: Sequence[Block]) -> Spec:
    scale = config.number("residual_multiplier", 1)
    return replace(
        decoder.read_spec(config, [replace(block, residual_scale=scale) for block in blocks]),
        embedding_scale=config.number("embedding_multiplier", 1),
        logit_scale=1 / config.number("logits_scaling", 1),
    )


GRANITE = Family(
    classes=("GraniteForCausalLM",), defaults=decoder.DEFAULTS, read=_read, modules=decoder.MODULES
)
GRANITE_MOE = Family(
    classes=("GraniteMoeForCausalLM",),
    defaults={**decoder.DEFAULTS, "experts": 8, "num_experts_per_tok": 2},
    read=_read_moe,
    modules=decoder.MODULES
    | decoder.in_layers(
        router="block_sparse_moe.router.layer",
        expert_gate="block_sparse_moe.input_linear",
        expert_up="block_sparse_moe.input_linear",
        expert_down="block_sparse_moe.output_linear",
    ),
    other_modules=decoder.fused_experts("block_sparse_moe.experts")
    | decoder.in_layers(router="block_sparse_moe.router"),
)
GRANITE_HYBRID = replace(
    GRANITE_MOE,
    classes=("GraniteMoeHybridForCausalLM",),
    defaults={**GRANITE_MOE.defaults, "shared_intermediate_size": 1024, "mamba_d_conv": 4},
    read=_read_hybrid,
    modules={
        **GRANITE_MOE.modules,
        **decoder.in_layers(
            **{f"scan_{n}": "mamba.in_proj" for n in ("gate", "value", "key", "query", "decay")},
            conv="mamba.conv1d",
            decay_bias=Bare("mamba.dt_bias"),
            decay_log=Bare("mamba.A_log"),
            skip=Bare("mamba.D"),
            scan_gain="mamba.norm",
            scan_output="mamba.out_proj",
            gate="shared_mlp.input_linear",
            up="shared_mlp.input_linear",
            down="shared_mlp.output_linear",
        ),
    },
)
