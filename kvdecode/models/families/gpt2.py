"""GPT-2 and its distillations."""

from dataclasses import replace

from kvdecode.models.config import ACTIVATIONS, MAX_HEAD_SIZE, MAX_LAYERS, Config
from kvdecode.models.families.family import Family
from kvdecode.models.parts import Attention, Mlp
from kvdecode.models.spec import Block, Spec

_ALIASES = {
    "hidden_size": "n_embd",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
    "max_position_embeddings": "n_positions",
}


def _read(config: Config) -> Spec:
    aliased = {key: config.get(alias) for alias, key in _ALIASES.items() if config.get(alias)}
    config = config.with_values(**aliased)
    width, heads = config.count("n_embd", 768), config.count("n_head", 12)
    if width % heads:
        config.invalid("n_head", f"a divisor of n_embd ({width})")
    head_size = width // heads
    if head_size > MAX_HEAD_SIZE:
        config.unsupported("n_head", f"Use a model whose heads are at most {MAX_HEAD_SIZE} wide.")
    scale = head_size**-0.5 if config.flag("scale_attn_weights", True) else 1.0
    scale_by_depth = config.flag("scale_attn_by_inverse_layer_idx", False)

    attention = Attention(
        heads=heads,
        kv_heads=heads,
        head_size=head_size,
        scale=scale,
        qkv_bias=True,
        output_bias=True,
    )
    activation = config.choice("activation_function", ACTIVATIONS, "gelu_new")
    mlp = Mlp(
        width=config.count("n_inner", 4 * width), activation=activation, gated=False, bias=True
    )
    blocks = tuple(
        Block(replace(attention, scale=scale / (index + 1)) if scale_by_depth else attention, mlp)
        for index in range(config.count("n_layer", 12, at_most=MAX_LAYERS))
    )
    return Spec(
        vocab_size=config.count("vocab_size", 50257),
        width=width,
        max_length=config.count("n_positions", 1024),
        blocks=blocks,
        norm="layer",
        epsilon=config.number("layer_norm_epsilon", 1e-5),
        tied=config.flag("tie_word_embeddings", True),
        learned_positions=True,
        sensitive_head=True,
    )


GPT2 = Family(
    classes=("GPT2LMHeadModel", "GPT2DoubleHeadsModel", "GPT2Model"),
    read=_read,
    modules={
        "embedding": "transformer.wte",
        "positions": "transformer.wpe",
        "layers.{}.attention_norm": "transformer.h.{}.ln_1",
        "layers.{}.query": "transformer.h.{}.attn.c_attn",
        "layers.{}.key": "transformer.h.{}.attn.c_attn",
        "layers.{}.value": "transformer.h.{}.attn.c_attn",
        "layers.{}.output": "transformer.h.{}.attn.c_proj",
        "layers.{}.mlp_norm": "transformer.h.{}.ln_2",
        "layers.{}.up": "transformer.h.{}.mlp.c_fc",
        "layers.{}.down": "transformer.h.{}.mlp.c_proj",
        "final_norm": "transformer.ln_f",
        "head": "lm_head",
    },
    other_prefixes={"transformer.": ""},
    transposed="layers",
)
