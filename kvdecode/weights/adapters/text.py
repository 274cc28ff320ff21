"""The text files of an adapter, laid over those of its base."""

import json
import shutil
from pathlib import Path
from typing import Any

from kvdecode.files import TEMPLATE_FOLDER, read_json, refuse_lfs_pointer, text_files_in

VOCABULARIES = ("tokenizer.json", "vocab.json")
_SETTINGS = "tokenizer_config.json"
_SPECIAL_TOKENS = (_SETTINGS, "special_tokens_map.json", "added_tokens.json")
_TOKENIZER = (*VOCABULARIES, "merges.txt", *_SPECIAL_TOKENS)
_TEMPLATES = ("chat_template.", TEMPLATE_FOLDER)


def write_text(adapter: Path, base: Path, config: dict[str, Any] | None, target: Path) -> None:
    """Files that qualify each other come from one folder. As in peft, the config is the base's."""
    starts = (*_TOKENIZER, *_TEMPLATES, "generation_config.json")
    own = [name for name in text_files_in(adapter) if name.startswith(starts)]
    settings = read_json(adapter / _SETTINGS) if _SETTINGS in own else {}
    has_template = settings.get("chat_template") or any(n.startswith(_TEMPLATES) for n in own)
    hidden = (
        *(VOCABULARIES if set(VOCABULARIES) & set(own) else ()),
        *(_SPECIAL_TOKENS if _SETTINGS in own else ()),
        *(_TEMPLATES if has_template else ()),
    )
    files = {name: base / name for name in text_files_in(base) if not name.startswith(hidden)}
    for name, path in (files | {name: adapter / name for name in own}).items():
        refuse_lfs_pointer(path)
        if name.endswith(".json"):
            read_json(path)  # Later, the error would name the copy.
        (target / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(path, target / name)
    if _SETTINGS in own and not has_template and (base / _SETTINGS).is_file():
        settings["chat_template"] = read_json(base / _SETTINGS).get("chat_template")
        (target / _SETTINGS).write_text(json.dumps(settings, indent=2), newline="\n")
    if config is not None:
        (target / "config.json").write_text(json.dumps(config, indent=2), newline="\n")
