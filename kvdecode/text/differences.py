"""Whether a folder's own text files say something else than a tokenizer does."""

from collections.abc import Sequence
from pathlib import Path

from kvdecode.text.tokenizer import Tokenizer
from kvdecode.text.tokenizer_config import read_templates


def difference(folder: Path, used: Tokenizer, model: Sequence[Path]) -> str | None:
    """What differs, in words. Trainers save copies, which differ in what changes no text."""
    own = Tokenizer.load(folder, model)
    if own is not None:
        ids = range(own.vocab_size)
        if own.decode(ids, skip_special=False) != used.decode(ids, skip_special=False):
            return "tokenizer"
        if own.eos_id not in (None, used.eos_id):
            return "EOS token"
    templates = read_templates(folder, {}) if own is None else own.templates
    return "chat template" if templates and templates != used.templates else None
