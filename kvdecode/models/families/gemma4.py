"""Gemma 4's text models. Full layers have wider heads than those that slide, and the last layers
borrow the keys and values of earlier ones. Some have an input for each layer, and some experts.
"""

from dataclasses import replace
from typing import Any

from kvdecode.models.config import ACTIVATIONS, Config
from kvdecode.models.families import decoder, gemma2
from kvdecode.models.families.decoder import FULL, SLIDING
from kvdecode.models.families.family import Bare, Family
from kvdecode.models.parts import Attention, LayerInput, Mlp, MlpBesideExperts
from kvdecode.models.spec import Block, FeedForward, Spec

_ROPE = {
    SLIDING: {"rope_type": "default", "rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}
_PER_LAYER = {"head_dim", "num_key_value_heads"}


def _read(config: Config) -> Spec:
    if config.get("use_bidirectional_attention") not in (None, "vision"):
        config.unsupported("use_bidirectional_attention", "Use a model that generates text.")
    depth = decoder.depth(config)
    usual = [SLIDING if (index + 1) % 6 else FULL for index in range(depth)]
    kinds = [*config.per_layer("layer_types", decoder.LAYER_TYPES, usual)[:-1], FULL]
    owners = depth - config.whole("num_kv_shared_layers", 0, at_most=depth - 1)
    lenders = {kind: index for index, kind in enumerate(kinds[:owners])}
    if lenders.keys() != set(kinds):
        config.invalid("num_kv_shared_layers", "so few that each kind of layer has a lender")

    activation = config.choice("hidden_activation", ACTIVATIONS, "gelu_pytorch_tanh")
    width = config.whole("hidden_size_per_layer_input", 0)
    if width:
        config.require("vocab_size_per_layer_input", config.count("vocab_size"))
    blocks = []
    for index, kind in enumerate(kinds):
        mlp = Mlp(width=config.count("intermediate_size"), activation=activation)
        if index < owners:
            attention = _attention(config, index, kind)
        else:
            attention = replace(_attention(config, lenders[kind], kind), borrows=lenders[kind])
            mlp = replace(mlp, width=mlp.width * (1 + config.flag("use_double_wide_mlp", False)))
        blocks.append(
            Block(
                attention,
                _feed_forward(config, mlp),
                post_norms=True,
                layer_input=LayerInput(width, activation) if width else None,
                scales_stream=True,
            )
        )
    return gemma2.read_spec(config, blocks)


def _read_unified(config: Config) -> Spec:
    return _read(config.with_values(hidden_size_per_layer_input=0, enable_moe_block=False))


def _attention(config: Config, index: int, kind: str) -> Attention:
    rope = Config(config.section("rope_parameters") or _ROPE, config.where).section(kind)
    own = config.with_values(**_overrides(config, index, kind), rope_parameters=rope)
    attention = decoder.read_attention(own, biased=True)
    if attention.rotary and len(attention.rotary.tables()) > 1:
        config.unsupported("rope_parameters", "Use a Gemma with one set of frequencies.")
    return replace(
        attention,
        scale=1.0,
        qk_norm=True,
        value_norm=True,
        window=config.count("sliding_window") if kind == SLIDING else None,
        key_is_value=kind == FULL and config.flag("attention_k_eq_v", False),
    )


def _overrides(config: Config, index: int, kind: str) -> dict[str, Any]:
    """Published configs have `global_` keys. transformers saves them as `per_layer_config`."""
    if "per_layer_config" in config.values:
        given = {str(k).lstrip("0"): v for k, v in config.section("per_layer_config").items()}
        own = Config(given, config.where).section(str(index or ""))
        if own.keys() - _PER_LAYER:
            config.unsupported("per_layer_config", "Use a model that varies only its heads.")
        return own
    if kind == SLIDING:
        return {}
    heads = config.flag("attention_k_eq_v", False) and config.get("num_global_key_value_heads")
    own = {"head_dim": config.count("global_head_dim", 512)}
    return own | ({"num_key_value_heads": heads} if heads else {})


def _feed_forward(config: Config, mlp: Mlp) -> FeedForward:
    if not config.flag("enable_moe_block", False):
        return mlp
    experts = replace(
        decoder.read_experts(config, "moe_intermediate_size", "top_k_experts"),
        activation=mlp.activation,
        score_scale=config.count("hidden_size") ** -0.5,
        has_expert_scales=True,
    )
    return MlpBesideExperts(mlp, experts)


GEMMA4_TEXT = Family(
    classes=("Gemma4ForCausalLM",),
    defaults={
        **gemma2.GEMMA2.defaults,
        "vocab_size": 262144,
        "num_hidden_layers": 30,
        "max_position_embeddings": 131072,
        "sliding_window": 512,
        "final_logit_softcapping": None,
        "hidden_size_per_layer_input": 256,
    },
    read=_read,
    modules={
        **gemma2.GEMMA2.modules,
        "input_embedding": "model.embed_tokens_per_layer",
        "input_projection": "model.per_layer_model_projection",
        "input_norm": "model.per_layer_projection_norm",
        **decoder.fused_experts("experts"),
        **decoder.in_layers(
            input_gate="per_layer_input_gate",
            input_output="per_layer_projection",
            input_post_norm="post_per_layer_input_norm",
            stream_scale=Bare("layer_scalar"),
            dense_post_norm="post_feedforward_layernorm_1",
            router_norm=Bare("router.scale"),
            router="router.proj",
            expert_scales=Bare("router.per_expert_scale"),
            experts_norm="pre_feedforward_layernorm_2",
            experts_post_norm="post_feedforward_layernorm_2",
        ),
    },
    heeds=("per_layer_config",),
)
GEMMA4_UNIFIED_TEXT = replace(
    GEMMA4_TEXT,
    classes=("Gemma4UnifiedForCausalLM",),
    defaults={**GEMMA4_TEXT.defaults, "max_position_embeddings": 262144, "sliding_window": 1024},
    read=_read_unified,
)
