"""The defaults for generation that a model ships with."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvdecode.errors import ModelError
from kvdecode.text.settings import read_optional
from kvdecode.text.tokenizer import Tokenizer

_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


@dataclass(frozen=True)
class GenerationConfig:
    """`sampling` holds only the parameters that the model sets."""

    bos_id: int | None
    eos_ids: frozenset[int]
    do_sample: bool
    sampling: dict[str, float | int]


def read_generation_config(
    folders: Path | Sequence[Path], tokenizer: Tokenizer | None
) -> GenerationConfig:
    """Gather the defaults, taking each file from the first folder that has it.

    The files often disagree on EOS, so an id in any of them counts. Sampling follows one file:
    genai_config.json, if it is nearer than any generation_config.json.
    """
    folders = [folders] if isinstance(folders, Path) else folders
    generation_path, generation = _nearest(folders, "generation_config.json")
    genai_path, genai = _nearest(folders, "genai_config.json")
    model_path, model = _nearest(folders, "config.json")
    sources = [
        (generation_path, generation),
        (genai_path, _section(genai, "model")),
        (model_path, model),
        (model_path, _section(model, "text_config")),
    ]
    nearer = folders.index(genai_path.parent) < folders.index(generation_path.parent)
    if genai and (nearer or not generation):
        generation_path, generation = genai_path, _section(genai, "search")
    bos = [i for path, config in sources for i in _ids(path, config, "bos_token_id")]
    eos = [i for path, config in sources for i in _ids(path, config, "eos_token_id")]
    if tokenizer and tokenizer.bos_id is not None:
        bos.append(tokenizer.bos_id)
    if tokenizer and tokenizer.eos_id is not None:
        eos.append(tokenizer.eos_id)
    do_sample = generation.get("do_sample") or False
    if not isinstance(do_sample, int):
        raise _wrong(generation_path, "do_sample", do_sample, "true or false")
    return GenerationConfig(
        bos_id=bos[0] if bos else None,
        eos_ids=frozenset(eos),
        do_sample=bool(do_sample),
        sampling={
            key: _number(generation_path, key, generation[key])
            for key in _SAMPLING
            if generation.get(key) is not None
        },
    )


def _nearest(folders: Sequence[Path], name: str) -> tuple[Path, dict[str, Any]]:
    path = next((f for f in folders if (f / name).is_file()), folders[-1]) / name
    return path, read_optional(path)


def _section(config: dict[str, Any], key: str) -> dict[str, Any]:
    section = config.get(key)
    return section if isinstance(section, dict) else {}


def _ids(path: Path, config: dict[str, Any], key: str) -> list[int]:
    value = config.get(key)
    ids = [i for i in (value if isinstance(value, list) else [value]) if i is not None]
    if any(type(i) is not int for i in ids):
        raise _wrong(path, key, value, "a token id or a list of them")
    return [i for i in ids if i >= 0]  # Some configurations write -1 for "none".


def _number(path: Path, key: str, value: object) -> float | int:
    if isinstance(value, bool) or not isinstance(value, int | float) or not math.isfinite(value):
        raise _wrong(path, key, value, "a number")
    if key != "top_k":
        return float(value)
    if value != int(value):
        raise _wrong(path, key, value, "a whole number")
    return int(value)


def _wrong(path: Path, key: str, value: object, expected: str) -> ModelError:
    return ModelError(f"{key} in {path} is {value!r}. Change it to {expected}, or remove it.")
