"""A `tokenizer.json` for a model that has only `vocab.json` and `merges.txt`.

Those two do not say how a text is split into words. The tokenizer's class does.
"""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from kvdecode.errors import ModelError
from kvdecode.files import read_json, read_text
from kvdecode.text.tokenizer_config import named_tokens
from kvdecode.text.tokenizer_json import TokenizerJson

FILES = ("vocab.json", "merges.txt")

_CURE = "Add the model's tokenizer.json, or name a source that has it with tokenizer=."
_END = "<|endoftext|>"
_MANY_MERGES = 5000
"""Among so many, some join a digit to another character, unless digits were kept apart."""


@dataclass(frozen=True)
class _Class:
    model_types: tuple[str, ...]
    named: dict[str, str]
    foreign: str
    """Matches a token that its words never contain, and that shows another way of splitting."""
    nfc: bool = False
    words: str | None = None
    """None is GPT-2's pattern, which the library has built in."""


_GPT2 = _Class(
    ("gpt2", "gpt_bigcode", "gpt_neo", "gptj", "opt", "phi", "starcoder2"),
    {"bos_token": _END, "eos_token": _END, "unk_token": _END},
    foreign="[.;:]Ċ",
)
_CLASSES = {
    "GPT2Tokenizer": _GPT2,
    "CodeGenTokenizer": replace(_GPT2, model_types=("codegen",)),
    "GPTNeoXTokenizer": _Class(
        ("gpt_neox", "mpt", "olmo"), _GPT2.named | {"pad_token": "<|padding|>"}, _GPT2.foreign, True
    ),
    "Qwen2Tokenizer": _Class(
        ("qwen2", "qwen2_moe", "qwen3", "qwen3_moe"),
        {"eos_token": _END, "unk_token": _END, "pad_token": _END},
        foreign="[0-9]{2}",
        nfc=True,
        words=r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
        r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    ),
}


def read_vocab_and_merges(
    folder: Path, settings: dict[str, Any], config: dict[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The definition, and the settings with the special tokens that the class has by default."""
    name = _class_name(folder, settings, config)
    kind, merges = _CLASSES[name], _read_merges(folder / "merges.txt")
    merged = " ".join(map("".join, merges))
    if found := re.search(kind.foreign, merged):
        raise ModelError(
            f"{folder / 'merges.txt'} makes {found[0]!r}, which no word of a {name} contains, so "
            f"how this model splits text is unknown. {_CURE}"
        )
    spaced = bool(settings.get("add_prefix_space"))
    to_bytes = {"type": "ByteLevel", "add_prefix_space": spaced, "trim_offsets": True}
    steps = [to_bytes | {"use_regex": kind.words is None}]
    if kind.words is not None:
        split = {"pattern": {"Regex": kind.words}, "behavior": "Isolated", "invert": False}
        steps.insert(0, {"type": "Split", **split})
    elif len(merges) >= _MANY_MERGES and not re.search("[0-9]", merged):
        # SmolLM2, StarCoder and Granite name GPT-2's class, but were trained so.
        steps.insert(0, {"type": "Digits", "individual_digits": True})
    definition: dict[str, Any] = {
        "version": "1.0",
        "added_tokens": [],
        "normalizer": {"type": "NFC"} if kind.nfc else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "decoder": to_bytes,
        "model": {"type": "BPE", "vocab": read_json(folder / "vocab.json"), "merges": merges},
    }
    return definition, kind.named | settings


def post_processor(backend: TokenizerJson, settings: dict[str, Any]) -> dict[str, Any] | None:
    """What puts BOS before a text and EOS after it, if the settings ask for either."""
    named = named_tokens(settings)
    before, after = (
        [named[key]] if settings.get(f"add_{key}") and key in named else []
        for key in ("bos_token", "eos_token")
    )
    if not (before or after):
        return None
    single = [{"SpecialToken": {"id": text, "type_id": 0}} for text in before + after]
    single.insert(len(before), {"Sequence": {"id": "A", "type_id": 0}})
    return {
        "type": "TemplateProcessing",
        "single": single,
        "pair": [*single, {"Sequence": {"id": "B", "type_id": 1}}],
        "special_tokens": {
            text: {"id": text, "ids": [backend.token_to_id(text)], "tokens": [text]}
            for text in before + after
        },
    }


def _class_name(folder: Path, settings: dict[str, Any], config: dict[str, Any]) -> str:
    given = settings.get("tokenizer_class") or config.get("tokenizer_class")
    name, model_type = str(given).removesuffix("Fast"), config.get("model_type")
    if not given or name in ("PreTrainedTokenizer", "TokenizersBackend"):
        name = next((n for n, kind in _CLASSES.items() if model_type in kind.model_types), "")
    if name not in _CLASSES:
        what = f"a {given}" if given else f"the tokenizer of model type {model_type!r}"
        raise ModelError(
            f"{folder} has only vocab.json and merges.txt, which do not say how {what} splits "
            f"text. They are enough for these classes: {', '.join(_CLASSES)}. {_CURE}"
        )
    return name


def _read_merges(path: Path) -> list[list[str]]:
    merges = []
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if not line or (number == 1 and line.startswith("#version")):
            continue
        if len(pair := line.split(" ")) != 2:
            raise ModelError(
                f"Line {number} of {path} is {line!r:.80}, not two tokens with a space between "
                "them. Download the model again."
            )
        merges.append(pair)
    return merges
