"""The steps that transformers puts in place of those in `tokenizer.json`.

It rebuilds GPT-2 and Llama tokenizers from their class and settings, keeping only the vocabulary.
The ids then differ from the file's in how spaces are split, and we give the same ids as it does.
"""

import json
import re
from typing import Any

# For other model types, transformers does not go by the class that the settings name.
_MODEL_TYPES = (None, "gpt2", "llama")


def with_class_steps(source: str, settings: dict[str, Any], model_type: object) -> str:
    """The text of `tokenizer.json`, with the steps that its tokenizer class prescribes."""
    if model_type not in _MODEL_TYPES:
        return source
    name = str(settings.get("tokenizer_class")).removesuffix("Fast")
    if name == "GPT2Tokenizer":
        return _replace(source, _gpt2_steps(settings))
    if name == "LlamaTokenizer" and re.search(r'"type"\s*:\s*"ByteFallback"', source):
        return _replace(source, _llama_steps(settings))
    return source


def _replace(source: str, steps: dict[str, Any]) -> str:
    """Edit the text in place: parsing and writing the whole vocabulary would slow every start."""
    for key, step in steps.items():
        if found := re.search(rf'"{key}"\s*:\s*(?=\{{|null)', source):
            _, end = json.JSONDecoder().raw_decode(source, found.end())
            source = source[: found.end()] + json.dumps(step) + source[end:]
        else:
            source = source.replace("{", f'{{"{key}": {json.dumps(step)},', 1)
    return source


def _gpt2_steps(settings: dict[str, Any]) -> dict[str, Any]:
    split = {
        "type": "ByteLevel",
        "add_prefix_space": bool(settings.get("add_prefix_space")),
        "trim_offsets": True,
        "use_regex": True,
    }
    return {"normalizer": None, "pre_tokenizer": split}


def _llama_steps(settings: dict[str, Any]) -> dict[str, Any]:
    prefixed = settings.get("add_prefix_space") is not False
    scheme = ("always" if settings.get("legacy") else "first") if prefixed else "never"
    split = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}
    decoders: list[dict[str, Any]] = [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
    ]
    if prefixed:
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    decoder = {"type": "Sequence", "decoders": decoders}
    return {"normalizer": None, "pre_tokenizer": split, "decoder": decoder}
