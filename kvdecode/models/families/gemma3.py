"""Gemma 3's text model: Gemma 2 with Q/K norms, and other frequencies in the layers that slide."""

from dataclasses import replace
from typing import Any

from kvdecode.models.config import Config
from kvdecode.models.families import decoder, gemma2
from kvdecode.models.spec import Block, Spec


def _read(config: Config) -> Spec:
    """As in transformers, `attn_logit_softcapping` has no effect."""
    sections = Config(config.section("rope_parameters"), config.where)
    if sections.values.keys() - decoder.LAYER_TYPES:
        config.invalid("rope_parameters", f"keyed by {' and '.join(decoder.LAYER_TYPES)}")

    def block(rope: dict[str, Any], base: float) -> Block:
        own = config.with_values(rope_scaling=None, rope_parameters=rope, rope_theta=base)
        attention = replace(gemma2.read_attention(own), qk_norm=True)
        if attention.rotary and len(attention.rotary.tables()) > 1:
            config.unsupported("rope_parameters", "Use a Gemma without longrope.")
        return gemma2.read_block(own, attention)

    scaled = sections.section(decoder.FULL) | config.section("rope_scaling")
    full = block(scaled, config.number("rope_theta", 1e6))
    local = block(sections.section(decoder.SLIDING), config.number("rope_local_base_freq", 1e4))
    period = config.count("sliding_window_pattern", 6)
    blocks = decoder.windowed(config, full, lambda index: (index + 1) % period != 0, local)
    return gemma2.read_spec(config, blocks)


GEMMA3_TEXT = replace(
    gemma2.GEMMA2,
    classes=("Gemma3ForCausalLM",),
    defaults={
        **gemma2.GEMMA2.defaults,
        "vocab_size": 262208,
        "max_position_embeddings": 131072,
        "final_logit_softcapping": None,
    },
    read=_read,
)
