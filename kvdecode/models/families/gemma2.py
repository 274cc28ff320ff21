"""Gemma 2: norms after attention and the MLP, capped scores and logits, alternate windows."""

from dataclasses import replace

from kvdecode.models.config import ACTIVATIONS, Config
from kvdecode.models.families import decoder
from kvdecode.models.families.family import Family
from kvdecode.models.parts import Attention, Mlp
from kvdecode.models.spec import Block, Spec


def read_attention(config: Config) -> Attention:
    config.require("use_bidirectional_attention", False)
    attention = decoder.read_attention(config, biased=True)
    return replace(attention, scale=config.number("query_pre_attn_scalar", 256) ** -0.5)


def read_block(config: Config, attention: Attention) -> Block:
    activation = config.choice("hidden_activation", ACTIVATIONS, "gelu_pytorch_tanh")
    mlp = Mlp(width=config.count("intermediate_size"), activation=activation)
    return Block(attention, mlp, post_norms=True)


def read_spec(config: Config, blocks: list[Block]) -> Spec:
    spec = decoder.read_spec(config, blocks)
    cap = config.optional_number("final_logit_softcapping")
    return replace(spec, embedding_scale=spec.width**0.5, logit_cap=cap)


def _read(config: Config) -> Spec:
    block = read_block(config, read_attention(config)).with_mixer(
        score_cap=config.optional_number("attn_logit_softcapping")
    )
    return read_spec(config, decoder.windowed(config, block, lambda index: index % 2 == 0))


GEMMA2 = Family(
    classes=("Gemma2ForCausalLM",),
    defaults={
        "vocab_size": 256000,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 8192,
        "sliding_window": 4096,
        "attn_logit_softcapping": 50.0,
        "final_logit_softcapping": 30.0,
        "tie_word_embeddings": True,
    },
    read=_read,
    modules={
        **decoder.MODULES,
        "layers.{}.attention_post_norm": "model.layers.{}.post_attention_layernorm",
        "layers.{}.mlp_norm": "model.layers.{}.pre_feedforward_layernorm",
        "layers.{}.mlp_post_norm": "model.layers.{}.post_feedforward_layernorm",
    },
    norms_less_one=True,
)
