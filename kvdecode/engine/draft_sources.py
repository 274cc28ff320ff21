"""From the `speculate` argument to a speculator that suits the model."""

import os
import warnings
from collections.abc import Callable

from kvdecode.engine.draft_model import DraftModel
from kvdecode.engine.speculation import Speculator
from kvdecode.errors import ModelError
from kvdecode.graphs.signature import Signature
from kvdecode.loading import Loaded


def open_speculator(
    speculate: str | os.PathLike[str],
    target: Loaded,
    load: Callable[[str | os.PathLike[str]], Loaded],
    prefix_cache: bool,
) -> Speculator | None:
    """None, with a warning, if the model cannot check a draft for less than decoding it."""
    if not _checks_drafts(target.runner.signature):
        warnings.warn(
            "speculate is ignored: this export cannot give the logits of several new tokens over "
            "its past in one run, as it would one by one. Load the model's checkpoint instead.",
            stacklevel=3,
        )
        return None
    if speculate == "ngram":
        return Speculator(target.runner, None)
    try:
        draft = load(speculate)
    except ModelError as error:
        raise ModelError(
            f'speculate takes "ngram" or a draft model, and {speculate} did not load: {error}'
        ) from None
    if fault := _mismatch(draft, target):
        raise ModelError(
            f"{speculate} cannot draft for this model: {fault}. Choose a smaller model with the "
            'same tokenizer, or speculate="ngram".'
        )
    return Speculator(target.runner, DraftModel(draft.runner, target.runner, prefix_cache))


def _checks_drafts(signature: Signature) -> bool:
    return (
        signature.layout in ("paged", "shared", "growing")
        and signature.continues_with_many
        and not signature.shares_scales
        and not (signature.call.last_only or signature.call.fixed_tokens or signature.hidden_size)
    )


def _mismatch(draft: Loaded, target: Loaded) -> str | None:
    """Relatives may pad their vocabularies differently, and add their own special tokens."""
    if draft.runner.hidden_size is not None:
        return "it takes hidden states, not tokens"
    if draft.tokenizer is None or target.tokenizer is None:
        its, ours = draft.runner.vocab_size, target.runner.vocab_size
        return None if its == ours else f"its vocabulary has {its} tokens, not {ours}"
    shared = range(min(draft.tokenizer.vocab_size, target.tokenizer.vocab_size))
    if draft.tokenizer.decode(shared) != target.tokenizer.decode(shared):
        return "its vocabulary gives the same ids to other tokens"
    return None
