"""LFM2: short convolutions in most layers and attention in the rest, with or without experts."""

from dataclasses import replace

from kvdecode.models.config import Config
from kvdecode.models.families import decoder
from kvdecode.models.families.family import Bare, Family
from kvdecode.models.parts import Mlp, ShortConv
from kvdecode.models.spec import Block, FeedForward, Mixer, Spec


def _read(config: Config) -> Spec:
    width = config.count("block_ff_dim", config.count("intermediate_size"))
    if config.flag("block_auto_adjust_ff_dim", True):
        width = int(2 * width / 3)
        if multiplier := config.optional_number("block_ffn_dim_multiplier"):
            width = int(multiplier * width)
            width += -width % config.count("block_multiple_of", 256)
    width = config.with_values(block_ff_dim=width).count("block_ff_dim")
    return _spec(config, [Mlp(width=width, activation="silu")] * decoder.depth(config))


def _read_moe(config: Config) -> Spec:
    experts = replace(
        decoder.read_experts(config.with_values(hidden_act="silu"), "moe_intermediate_size"),
        weighing="sigmoid",
        has_choice_bias=config.flag("use_expert_bias", True),
        normalises=config.flag("norm_topk_prob", True),
        weight_scale=config.number("routed_scaling_factor", 1),
    )
    mlp = Mlp(width=config.count("intermediate_size"), activation="silu")
    dense = config.whole("num_dense_layers", 2)
    return _spec(config, [mlp if i < dense else experts for i in range(decoder.depth(config))])


def _spec(config: Config, feed_forwards: list[FeedForward]) -> Spec:
    taps = decoder.read_taps(config, "conv_L_cache")
    mixers: dict[str, Mixer] = {
        decoder.FULL: replace(decoder.read_attention(config), qk_norm=True),
        "conv": ShortConv(taps=taps, bias=config.flag("conv_bias", False)),
    }
    layers = range(len(feed_forwards))
    attending = config.indices("full_attn_idxs", layers)
    usual = [decoder.FULL if index in attending else "conv" for index in layers]
    kinds = config.per_layer("layer_types", [*mixers], usual)
    blocks = [Block(mixers[kind], each) for kind, each in zip(kinds, feed_forwards, strict=True)]
    return replace(
        decoder.read_spec(config, blocks),
        epsilon=config.number("norm_eps", 1e-5),
        tied=config.flag("tie_embedding", config.flag("tie_word_embeddings", True)),
    )


LFM2 = Family(
    classes=("Lfm2ForCausalLM",),
    defaults={
        "vocab_size": 65536,
        "hidden_size": 2560,
        "intermediate_size": 12288,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "max_position_embeddings": 128000,
        "rope_theta": 1e6,
        "conv_L_cache": 3,
        "block_ffn_dim_multiplier": 1.0,
    },
    read=_read,
    modules=decoder.MODULES
    | {"final_norm": "model.embedding_norm"}
    | decoder.in_layers(
        **dict.fromkeys(("conv_gate", "output_gate", "conv_input"), "conv.in_proj"),
        attention_norm="operator_norm",
        conv="conv.conv",
        conv_output="conv.out_proj",
        query_norm="self_attn.q_layernorm",
        key_norm="self_attn.k_layernorm",
        output="self_attn.out_proj",
        mlp_norm="ffn_norm",
        gate="feed_forward.w1",
        up="feed_forward.w3",
        down="feed_forward.w2",
    ),
)
LFM2_MOE = Family(
    classes=("Lfm2MoeForCausalLM",),
    defaults={
        **LFM2.defaults,
        "hidden_size": 2048,
        "intermediate_size": 7168,
        "moe_intermediate_size": 1792,
        "experts": 32,
        "num_experts_per_tok": 4,
    },
    read=_read_moe,
    modules={
        **LFM2.modules,
        **decoder.in_layers(
            router="feed_forward.gate", choice_bias=Bare("feed_forward.expert_bias")
        ),
        **decoder.separate_experts("feed_forward.experts", "w1", "w3", "w2"),
    },
    other_modules=decoder.fused_experts("feed_forward.experts"),
)
