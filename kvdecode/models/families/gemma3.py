"""Gemma 3's text model: Gemma 2 with Q/K norms, and other frequencies in the layers that slide."""

from dataclasses import replace
from typing import Any

from kvdecode.models.config import Config
from kvdecode.models.families import decoder, gemma2
from kvdecode.models.families.family import Family
from kvdecode.models.spec import Block, Spec


def _read(config: Config) -> Spec:
    """As in transformers, `attn_logit_softcapping` has no effect."""
    sections = Config(config.section("rope_parameters"), config.where)
    if sections.values.keys() - decoder.LAYER_TYPES:
        config.invalid("rope_parameters", f"keyed by {' and '.join(decoder.LAYER_TYPES)}")

    def block(rope: dict[str, Any], base: float) -> Block:
        own = config.with_values(rope_scaling=None, rope_parameters=rope, rope_theta=base)
        read = gemma2.read_block(own).with_mixer(qk_norm=True)
        if read.mixer.rotary and len(read.mixer.rotary.tables()) > 1:
            config.unsupported("rope_parameters", "Use a Gemma without longrope.")
        return read

    scaled = sections.section(decoder.FULL) | config.section("rope_scaling")
    full = block(scaled, config.number("rope_theta", 1e6))
    local = block(sections.section(decoder.SLIDING), config.number("rope_local_base_freq", 1e4))
    period = config.count("sliding_window_pattern", 6)
    blocks = decoder.windowed(config, full, lambda index: (index + 1) % period != 0, local)
    return gemma2.read_spec(config, blocks)


def _read_inner(config: Config) -> Spec:
    """As in transformers, the outer model owns the head, and does not cap its logits."""
    text = Config(config.section("text_config"), f"{config.where}: text_config")
    text.require_plain_decoder()
    tied = config.flag("tie_word_embeddings", True)
    text = text.with_values(tie_word_embeddings=tied, final_logit_softcapping=None)
    return _read(text.with_defaults(**GEMMA3_TEXT.defaults))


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
GEMMA3 = Family(
    classes=("Gemma3ForConditionalGeneration",),
    read=_read_inner,
    modules={ours: f"language_model.{theirs}" for ours, theirs in GEMMA3_TEXT.modules.items()},
    other_prefixes={"language_model.model.": "model.language_model.", "language_model.lm": "lm"},
    norms_less_one=True,
)
"""The text model inside a checkpoint that also takes images."""
