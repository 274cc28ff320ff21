"""Qwen3.5 and Qwen3-Next: the gated delta rule in most layers, and gated attention in the rest."""

from dataclasses import replace

from kvdecode.models.config import MAX_HEAD_SIZE, Config
from kvdecode.models.families import decoder, qwen
from kvdecode.models.families.family import Bare, Family
from kvdecode.models.parts import DeltaNet, Experts
from kvdecode.models.spec import Block, FeedForward, Mixer, Spec

_LINEAR = "linear_attention"


def _read(config: Config) -> Spec:
    return decoder.read_spec(config, _blocks(config, decoder.read_mlp(config, "intermediate_size")))


def _read_moe(config: Config) -> Spec:
    experts = replace(_experts(config), normalises=True)
    return decoder.read_spec(config, _blocks(config, experts))


def _read_next(config: Config) -> Spec:
    blocks = qwen.with_dense_layers(config, _blocks(config, _experts(config)))
    return decoder.read_spec(config, blocks)


def _experts(config: Config) -> Experts:
    shared = decoder.read_mlp(config, "shared_expert_intermediate_size")
    return replace(qwen.read_experts(config), shared=shared, gates_shared=True)


def _blocks(config: Config, feed_forward: FeedForward) -> list[Block]:
    heads = config.count("linear_num_value_heads", 32)
    key_heads = config.count("linear_num_key_heads", 16)
    if heads % key_heads:
        config.invalid("linear_num_key_heads", f"a divisor of linear_num_value_heads ({heads})")
    attention = decoder.read_attention(config, biased=True, partial=True)
    mixers: dict[str, Mixer] = {
        decoder.FULL: replace(attention, qk_norm=True, gated=True),
        _LINEAR: DeltaNet(
            heads=heads,
            key_heads=key_heads,
            key_size=config.count("linear_key_head_dim", 128, at_most=MAX_HEAD_SIZE),
            value_size=config.count("linear_value_head_dim", 128),
            taps=decoder.read_taps(config, "linear_conv_kernel_dim"),
            activation=decoder.read_activation(config),
        ),
    }
    period = config.count("full_attention_interval", 4)
    usual = [_LINEAR if (i + 1) % period else decoder.FULL for i in range(decoder.depth(config))]
    kinds = config.per_layer("layer_types", [*mixers], usual)
    return [Block(mixers[kind], feed_forward) for kind in kinds]


QWEN3_5 = Family(
    classes=("Qwen3_5ForCausalLM",),
    defaults={
        "vocab_size": 248320,
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "num_hidden_layers": 32,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 32768,
        "partial_rotary_factor": 0.25,
        "linear_conv_kernel_dim": 4,
    },
    read=_read,
    modules=decoder.MODULES
    | decoder.in_layers(
        **{f"scan_{name}": "linear_attn.in_proj_qkv" for name in ("query", "key", "value")},
        scan_gate="linear_attn.in_proj_z",
        scan_rate="linear_attn.in_proj_b",
        scan_decay="linear_attn.in_proj_a",
        conv="linear_attn.conv1d",
        decay_bias=Bare("linear_attn.dt_bias"),
        decay_log=Bare("linear_attn.A_log"),
        scan_gain="linear_attn.norm",
        scan_output="linear_attn.out_proj",
        output_gate="self_attn.q_proj",
    ),
    other_prefixes={"model.": "model.language_model."},
    turns={"query": lambda block: block.mixer.heads},
    norms_less_one=True,
)
QWEN3_5_MOE = replace(
    QWEN3_5,
    classes=("Qwen3_5MoeForCausalLM",),
    defaults={
        **QWEN3_5.defaults,
        "hidden_size": 2048,
        "num_hidden_layers": 40,
        "num_key_value_heads": 2,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
        "experts": 256,
        "num_experts_per_tok": 8,
    },
    read=_read_moe,
    modules={
        **qwen.QWEN3_MOE.modules,
        **QWEN3_5.modules,
        **decoder.in_layers(
            **{name: f"mlp.shared_expert.{name}_proj" for name in ("gate", "up", "down")},
            shared_gate="mlp.shared_expert_gate",
        ),
    },
    other_modules=qwen.QWEN3_MOE.other_modules,
)
QWEN3_NEXT = replace(
    QWEN3_5_MOE,
    classes=("Qwen3NextForCausalLM",),
    defaults={
        **QWEN3_5_MOE.defaults,
        "vocab_size": 151936,
        "intermediate_size": 5632,
        "num_hidden_layers": 48,
        "experts": 512,
        "num_experts_per_tok": 10,
        "norm_topk_prob": True,
    },
    read=_read_next,
    modules={
        **QWEN3_5_MOE.modules,
        **decoder.in_layers(
            **{f"scan_{n}": "linear_attn.in_proj_qkvz" for n in ("query", "key", "value", "gate")},
            **{f"scan_{name}": "linear_attn.in_proj_ba" for name in ("rate", "decay")},
        ),
    },
    other_modules={
        **QWEN3_5_MOE.other_modules,
        **decoder.in_layers(**{name: f"mlp.{name}_proj" for name in ("gate", "up", "down")}),
    },
    turns={
        **QWEN3_5.turns,
        **dict.fromkeys(("scan_query", "scan_rate"), lambda block: block.mixer.key_heads),
    },
)
