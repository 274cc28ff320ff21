"""Every key of transformers' GenerationConfig and of onnxruntime-genai's `search`.

A key is followed, or cannot change the text, or is named when it has a value that would.
"""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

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
        if key not in _READERS:
            if _matters(key, entries, path):
                unfollowed.append(note)
            continue
        values[key] = _READERS[key](path, key, value)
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


def token_ids(path: Path, key: str, value: Any) -> Ids:
    ids = tuple(i for i in (value if isinstance(value, list) else [value]) if i is not None)
    if any(type(i) is not int for i in ids):
        raise _wrong(path, key, value, "a token id or a list of them")
    return ids


def _flag(path: Path, key: str, value: object) -> bool:
    if not isinstance(value, int):
        raise _wrong(path, key, value, "true or false")
    return bool(value)


def _number(path: Path, key: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not abs(value) < 1e300:
        raise _wrong(path, key, value, "a number")
    return float(value)


def _whole(path: Path, key: str, value: object) -> int:
    if not (number := _number(path, key, value)).is_integer():
        raise _wrong(path, key, value, "a whole number")
    return int(number)


def _texts(path: Path, key: str, value: Any) -> tuple[str, ...]:
    texts = value if isinstance(value, list) else [value]
    if not all(isinstance(text, str) for text in texts):
        raise _wrong(path, key, value, "a string or a list of them")
    return tuple(texts)


def _phrases(path: Path, key: str, value: object) -> tuple[Ids, ...]:
    if not (isinstance(value, list) and all(map(_is_phrase, value))):
        raise _wrong(path, key, value, "lists of token ids, such as [[5], [6, 7]]")
    return tuple(map(tuple, value))


def _biases(path: Path, key: str, value: object) -> tuple[tuple[Ids, float], ...]:
    def is_pair(pair: Any) -> bool:
        if not (isinstance(pair, list) and len(pair) == 2 and _is_phrase(pair[0])):
            return False
        return type(pair[1]) in (int, float) and (abs(pair[1]) < 1e30 or pair[1] == -math.inf)

    if not (isinstance(value, list) and all(map(is_pair, value))):
        raise _wrong(path, key, value, "token ids with their bias, such as [[[6, 7], -2.5]]")
    return tuple({tuple(ids): float(bias) for ids, bias in value}.items())


def _is_phrase(ids: object) -> bool:
    return isinstance(ids, list) and bool(ids) and all(type(i) is int for i in ids)


def _are_stops(texts: tuple[str, ...]) -> bool:
    return all(text and text.encode(errors="replace").decode() == text for text in texts)


def _wrong(path: Path, key: str, value: object, expected: str) -> ModelError:
    return ModelError(f"{key} in {path} is {value!r:.200}. Change it to {expected}, or remove it.")


_COUNTS = ("top_k", "min_new_tokens", "min_length", "no_repeat_ngram_size")
_LIMITS = ("max_new_tokens", "max_length")
_READERS: dict[str, Callable[[Path, str, object], Any]] = {
    "do_sample": _flag,
    **dict.fromkeys(("temperature", "top_p", "min_p", "repetition_penalty"), _number),
    **dict.fromkeys(_COUNTS + _LIMITS, _whole),
    **dict.fromkeys(("suppress_tokens", "begin_suppress_tokens"), token_ids),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id"), token_ids),
    "stop_strings": _texts,
    "bad_words_ids": _phrases,
    "sequence_bias": _biases,
}
_RANGES: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "temperature": ("0 or more", lambda x: 0 <= x < 1e30),
    "repetition_penalty": ("above 0", lambda x: 1e-30 < x < 1e30),
    **dict.fromkeys(("top_p", "min_p"), ("from 0 to 1", lambda x: 0 <= x <= 1)),
    **dict.fromkeys(_COUNTS, ("0 or more", lambda x: x >= 0)),
    **dict.fromkeys(_LIMITS, ("1 or more", lambda x: x >= 1)),
    "stop_strings": ("valid text, none of it empty", _are_stops),
}
