"""GPT-NeoX and Pythia: layer norms, attention beside the MLP, and partial rotary positions."""

from dataclasses import replace

from kvdecode.models.config import Config
from kvdecode.models.families import decoder
from kvdecode.models.families.family import Family
from kvdecode.models.spec import Block, Spec


def _read(config: Config) -> Spec:
    older = {"rope_theta": "rotary_emb_base", "partial_rotary_factor": "rotary_pct"}
    given = {key: config.number(old) for key, old in older.items() if config.get(old) is not None}
    config = config.with_values(**given, num_key_value_heads=None, head_dim=None)
    if (width := config.count("hidden_size")) % config.count("num_attention_heads"):
        config.invalid("num_attention_heads", f"a divisor of hidden_size ({width})")
    attention = decoder.read_attention(config, biased=True, partial=True)
    mlp = replace(decoder.read_mlp(config, "intermediate_size"), gated=False, bias=True)
    block = Block(attention, mlp, parallel=config.flag("use_parallel_residual", True))
    spec = decoder.read_spec(config, decoder.uniform(config, block))
    epsilon = config.number("layer_norm_eps", 1e-5)
    return replace(spec, norm="layer", epsilon=epsilon, sensitive_head=True)


GPT_NEOX = Family(
    classes=("GPTNeoXForCausalLM",),
    defaults={
        **decoder.DEFAULTS,
        "vocab_size": 50432,
        "hidden_size": 6144,
        "intermediate_size": 24576,
        "num_hidden_layers": 44,
        "num_attention_heads": 64,
        "hidden_act": "gelu",
        "attention_bias": True,
        "partial_rotary_factor": 0.25,
    },
    read=_read,
    modules={
        "embedding": "gpt_neox.embed_in",
        "layers.{}.attention_norm": "gpt_neox.layers.{}.input_layernorm",
        "layers.{}.query": "gpt_neox.layers.{}.attention.query_key_value",
        "layers.{}.key": "gpt_neox.layers.{}.attention.query_key_value",
        "layers.{}.value": "gpt_neox.layers.{}.attention.query_key_value",
        "layers.{}.output": "gpt_neox.layers.{}.attention.dense",
        "layers.{}.mlp_norm": "gpt_neox.layers.{}.post_attention_layernorm",
        "layers.{}.up": "gpt_neox.layers.{}.mlp.dense_h_to_4h",
        "layers.{}.down": "gpt_neox.layers.{}.mlp.dense_4h_to_h",
        "final_norm": "gpt_neox.final_layer_norm",
        "head": "embed_out",
    },
    other_prefixes={"embed_out.": "lm_head."},
    turns={"query": lambda block: block.mixer.heads},
)
