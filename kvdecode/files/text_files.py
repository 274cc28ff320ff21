"""Which of a model's files are its configs, its tokenizer and its chat templates."""

import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

QUANTISER_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}
"""They have settings that `config.json` may lack, for this method unless they name another."""
FIXED_NAMES = (
    "config.json",
    *QUANTISER_FILES,
    "generation_config.json",
    "genai_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
)
_OLDER_TOKENIZER = ("vocab.json", "merges.txt")
"""They count only where there is no `tokenizer.json`."""
TEMPLATE_FOLDER = "additional_chat_templates"
"""It holds the templates other than the default, such as `tool_use.jinja`."""

_TEMPLATE = re.compile(rf"{TEMPLATE_FOLDER}/[^./\\][^/\\]*\.jinja")


def text_files_among(names: Iterable[str], within: str = ".") -> list[str]:
    """Those of a source's files that are the text files of one of its folders."""
    prefix = "".join(f"{part}/" for part in PurePosixPath(within).parts)
    inner = [name.removeprefix(prefix) for name in names if name.startswith(prefix)]
    fixed = FIXED_NAMES if "tokenizer.json" in inner else FIXED_NAMES + _OLDER_TOKENIZER
    return [prefix + name for name in inner if name in fixed or _TEMPLATE.fullmatch(name)]


def text_files_in(folder: Path) -> list[str]:
    """The relative names of the text files that a local folder has."""
    templates = sorted(
        f"{TEMPLATE_FOLDER}/{path.name}" for path in folder.glob(f"{TEMPLATE_FOLDER}/*")
    )
    names = [*FIXED_NAMES, *_OLDER_TOKENIZER, *templates]
    return text_files_among(name for name in names if (folder / name).is_file())
