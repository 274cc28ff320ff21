"""A GGUF file's settings, read so that none which changes the maths goes unheeded."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from kvdecode.errors import ModelError
from kvdecode.gguf_files.header import GgufTensor
from kvdecode.models.config import MAX_LAYERS, Config

_NEUTRAL: dict[str, tuple[object, ...]] = {
    "attention.causal": (True,),
    "attention.clamp_kqv": (0,),
    "attention.max_alibi_bias": (0,),
    "attention.sliding_window": (0,),
    "attn_logit_softcapping": (0,),
    "expert_count": (0,),
    "expert_gating_func": (0, 1),
    "expert_group_count": (0, 1),
    "expert_group_used_count": (0, 1),
    "expert_shared_feed_forward_length": (0,),
    "expert_weights_norm": (True,),
    "expert_weights_scale": (0, 1),
    "final_logit_softcapping": (0,),
    "pooling_type": (0,),
    "rope.scaling.attn_factor": (1,),
    "rope.scaling.yarn_ext_factor": (1,),
    "tensor_data_layout": ("Meta AI original pth",),
}
"""The values at which a key changes nothing."""
_IDLE = (
    *("vocab_size", "feed_forward_length", "expert_feed_forward_length", "expert_used_count"),
    *("rope.scaling.finetuned", "rope.scaling.original_context_length", "full_attention_interval"),
    *("rope.dimension_sections", "n_deepstack_layers", "deepstack_mapping"),
    *(f"ssm.{size}_size" for size in ("inner", "state")),
    *("ssm.conv_kernel", "ssm.group_count", "ssm.time_step_rank"),
)
"""Keys that matter only with another key or tensor, or only for images."""
_TOWERS = "vision.", "audio.", "mm."
_TRANSFORMS = "prism."
"""Weights that expect their inputs to be transformed."""

ORIGINAL = "original_max_position_embeddings"


class _Watched(dict[str, Any]):
    def __init__(self, values: Mapping[str, Any]) -> None:
        super().__init__(values)
        self.asked: set[str] = set()

    def get(self, key: str, default: Any = None) -> Any:
        self.asked.add(key)
        return super().get(key, default)


class GgufSettings:
    """The keys of one architecture, without its name in front, and what its tensors imply."""

    def __init__(
        self, metadata: Mapping[str, Any], tensors: Mapping[str, GgufTensor], where: str
    ) -> None:
        prefix = f"{metadata['general.architecture']}."
        own = {k: v for k, v in metadata.items() if k.startswith((prefix, _TRANSFORMS))}
        self._values = _Watched({k.removeprefix(prefix): _tidy(v) for k, v in own.items()})
        self.keys, self.tensors = Config(self._values, where), tensors
        blocks = self.keys.count("block_count", at_most=MAX_LAYERS)
        self.depth = blocks - self.keys.whole("nextn_predict_layers", 0, at_most=blocks - 1)
        self.width = self.keys.count("embedding_length")
        self.context = self.keys.count("context_length")
        self.heads = self.uniform("attention.head_count")
        self.head_size = self.size_of_heads("", self.width // self.heads)

    def refuse_unheeded(self) -> None:
        for key in sorted(self._values.keys() - self._values.asked - {*_IDLE}):
            if not key.startswith(_TOWERS) and self._values[key] not in _NEUTRAL.get(key, ()):
                self.keys.unsupported(key, "Use a model that does not set it.")

    def has(self, *endings: str) -> bool:
        return any(name.startswith("blk.") and name.endswith(endings) for name in self.tensors)

    def tensor(self, name: str) -> GgufTensor:
        if name not in self.tensors:
            raise ModelError(f"{self.keys.where} has no tensor {name}. Use a complete file.")
        return self.tensors[name]

    def per_layer(self, key: str, default: int | None = None) -> list[int]:
        """A key has one value for all layers, or a list."""
        values = self.keys.get(key, default)
        values = values[: self.depth] if isinstance(values, list) else [values] * self.depth
        if len(values) < self.depth or not all(isinstance(n, int) and n >= 0 for n in values):
            self.keys.invalid(key, f"a whole number, or one for each of {self.depth} layers")
        return [int(value) for value in values]

    def uniform(self, key: str, default: int | None = None) -> int:
        """The value of all the layers that have such a part, or 1 if none has."""
        values = set(self.per_layer(key, default)) - {0}
        if len(values) > 1:
            self.keys.unsupported(key, "Use a model whose layers agree on it.")
        return max(values, default=1)

    def optional(self, key: str) -> float | None:
        """llama.cpp takes 0 for absent."""
        return self.keys.number(key) if self.keys.get(key) else None

    def size_of_heads(self, suffix: str, default: int) -> int:
        size = self.keys.count(f"attention.key_length{suffix}", default)
        self.keys.require(f"attention.value_length{suffix}", size)
        return size

    def slides(self, period: int) -> list[int]:
        """For each layer, whether it has the window. Of each `period`, the last has none."""
        key = "attention.sliding_window_pattern"
        if isinstance(self.keys.get(key), list):
            return self.per_layer(key)
        period = self.keys.whole(key, period)
        return [not period or (index + 1) % period != 0 for index in range(self.depth)]

    def rope(self) -> dict[str, Any]:
        """As `rope_parameters`."""
        keys = self.keys
        dimensions = keys.count("rope.dimension_count", self.head_size, at_most=self.head_size)
        rope: dict[str, Any] = {"rope_theta": keys.number("rope.freq_base", 1e4)}
        if dimensions < self.head_size:
            share = dimensions / self.head_size
            is_short = share * self.head_size < dimensions
            rope["partial_rotary_factor"] = math.nextafter(share, 1) if is_short else share
        factor = self.optional("rope.scaling.factor") or self.optional("rope.scale_linear") or 1
        kinds = {kind: kind for kind in ("none", "linear", "yarn", "longrope")}
        kind = keys.choice("rope.scaling.type", kinds, "linear")
        if kind == "none" or (kind == "linear" and factor == 1):
            return rope | (self._divisors(dimensions // 2) or {"rope_type": "default"})
        if kind == "longrope":
            self.tensor("rope_factors_short.weight")
            return rope | self._divisors(dimensions // 2)
        if self._divisors(dimensions // 2):
            keys.unsupported("rope.scaling.type", "Use a file that scales its rotations only once.")
        return (
            rope | {"rope_type": kind, "factor": factor} | (self._yarn() if kind == "yarn" else {})
        )

    def original_context(self) -> int:
        return self.keys.count("rope.scaling.original_context_length", self.context)

    def _yarn(self) -> dict[str, Any]:
        names = {
            "beta_fast": "beta_fast",
            "beta_slow": "beta_slow",
            "attention_factor": "attn_factor",
            "mscale_all_dim": "log_multiplier",
        }
        given = {ours: self.optional(f"rope.scaling.yarn_{its}") for ours, its in names.items()}
        yarn: dict[str, Any] = {name: value for name, value in given.items() if value}
        if "mscale_all_dim" in yarn:
            yarn["mscale"] = 1.0
        if self.keys.get("rope.scaling.yarn_truncate") is not None:
            yarn["truncate"] = self.keys.flag("rope.scaling.yarn_truncate", True)
        return yarn | {ORIGINAL: self.original_context()}

    def _divisors(self, pairs: int) -> dict[str, Any]:
        """Tensors that divide each frequency. A single one is a LongRoPE that never switches."""
        if "rope_freqs.weight" in self.tensors:
            short = long = self._numbers("rope_freqs.weight", pairs)
            original = self.context
        elif {"rope_factors_short.weight", "rope_factors_long.weight"} & self.tensors.keys():
            short, long = (
                self._numbers(f"rope_factors_{name}.weight", pairs) for name in ("short", "long")
            )
            original = self.original_context()
        else:
            return {}
        return {
            "rope_type": "longrope",
            "short_factor": short,
            "long_factor": long,
            "attention_factor": self.keys.number("rope.scaling.attn_factor", 1),
            ORIGINAL: original,
        }

    def _numbers(self, name: str, count: int) -> list[float]:
        tensor = self.tensor(name)
        if (tensor.type, tensor.shape) != ("F32", (count,)):
            raise ModelError(
                f"{self.keys.where} must have {count} values of type F32 in {name}. "
                "Convert the model again."
            )
        values = np.fromfile(tensor.path, "<f4", count, offset=tensor.offset)
        return [_tidy(value) for value in values.tolist()]


def _tidy(value: Any) -> Any:
    """A float32 becomes the shortest decimal that rounds to it, which the model's config had."""
    if isinstance(value, float) and abs(value) < 1e38:
        return float(str(np.float32(value)))
    return value
