"""From `config.json` to a per-layer spec, and a table of where each tensor is stored."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from kvdecode.architectures.config import Config
from kvdecode.architectures.family import Location
from kvdecode.architectures.gpt2 import GPT2
from kvdecode.architectures.llama import LLAMA
from kvdecode.architectures.spec import Spec

FAMILIES = {"gpt2": GPT2, "llama": LLAMA}
"""By `model_type`."""


@dataclass(frozen=True)
class Architecture:
    spec: Spec
    locations: Mapping[str, Location]


def describe(values: Mapping[str, Any], where: str) -> Architecture:
    """Interpret a parsed `config.json`, which errors will call `where`."""
    config = Config(values, where)
    family = config.choice("model_type", FAMILIES)
    classes = config.get("architectures") or list(family.classes)
    if not isinstance(classes, list) or not any(name in family.classes for name in classes):
        config.unsupported(
            "architectures", f"Use a model that generates text: a {family.classes[0]}."
        )
    if config.get("quantization_config"):
        config.unsupported(
            "quantization_config", "Use the unquantised checkpoint, with precision int8 or int4."
        )
    config.require("is_causal", True)
    config.require("is_encoder_decoder", False)
    config.require("add_cross_attention", False)
    config.require("pruned_heads", {})
    spec = family.read(config)
    return Architecture(spec, family.locations(spec))
