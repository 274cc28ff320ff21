"""The defaults for generation that a model ships with."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from kvdecode.text.generation_keys import Ids, read_key, read_keys
from kvdecode.text.tokenizer import Tokenizer
from kvdecode.text.tokenizer_config import read_optional

_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
_DEFAULT_TOP_K = 50
_DEFAULT_MAX_LENGTH = 20


@dataclass(frozen=True)
class GenerationConfig:
    """`sampling` holds only the parameters that the model sets. The rest is as in transformers."""

    bos_id: int | None
    eos_ids: frozenset[int]
    do_sample: bool = False
    sampling: dict[str, float | int] = field(default_factory=dict)
    max_new_tokens: int | None = None
    max_length: int | None = None
    min_new_tokens: int | None = None
    min_length: int = 0
    stop_strings: tuple[str, ...] = ()
    no_repeat_ngram_size: int = 0
    suppress_tokens: Ids = ()
    begin_suppress_tokens: Ids = ()
    bad_words_ids: tuple[Ids, ...] = ()
    sequence_bias: tuple[tuple[Ids, float], ...] = ()
    forced_bos_token_id: Ids = ()
    forced_eos_token_id: Ids = ()
    unfollowed: tuple[str, ...] = ()
    """What else the model sets that would change its text, for a warning."""

    def within(self, vocab_size: int) -> "GenerationConfig":
        """Without the entries that hold an id which the model does not have."""

        def fits(entry: Any) -> bool:
            if isinstance(entry, tuple):
                return all(map(fits, entry))
            return not isinstance(entry, int) or 0 <= entry < vocab_size

        config = self
        for key, entries in vars(self).items():
            if isinstance(entries, tuple) and not fits(entries):
                note = f"the ids in {key} that are not among the model's {vocab_size}"
                kept: dict[str, Any] = {key: tuple(filter(fits, entries))}
                config = replace(config, **kept, unfollowed=(*config.unfollowed, note))
        return config


def read_generation_config(
    folders: Path | Sequence[Path], tokenizer: Tokenizer | None
) -> GenerationConfig:
    """Gather the defaults, taking each file from the first folder that has it.

    The files often disagree on EOS, so an id in any of them counts. All else follows one file:
    the nearer of generation_config.json and genai_config.json, or config.json without either.
    """
    folders = [folders] if isinstance(folders, Path) else folders
    path, generation = _nearest(folders, "generation_config.json")
    genai_path, genai = _nearest(folders, "genai_config.json")
    model_path, model = _nearest(folders, "config.json")
    sources = [
        (path, generation),
        (genai_path, _section(genai, "model")),
        (model_path, model),
        (model_path, _section(model, "text_config")),
    ]
    bos, eos = (
        # Some configurations write -1 for "none".
        [i for at, config in sources for i in read_key(at, key, config.get(key)) if i >= 0]
        for key in ("bos_token_id", "eos_token_id")
    )
    if tokenizer and tokenizer.bos_id is not None:
        bos.append(tokenizer.bos_id)
    if tokenizer and tokenizer.eos_id is not None:
        eos.append(tokenizer.eos_id)

    nearer = folders.index(genai_path.parent) < folders.index(path.parent)
    if genai and (nearer or not generation):
        path, generation = genai_path, _search(genai)
    elif not path.is_file():
        path, generation = model_path, model
    values, unfollowed = read_keys(path, generation)
    if values.get("do_sample"):
        values.setdefault("top_k", _DEFAULT_TOP_K)
    if values.get("max_length") == _DEFAULT_MAX_LENGTH and "max_new_tokens" not in values:
        del values["max_length"]
        unfollowed.append(f"max_length=20 in {path.name} (an old default, which cuts any reply)")
    if tokenizer is None and values.pop("stop_strings", None):
        unfollowed.append(f"stop_strings in {path.name} (there is no tokenizer)")
    sampling = {key: values.pop(key) for key in _SAMPLING if key in values}
    return GenerationConfig(
        bos[0] if bos else None,
        frozenset(eos),
        sampling=sampling,
        unfollowed=tuple(unfollowed),
        **values,
    )


def _search(genai: dict[str, Any]) -> dict[str, Any]:
    """onnxruntime-genai's settings, without those that it writes to mean "no limit"."""
    search = _section(genai, "search")
    length, context = search.get("max_length"), _section(genai, "model").get("context_length")
    if not (isinstance(length, int) and isinstance(context, int) and 0 < length < context):
        search = search | {"max_length": None}
    return search | {"top_p": search.get("top_p") or None}


def _nearest(folders: Sequence[Path], name: str) -> tuple[Path, dict[str, Any]]:
    path = next((f for f in folders if (f / name).is_file()), folders[-1]) / name
    return path, read_optional(path)


def _section(config: dict[str, Any], key: str) -> dict[str, Any]:
    section = config.get(key)
    return section if isinstance(section, dict) else {}
