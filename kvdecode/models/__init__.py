"""From `config.json` to a spec, and a table of where each tensor is stored."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from kvdecode.models.config import Config
from kvdecode.models.families import FAMILIES
from kvdecode.models.families.family import Location
from kvdecode.models.spec import Spec

_WRAPPERS = (
    "CheckpointWrapper",
    "DataParallel",
    "DeepSpeedEngine",
    "DistributedDataParallel",
    "FullyShardedDataParallel",
    "OptimizedModule",
    "PeftModel",
    "PeftModelForCausalLM",
)
"""Classes that trainers put around a model, and then save as its own."""


@dataclass(frozen=True)
class Architecture:
    spec: Spec
    locations: Mapping[str, Location]


def describe(values: Mapping[str, Any], where: str) -> Architecture:
    """Interpret a parsed `config.json`, which errors will call `where`."""
    config = Config(values, where)
    family = config.choice("model_type", FAMILIES)
    classes = config.get("architectures") or list(family.classes)
    if not isinstance(classes, list) or not any(
        re.sub("^(FSDP|DDP)+", "", str(name)) in (*_WRAPPERS, *family.classes) for name in classes
    ):
        config.unsupported(
            "architectures", f"Use a model that generates text: a {family.classes[0]}."
        )
    if config.get("quantization_config"):
        config.unsupported(
            "quantization_config", "Use the unquantised checkpoint, with precision int8 or int4."
        )
    config.require_plain_decoder()
    spec = family.read(config.with_defaults(**family.defaults))
    return Architecture(spec, family.locations(spec))
