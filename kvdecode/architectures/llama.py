"""Llama and the models that share its `model_type`, such as SmolLM2."""

from kvdecode.architectures.config import ACTIVATIONS, MAX_HEAD_SIZE, MAX_LAYERS, Config
from kvdecode.architectures.family import Family
from kvdecode.architectures.rotary import inverse_frequencies
from kvdecode.architectures.spec import Layer, Spec


def _read(config: Config) -> Spec:
    width = config.count("hidden_size", 4096)
    heads = config.count("num_attention_heads", 32)
    kv_heads = config.count("num_key_value_heads", heads)
    if heads % kv_heads:
        config.invalid("num_key_value_heads", f"a divisor of num_attention_heads ({heads})")
    head_size = config.count("head_dim", width // heads, at_most=MAX_HEAD_SIZE)
    if head_size % 2:
        config.invalid("head_dim", f"even for rotary positions, not {head_size}")
    max_length = config.count("max_position_embeddings", 2048)
    if config.count("sliding_window", max_length) < max_length:
        config.unsupported("sliding_window", "Use a model that attends to its whole context.")

    layer = Layer(
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        attention_scale=head_size**-0.5,
        qkv_bias=config.flag("attention_bias", False),
        output_bias=config.flag("attention_bias", False),
        rotary=inverse_frequencies(config, head_size),
        mlp_width=config.count("intermediate_size", 11008),
        mlp_bias=config.flag("mlp_bias", False),
        activation=config.choice("hidden_act", ACTIVATIONS, "silu"),
        gated=True,
    )
    return Spec(
        vocab_size=config.count("vocab_size", 32000),
        width=width,
        max_length=max_length,
        layers=(layer,) * config.count("num_hidden_layers", 32, at_most=MAX_LAYERS),
        norm="rms",
        epsilon=config.number("rms_norm_eps", 1e-6),
        tied=config.flag("tie_word_embeddings", False),
    )


LLAMA = Family(
    classes=("LlamaForCausalLM", "LLaMAForCausalLM"),
    read=_read,
    modules={
        "embedding": "model.embed_tokens",
        "layers.{}.attention_norm": "model.layers.{}.input_layernorm",
        "layers.{}.query": "model.layers.{}.self_attn.q_proj",
        "layers.{}.key": "model.layers.{}.self_attn.k_proj",
        "layers.{}.value": "model.layers.{}.self_attn.v_proj",
        "layers.{}.output": "model.layers.{}.self_attn.o_proj",
        "layers.{}.mlp_norm": "model.layers.{}.post_attention_layernorm",
        "layers.{}.gate": "model.layers.{}.mlp.gate_proj",
        "layers.{}.up": "model.layers.{}.mlp.up_proj",
        "layers.{}.down": "model.layers.{}.mlp.down_proj",
        "final_norm": "model.norm",
        "head": "lm_head",
    },
)
