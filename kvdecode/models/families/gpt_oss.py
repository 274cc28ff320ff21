"""gpt-oss: experts with a clamped gate, attention sinks, and a window in every other layer."""

from dataclasses import replace

from kvdecode.models.config import Config
from kvdecode.models.families import decoder
from kvdecode.models.families.family import Bare, Family
from kvdecode.models.rotary import rope_section
from kvdecode.models.spec import Block, Spec

_ROPE = {
    "rope_type": "yarn",
    "factor": 32.0,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}


def _read(config: Config) -> Spec:
    method = config.section("quantization_config").get("quant_method")
    if method not in (None, "mxfp4"):
        config.unsupported("quantization_config", "Use the checkpoint in MXFP4 or in floats.")
    for key in ("hidden_size", "intermediate_size"):
        if method and config.count(key) % 32:
            config.invalid(key, "a multiple of 32 for MXFP4")
    experts = replace(
        decoder.read_experts(config, "intermediate_size"),
        bias=True,
        storage="mxfp4" if method else "any",
        clamp=(config.number("swiglu_alpha", 1.702), config.number("swiglu_limit", 7)),
    )
    config = config.with_values(rope_parameters=rope_section(config) or _ROPE)
    block = Block(replace(decoder.read_attention(config, biased=True), has_sinks=True), experts)
    return decoder.read_spec(config, decoder.windowed(config, block, lambda index: index % 2 == 0))


GPT_OSS = Family(
    classes=("GptOssForCausalLM",),
    defaults={
        "vocab_size": 201088,
        "hidden_size": 2880,
        "intermediate_size": 2880,
        "num_hidden_layers": 36,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "max_position_embeddings": 131072,
        "sliding_window": 128,
        "rope_theta": 150000.0,
        "rms_norm_eps": 1e-5,
        "attention_bias": True,
        "experts": 128,
        "num_experts_per_tok": 4,
    },
    read=_read,
    modules=decoder.MODULES
    | decoder.in_layers(sinks=Bare("self_attn.sinks"), router="mlp.router")
    | decoder.fused_experts("mlp.experts"),
    transposed=r".*\.expert_",
    turns={"expert_gate": lambda block: block.feed_forward.width},
    heeds=("quantization_config",),
)
