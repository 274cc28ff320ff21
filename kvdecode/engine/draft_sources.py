"""From the `speculate` argument to a speculator that suits the model."""

import os
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from kvdecode.engine.draft_model import DraftModel
from kvdecode.engine.self_draft import SelfDraft
from kvdecode.engine.speculation import Speculator
from kvdecode.errors import KVDecodeError, ModelError
from kvdecode.files import Source
from kvdecode.graphs.low_bit_copy import LowBitCopy
from kvdecode.graphs.manifest import Manifest
from kvdecode.graphs.signature import Signature
from kvdecode.loading import Loaded
from kvdecode.runtime import Options, usable_memory


def open_speculator(
    speculate: str | os.PathLike[str],
    target: Loaded,
    options: Options,
    load: Callable[[str | os.PathLike[str]], Loaded],
    prefix_cache: bool,
) -> Speculator | None:
    """None if "auto" would change the output, or the model cannot check a draft for less than
    decoding it. Only the second has a warning.
    """
    runner = target.runner
    keeps_bits = runner.name == "paged" and runner.device == "cpu"
    if speculate in ("auto", "self"):
        options = replace(options, kv_dtype=runner.kv_dtype if runner.signature.caches else "auto")
        if speculate == "self":
            return Speculator(runner, _required_copy(target, options))
        return Speculator(runner, _copy_that_pays(target, options)) if keeps_bits else None
    if not _checks_drafts(runner.signature):
        warnings.warn(
            "speculate is ignored: this export cannot give the logits of several new tokens over "
            "its past in one run, as it would one by one. Load the model's checkpoint instead.",
            stacklevel=3,
        )
        return None
    if speculate == "ngram":
        return Speculator(runner, None)
    try:
        draft = load(speculate)
    except ModelError as error:
        raise ModelError(
            f'speculate takes "auto", "self", "ngram" or a draft model, and {speculate} did not '
            f"load: {error}"
        ) from None
    if fault := _mismatch(draft, target):
        raise ModelError(
            f"{speculate} cannot draft for this model: {fault}. Choose a smaller model with the "
            'same tokenizer, or speculate="auto".'
        )
    return Speculator(runner, DraftModel(draft.runner, runner, prefix_cache))


def _copy_of(source: Source, original: Manifest) -> LowBitCopy:
    return LowBitCopy(
        source, original.precision, original.parameters, original.work == original.parameters
    )


def _copy_that_pays(target: Loaded, options: Options) -> SelfDraft | None:
    """No load fails for want of the copy."""
    if target.source is None:
        return None
    copy = _copy_of(target.source, original := Manifest.read(target.files[0]))
    if copy.pays(usable_memory(), target.runner.kv_bytes) and (folder := copy.try_to_make()):
        with suppress(KVDecodeError, MemoryError, OSError):
            return SelfDraft(folder, original, target, options)
    return None


def _required_copy(target: Loaded, options: Options) -> SelfDraft:
    obstacle: str | None = "that cannot be made from an ONNX export"
    if target.runner.device != "cpu":
        obstacle = f"that runs only on the CPU, and this model is on {target.runner.device}"
    elif target.source is not None:
        copy = _copy_of(target.source, original := Manifest.read(target.files[0]))
        if not (obstacle := copy.obstacle()):
            drafter = SelfDraft(copy.make(), original, target, options)
            drafter.is_wanted = True
            return drafter
    raise ModelError(
        f'speculate="self" drafts with an int4 copy of the model, but {obstacle}. '
        'Use "auto", "ngram" or a draft model.'
    )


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
