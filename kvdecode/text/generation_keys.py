"""Every key of transformers' GenerationConfig and of onnxruntime-genai's `search`.

A key is followed, or cannot change the text, or is named when it has a value that would.
"""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, NamedTuple, TypeAlias

import msgspec
from msgspec import Meta

from kvdecode.errors import ModelError

Ids: TypeAlias = tuple[int, ...]

_NEUTRAL: dict[str, object] = {
    "constraints": None,
    "dola_layers": None,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "exponential_decay_length_penalty": None,
    "force_bos_token_to_be_generated": False,
    "force_words_ids": None,
    "guidance_scale": 1,
    "max_time": None,
    "num_beams": 1,
    "num_return_sequences": 1,
    "penalty_alpha": 0,
    "random_seed": -1,
    "remove_invalid_values": False,
    "token_healing": False,
    "top_h": None,
    "typical_p": 1,
    "watermarking_config": None,
}
"""Those that are not followed, each with the value at which it does nothing."""

_NEUTRAL_FOR_BEAMS: dict[str, object] = {
    "diversity_penalty": 0,
    "early_stopping": False,
    "length_penalty": 1,
    "num_beam_groups": 1,
}

_HARMLESS = {
    *("bos_token_id", "eos_token_id"),  # Read from every file.
    *("pad_token_id", "decoder_start_token_id", "renormalize_logits", "blank_penalty"),
    *("output_attentions", "output_hidden_states", "output_logits", "output_scores"),
    *("return_dict_in_generate", "transformers_version", "trust_remote_code"),
    # How the same tokens are computed.
    *("use_cache", "cache_config", "max_cache_len", "past_present_share_buffer", "low_memory"),
    *("compile_config", "disable_compile", "continuous_batching_config", "attn_implementation"),
    *("prefill_chunk_size", "chunk_size", "batch_size"),
    # How they are drafted.
    *("is_assistant", "num_assistant_tokens", "num_assistant_tokens_schedule", "use_mtp"),
    *("assistant_confidence_threshold", "assistant_early_exit", "assistant_ensemble_weight"),
    *("assistant_lookbehind", "target_lookbehind", "speculation_type"),
    *("prompt_lookup_num_tokens", "max_matching_ngram_size"),
}


def read_keys(path: Path, entries: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """The checked values of the keys that are followed, and a note on each other that matters."""
    values, unfollowed = {}, []
    for key, value in entries.items():
        if value is None:
            continue
        note = f"{key}={value!r:.60} in {path.name}"
        if key not in _FOLLOWED:
            if _matters(key, entries, path):
                unfollowed.append(note)
            continue
        values[key] = read_key(path, key, value)
        meaning, holds = _RANGES.get(key, ("", lambda _: True))
        if not holds(values[key]):
            unfollowed.append(f"{note} (it must be {meaning})")
            del values[key]
            if key == "top_k":  # Other engines write -1 for "off", so the default is not meant.
                values[key] = 0
    return values, unfollowed


def _matters(key: str, entries: dict[str, Any], path: Path) -> bool:
    value = entries[key]
    if key in _NEUTRAL:
        return value not in (_NEUTRAL[key], [], {})
    if key in _NEUTRAL_FOR_BEAMS:
        return entries.get("num_beams") not in (None, 1) and value != _NEUTRAL_FOR_BEAMS[key]
    if key == "cache_implementation":
        return bool(value == "quantized")
    is_known = key in _HARMLESS or key.startswith("_")
    return bool(value) and not is_known and path.name != "config.json"


def read_key(path: Path, key: str, value: object) -> Any:
    """The value of a key that is followed, or the ids of BOS or EOS."""
    kind = _FOLLOWED.get(key, _IDS)
    try:
        return kind.settle(msgspec.convert(value, kind.type))
    except ValueError as error:
        raise ModelError(
            f"{key} in {path} is {value!r:.200}. Change it to {kind.meaning}, or remove it."
        ) from error


def _several(value: object) -> tuple[Any, ...]:
    return tuple(v for v in (value if isinstance(value, list) else [value]) if v is not None)


def _biases(pairs: list[tuple[Ids, float]]) -> tuple[tuple[Ids, float], ...]:
    if not all(abs(bias) < 1e30 or bias == -math.inf for _, bias in pairs):
        raise ValueError("a bias is out of range")
    return tuple(dict(pairs).items())


def _are_stops(texts: tuple[str, ...]) -> bool:
    return all(text and text.encode(errors="replace").decode() == text for text in texts)


class _Kind(NamedTuple):
    meaning: str
    type: object
    """What the file may hold."""
    settle: Callable[[Any], object]
    """From that to the one form that `GenerationConfig` has."""


_Number: TypeAlias = Annotated[float, Meta(gt=-1e300, lt=1e300)]
_Phrase: TypeAlias = Annotated[Ids, Meta(min_length=1)]
_NUMBER = _Kind("a number", _Number, float)
_WHOLE = _Kind("a whole number", Annotated[_Number, Meta(multiple_of=1)], int)
_IDS = _Kind("a token id or a list of them", int | list[int | None] | None, _several)

_COUNTS = ("top_k", "min_new_tokens", "min_length", "no_repeat_ngram_size")
_LIMITS = ("max_new_tokens", "max_length")
_FOLLOWED = {
    "do_sample": _Kind("true or false", bool | int, bool),
    **dict.fromkeys(("temperature", "top_p", "min_p", "repetition_penalty"), _NUMBER),
    **dict.fromkeys(_COUNTS + _LIMITS, _WHOLE),
    **dict.fromkeys(("suppress_tokens", "begin_suppress_tokens"), _IDS),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id"), _IDS),
    "stop_strings": _Kind("a string or a list of them", str | list[str], _several),
    "bad_words_ids": _Kind("lists of token ids, such as [[5], [6, 7]]", list[_Phrase], tuple),
    "sequence_bias": _Kind(
        "token ids with their bias, such as [[[6, 7], -2.5]]", list[tuple[_Phrase, float]], _biases
    ),
}
_RANGES: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "temperature": ("0 or more", lambda x: 0 <= x < 1e30),
    "repetition_penalty": ("above 0", lambda x: 1e-30 < x < 1e30),
    **dict.fromkeys(("top_p", "min_p"), ("from 0 to 1", lambda x: 0 <= x <= 1)),
    **dict.fromkeys(_COUNTS, ("0 or more", lambda x: x >= 0)),
    **dict.fromkeys(_LIMITS, ("1 or more", lambda x: x >= 1)),
    "stop_strings": ("valid text, none of it empty", _are_stops),
}
