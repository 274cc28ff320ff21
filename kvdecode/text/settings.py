"""What the files beside `tokenizer.json` say: named tokens, chat templates and added tokens."""

import json
from pathlib import Path
from typing import Any

from kvdecode import hub
from kvdecode.errors import ModelError
from kvdecode.text.backend import ADDED_TOKEN_FLAGS, Backend


def read_optional(path: Path) -> dict[str, Any]:
    """A JSON file's object, or an empty one where the model has no such file."""
    return hub.read_json(path) if path.is_file() else {}


def read_settings(folder: Path) -> dict[str, Any]:
    """`tokenizer_config.json` merged with `special_tokens_map.json`, as transformers ranks them."""
    config = read_optional(folder / "tokenizer_config.json")
    older = read_optional(folder / "special_tokens_map.json")
    return older | config if "added_tokens_decoder" in config else config | older


def named_tokens(settings: dict[str, Any]) -> dict[str, str]:
    """The text of `bos_token`, `eos_token` and their kin."""
    extra = settings.get("extra_special_tokens")
    entries = settings | extra if isinstance(extra, dict) else settings
    texts = {key: _content(value) for key, value in entries.items() if key.endswith("_token")}
    return {key: text for key, text in texts.items() if text}


def read_templates(folder: Path, settings: dict[str, Any]) -> dict[str, str]:
    """Chat templates by name. Template files win over the configuration's entry."""
    paths = [folder / name for name in hub.text_files_in(folder)]
    files = {path.stem: path for path in paths if path.parent != folder}
    if (default := folder / "chat_template.jinja") in paths:
        files["default"] = default
    if files:
        return {name: hub.read_text(path) for name, path in files.items()}
    entry = settings.get("chat_template") or {}
    if isinstance(entry, str):
        return {"default": entry}
    if isinstance(entry, list) and all(isinstance(item, dict) for item in entry):
        entry = {str(item.get("name")): item.get("template") for item in entry}
    if isinstance(entry, dict) and all(isinstance(source, str) for source in entry.values()):
        return entry
    raise ModelError(
        f"chat_template in {folder / 'tokenizer_config.json'} must be a string, or a list of "
        "objects with a name and a template. Correct it, or download the model again."
    )


def with_added_tokens(backend: Backend, settings: dict[str, Any]) -> Backend:
    """Add the tokens that only the settings have. Most have none, and are not loaded twice."""
    tokens = _undeclared_tokens(backend, settings)
    if not tokens:
        return backend
    definition = backend.definition()
    added = {token["content"]: token for token in definition.get("added_tokens", [])}
    next_id = backend.vocab_size
    for content, flags in tokens.items():
        token_id = backend.token_to_id(content)
        if token_id is None:
            token_id, next_id = next_id, next_id + 1
        added[content] = {"id": token_id, "content": content, **flags}
    definition["added_tokens"] = list(added.values())
    return Backend(json.dumps(definition))


def _content(token: object) -> str | None:
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else None


def _flags(token: object) -> dict[str, bool]:
    given = token if isinstance(token, dict) else {}
    defaults = {"normalized": not given.get("special", True), "special": True}
    return {flag: bool(given.get(flag, defaults.get(flag))) for flag in ADDED_TOKEN_FLAGS}


def _undeclared_tokens(backend: Backend, settings: dict[str, Any]) -> dict[str, dict[str, bool]]:
    """Added tokens that the settings have and `tokenizer.json` lacks, or flags otherwise."""
    listed = sorted((settings.get("added_tokens_decoder") or {}).items(), key=lambda e: int(e[0]))
    tokens = {token["content"]: _flags({"special": False} | token) for _, token in listed}
    mentioned = [settings.get(key, text) for key, text in named_tokens(settings).items()]
    for key in ("additional_special_tokens", "extra_special_tokens"):
        if isinstance(settings.get(key), list):
            mentioned += settings[key]
    for token in mentioned:
        if content := _content(token):
            flags = tokens.get(content) or backend.added.get(content) or _flags(token)
            tokens[content] = flags | {"special": True}
    return {text: flags for text, flags in tokens.items() if backend.added.get(text) != flags}
