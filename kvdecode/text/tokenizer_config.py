"""What the files beside the vocabulary say: named tokens and chat templates."""

from pathlib import Path
from typing import Any

from kvdecode.errors import ModelError
from kvdecode.files import read_json, read_text, text_files_in


def read_optional(path: Path) -> dict[str, Any]:
    """A JSON file's object, or an empty one where the model has no such file."""
    return read_json(path) if path.is_file() else {}


def read_settings(folder: Path) -> dict[str, Any]:
    """`tokenizer_config.json` merged with `special_tokens_map.json`, as transformers ranks them."""
    config = read_optional(folder / "tokenizer_config.json")
    older = read_optional(folder / "special_tokens_map.json")
    return older | config if "added_tokens_decoder" in config else config | older


def named_tokens(settings: dict[str, Any]) -> dict[str, str]:
    """The text of `bos_token`, `eos_token` and their kin."""
    extra = settings.get("extra_special_tokens")
    entries = settings | extra if isinstance(extra, dict) else settings
    texts = {key: token_text(value) for key, value in entries.items() if key.endswith("_token")}
    return {key: text for key, text in texts.items() if text}


def read_templates(folder: Path, settings: dict[str, Any]) -> dict[str, str]:
    """Chat templates by name. Template files win over the configuration's entry."""
    paths = [folder / name for name in text_files_in(folder)]
    files = {path.stem: path for path in paths if path.parent != folder}
    if (default := folder / "chat_template.jinja") in paths:
        files["default"] = default
    if files:
        return {name: read_text(path) for name, path in files.items()}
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


def token_text(token: object) -> str | None:
    """The files write a token as its text, or as an object with that and its flags."""
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else None
