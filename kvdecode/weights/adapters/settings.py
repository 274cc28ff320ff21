"""`adapter_config.json`. A key is heeded, is known to change no result, or is refused."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Any, TypeVar

from msgspec import Meta

from kvdecode.errors import ModelError
from kvdecode.files import MERGE_CURE, checked, read_json

T = TypeVar("T")
_Rank = Annotated[int, Meta(gt=0)]
_Tokens = list[Annotated[int, Meta(ge=0, lt=1 << 24)]]

_WITHOUT_EFFECT = {
    *("base_model_name_or_path", "revision", "auto_mapping", "peft_version", "inference_mode"),
    *("lora_dropout", "runtime_config", "merge_weights", "megatron_core", "qalora_group_size"),
    *("bias", "fan_in_fan_out", "layers_pattern"),  # The tensors show these.
    *("astra_config", "corda_config", "eva_config", "loftq_config", "lora_ga_config"),
}
_INITS = (None, True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
"""Those that leave the base's weights as they are."""
_VARIANTS = {
    "alora_invocation_tokens": "Activated LoRA (aLoRA)",
    "arrow_config": "Arrow routing",
    "kasa_config": "KaSA",
    "layer_replication": "layer replication",
    "monteclora_config": "MonteCLoRA",
    "use_bdlora": "BD-LoRA",
    "use_qalora": "QA-LoRA",
    "velora_config": "VeLoRA",
}


@dataclass(frozen=True)
class LoraSettings:
    r: _Rank = 8
    lora_alpha: float = 8
    rank_pattern: dict[str, _Rank] | None = None
    alpha_pattern: dict[str, float] | None = None
    use_rslora: bool = False
    use_dora: bool = False
    lora_bias: bool = False
    ensure_weight_tying: bool = False
    modules_to_save: list[str] | None = None
    trainable_token_indices: _Tokens | dict[str, _Tokens] | None = None
    target_parameters: list[str] | None = None
    target_modules: list[str] | str | None = None
    exclude_modules: list[str] | str | None = None
    layers_to_transform: list[int] | int | None = None

    @classmethod
    def read(cls, path: Path) -> "LoraSettings":
        values = read_json(path)
        _refuse_other_kinds(dict(values), path)
        settings = checked(values, cls, path)
        for pattern in (*(settings.rank_pattern or ()), *(settings.alpha_pattern or ())):
            try:
                _matches(pattern, "")
            except re.error as error:
                raise ModelError(
                    f"{path} has the pattern {pattern!r}, which is not valid: {error}. Correct it."
                ) from error
        return settings

    def rank(self, target: str) -> int:
        return _for_target(self.rank_pattern, target, self.r)

    def scale(self, target: str) -> float:
        alpha, rank = _for_target(self.alpha_pattern, target, self.lora_alpha), self.rank(target)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)

    def targets_parameter(self, name: str) -> bool:
        return _ends_with(name, self.target_parameters)

    def copies(self, module: str) -> bool:
        """Whether a copy of it was trained, which is then tied to nothing."""
        return module.endswith(tuple(self.modules_to_save or ()))

    def tokens_of(self, module: str) -> list[int]:
        if isinstance(indices := self.trainable_token_indices, dict):
            return next((own for end, own in indices.items() if module.endswith(end)), [])
        return indices or []

    def surely_targets(self, name: str) -> bool:
        """False where a pattern or an exception would have to be followed."""
        if self.exclude_modules or self.layers_to_transform is not None:
            return False
        if isinstance(self.target_modules, str):
            return self.target_modules == "all-linear"
        module = name.removesuffix(".weight")
        return _ends_with(module, self.target_modules) or self.targets_parameter(name)

    def lasting(self) -> dict[str, object]:
        """What gives the tensors their meaning. Saved contexts record it: never change it."""
        return {
            "ranks": [self.r, *(self.rank_pattern or {}).items()],
            "alphas": [float(self.lora_alpha), *(self.alpha_pattern or {}).items()],
            "rslora": self.use_rslora,
            "tying": self.ensure_weight_tying,
            "copies": sorted(self.modules_to_save or ()),
            "tokens": self.trainable_token_indices,
            "parameters": sorted(self.target_parameters or ()),
        }


def _refuse_other_kinds(values: dict[str, Any], path: Path) -> None:
    if (kind := values.pop("peft_type", None)) != "LORA":
        raise ModelError(f"{path} has peft_type {kind!r}, and only LORA runs. {MERGE_CURE}")
    if (task := values.pop("task_type", None)) not in (None, "CAUSAL_LM"):
        raise ModelError(f"{path} has task_type {task!r}. Use an adapter for CAUSAL_LM.")
    if (init := values.pop("init_lora_weights", None)) not in _INITS:
        raise ModelError(
            f"{path} has init_lora_weights {init!r}, which changes the base's weights before "
            f"training. {MERGE_CURE} Or, where peft can, save it as a plain LoRA, with "
            "path_initial_model_for_weight_conversion."
        )
    known = _WITHOUT_EFFECT | {field.name for field in fields(LoraSettings)}
    for key, value in values.items():
        if key in _VARIANTS and value:
            raise ModelError(
                f"{path} sets {key}, but {_VARIANTS[key]} is not supported. Use a plain LoRA or "
                "DoRA, or a merged model."
            )
        if key not in known and value:
            raise ModelError(
                f"{path} sets {key!r}, which kvdecode does not know. {MERGE_CURE} If the key "
                "changes no result, remove it."
            )


def _ends_with(name: str, ends: list[str] | None) -> bool:
    return any(f".{name}".endswith(f".{end}") for end in ends or ())


def _matches(pattern: str, target: str) -> bool:
    return re.match(rf"(.*\.)?({pattern})$", target) is not None


def _for_target(patterns: Mapping[str, T] | None, target: str, usual: T) -> T:
    return next((own for key, own in (patterns or {}).items() if _matches(key, target)), usual)
