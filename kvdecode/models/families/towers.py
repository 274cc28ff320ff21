"""Checkpoints that also have a vision or an audio tower. Only the text model inside is run."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from kvdecode.models.config import Config
from kvdecode.models.families.family import Family


@dataclass(frozen=True)
class WithTowers:
    outer_class: str
    text_types: tuple[str, ...]
    """The `model_type`s that its text model can have, the default first."""
    tied: bool
    """The outer model owns the head. This is whether it is tied where the config does not say."""
    overrides: Mapping[str, object] = field(default_factory=dict)

    def text_model(self, config: Config, families: Mapping[str, Family]) -> tuple[Config, Family]:
        text = Config(config.section("text_config"), f"{config.where}: text_config")
        family = families[self.text_types[0]]
        if self.text_types[1:]:
            options = {name: families[name] for name in self.text_types}
            family = text.choice("model_type", options, self.text_types[0])
        tied = config.flag(
            "tie_word_embeddings", self.tied or text.flag("tie_word_embeddings", False)
        )
        text = text.with_values(tie_word_embeddings=tied, architectures=None, **self.overrides)
        return text, replace(
            family,
            modules=_inside(family.modules),
            other_modules=_inside(family.other_modules),
            other_prefixes={
                "model.language_model.": "language_model.model.",
                "lm_": "language_model.lm_",
            },
        )


def _inside(modules: Mapping[str, str]) -> dict[str, str]:
    return {
        ours: type(its)(f"model.language_{its}") if its.startswith("model.") else its
        for ours, its in modules.items()
    }


WITH_TOWERS = {
    # As in transformers, Gemma 3's outer model does not cap its logits.
    "gemma3": WithTowers(
        "Gemma3ForConditionalGeneration", ("gemma3_text",), True, {"final_logit_softcapping": None}
    ),
    "gemma4": WithTowers("Gemma4ForConditionalGeneration", ("gemma4_text",), True),
    "gemma4_unified": WithTowers(
        "Gemma4UnifiedForConditionalGeneration", ("gemma4_unified_text",), True
    ),
    "lfm2_vl": WithTowers("Lfm2VlForConditionalGeneration", ("lfm2", "lfm2_moe"), True),
    "mistral3": WithTowers("Mistral3ForConditionalGeneration", ("mistral", "ministral3"), True),
    "qwen3_5": WithTowers("Qwen3_5ForConditionalGeneration", ("qwen3_5_text",), False),
    "qwen3_5_moe": WithTowers("Qwen3_5MoeForConditionalGeneration", ("qwen3_5_moe_text",), False),
    "qwen3_vl": WithTowers(
        "Qwen3VLForConditionalGeneration", ("qwen3",), False, {"use_sliding_window": False}
    ),
}
"""By `model_type`."""
