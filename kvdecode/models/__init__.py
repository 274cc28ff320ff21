"""From `config.json` to a spec, and a table of where each tensor is stored."""

import difflib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from kvdecode.models.config import Config
from kvdecode.models.families import FAMILIES
from kvdecode.models.families.family import Location
from kvdecode.models.families.towers import WITH_TOWERS
from kvdecode.models.quantisation import Scheme, read_schemes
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
    schemes: tuple[Scheme, ...] = ()
    """Those that its quantised matrices may be in."""


def describe(values: Mapping[str, Any], where: str) -> Architecture:
    """Interpret a parsed `config.json`, which errors will call `where`."""
    config = Config(values, where)
    model_type = config.get("model_type")
    if not isinstance(model_type, str) or model_type not in FAMILIES | WITH_TOWERS:
        config.unsupported("model_type", _nearest(str(model_type)))
    whole = config
    if outer := WITH_TOWERS.get(model_type):
        config.require_plain_decoder()
        _check_class(config, (outer.outer_class,))
        config, family = outer.text_model(config, FAMILIES)
    else:
        family = FAMILIES[model_type]
        _check_class(config, family.classes)
    unheeded = dict.fromkeys(family.heeds)
    config.with_values(**unheeded).require_plain_decoder()
    schemes = read_schemes(whole.with_values(**unheeded))
    schemes = schemes or read_schemes(config.with_values(**unheeded))
    spec = family.read(config.with_defaults(**family.defaults))
    return Architecture(spec, family.locations(spec), schemes)


def _check_class(config: Config, known: tuple[str, ...]) -> None:
    classes = config.get("architectures") or list(known)
    if not isinstance(classes, list) or not any(
        re.sub("^(FSDP|DDP)+", "", str(name)) in (*_WRAPPERS, *known) for name in classes
    ):
        config.unsupported("architectures", f"Use a model that generates text: a {known[0]}.")


def _nearest(model_type: str) -> str:
    names = sorted(FAMILIES | WITH_TOWERS)
    near = difflib.get_close_matches(model_type[:100].lower(), names, n=1)
    hint = f"The nearest that is supported is {near[0]}. " if near else ""
    return f"{hint}Run an ONNX export of this model, or use one of these: {', '.join(names)}."
