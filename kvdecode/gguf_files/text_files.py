"""The tokenizer, templates and generation config of a header, as a checkpoint's files."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kvdecode.errors import ModelError
from kvdecode.files import TEMPLATE_FOLDER
from kvdecode.gguf_files.tokenizer import tokenizer_json
from kvdecode.gguf_files.vocabulary import GgufVocabulary

_TEMPLATE = re.compile(r"tokenizer\.chat_template(?:\.([\w-]{1,64}))?", re.ASCII)
_DRAWING = {"temp": "temperature", "top_p": "top_p", "min_p": "min_p", "top_k": "top_k"}


def write_text_files(metadata: Mapping[str, Any], name: str, folder: Path, *, strict: bool) -> None:
    """Unless it is `strict`, a tokenizer that cannot be used is left out."""
    vocabulary = GgufVocabulary(metadata, name)
    _write_json(folder / "generation_config.json", _generation_config(vocabulary))
    if vocabulary.model in ("none", "no_vocab"):
        return
    try:
        _write_json(folder / "tokenizer.json", tokenizer_json(vocabulary))
    except ModelError:
        if strict:
            raise
        return
    roles = {role: i for role, i in vocabulary.roles.items() if role in ("bos", "eos", "unk")}
    named = {f"{role}_token": vocabulary.tokens[i] for role, i in roles.items()}
    _write_json(folder / "tokenizer_config.json", named)
    for found in filter(None, map(_TEMPLATE.fullmatch, metadata)):
        path = folder / f"{TEMPLATE_FOLDER}/{found[1]}.jinja" if found[1] else None
        path = path or folder / "chat_template.jinja"
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(vocabulary.get(found[0], str, "").encode())


def _generation_config(vocabulary: GgufVocabulary) -> dict[str, Any]:
    config: dict[str, Any] = {}
    for key, name in (_DRAWING | {"penalty_repeat": "repetition_penalty"}).items():
        if (value := vocabulary.get(f"general.sampling.{key}", float, -1.0)) >= 0:
            config[name] = int(min(value, 2**31)) if key == "top_k" else float(f"{value:.6g}")
    if config.get("temperature") == 0:
        del config["temperature"]
    elif config.keys() & _DRAWING.values():
        config["do_sample"] = True
    return config | {
        "bos_token_id": vocabulary.roles.get("bos"),
        "eos_token_id": vocabulary.stop_ids() or None,
        "suppress_tokens": vocabulary.get("tokenizer.ggml.suppress_tokens", list[int], []) or None,
    }


def _write_json(path: Path, value: object) -> None:
    path.write_bytes(json.dumps(value, ensure_ascii=False).encode())
