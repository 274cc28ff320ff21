"""The little that is taken from the configs beside an export. Every part is optional."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvdecode.exports.files.export import Export
from kvdecode.files import read_json

_LENGTHS = ("context_length", "max_position_embeddings", "n_positions", "max_seq_len", "n_ctx")
_SIZES = ("num_key_value_heads", "num_attention_heads", "n_head", "head_size", "head_dim")
_STATE_SIZES = ("conv_L_cache", "conv_kernel", "linear_conv_kernel_dim", "mamba_d_conv")
_LONGEST = (1 << 31) - 1
"""The most that a `Signature` can hold."""
_TABLE_OFFSET = re.compile("multi_?rotary_?cache_?concat_?offset", re.IGNORECASE)


@dataclass(frozen=True, kw_only=True)
class Settings:
    max_length: int | None
    sliding_window: int
    """0 if no layer has one."""
    every_layer_slides: bool
    sizes: tuple[int, ...]
    """Head counts, head sizes and the sizes of recurrent state."""
    is_encoder_decoder: bool
    switch: int | None
    """A longer sequence should have other rotary frequencies, at every position."""


def config_files(export: Export) -> list[Path]:
    """The nearest of each kind, the one that overrules the other last."""
    found = [
        next((folder / name for folder in export.text_folders if (folder / name).is_file()), None)
        for name in ("config.json", "genai_config.json")
    ]
    return [path for path in found if path]


def read_settings(export: Export) -> Settings:
    values: dict[str, Any] = {}
    for path in config_files(export):
        config = read_json(path)
        model = _section(config, "model")
        values |= config | _section(config, "text_config") | model | _section(model, "decoder")

    def counts(*keys: str) -> list[int]:
        return [values[key] for key in keys if type(values.get(key)) is int and values[key] > 0]

    kinds = values.get("layer_types")
    if isinstance(kinds, list):
        uniform = all(kind == "sliding_attention" for kind in kinds)
    else:
        alternates = "sliding_window_pattern" in values or values.get("model_type") == "gemma2"
        uniform = values.get("use_sliding_window", True) and not alternates
    return Settings(
        max_length=next((min(length, _LONGEST) for length in counts(*_LENGTHS)), None),
        sliding_window=next(iter(counts("sliding_window")), 0),
        every_layer_slides=bool(uniform),
        sizes=tuple(counts(*_SIZES, *_STATE_SIZES)),
        is_encoder_decoder=values.get("is_encoder_decoder") is True,
        switch=_switch(values),
    )


def _switch(values: dict[str, Any]) -> int | None:
    ropes = [_section(values, key) for key in ("rope_scaling", "rope_parameters")]
    ropes += [_section(rope, layer_type) for rope in ropes for layer_type in rope]
    stated = []
    for rope in ropes:
        kind = rope.get("rope_type", rope.get("type"))
        if kind in ("longrope", "su") or "long_factor" in rope:
            stated += [each.get("original_max_position_embeddings") for each in (rope, values)]
        elif kind == "dynamic":
            stated.append(values.get("max_position_embeddings"))
    # For some providers, onnxruntime-genai joins the two tables and leaves the choice to an option.
    providers = _section(values, "session_options").get("provider_options")
    for provider in providers if isinstance(providers, list) else ():
        for name in provider if isinstance(provider, dict) else ():
            options = _section(provider, name)
            stated += [options[key] for key in options if _TABLE_OFFSET.search(key)]
    lengths = [int(text) for text in map(str, stated) if text.isdecimal()]
    return min(filter(None, lengths), default=None)


def _section(config: dict[str, Any], key: str) -> dict[str, Any]:
    section = config.get(key)
    return section if isinstance(section, dict) else {}
