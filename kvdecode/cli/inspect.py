"""`kvdecode inspect`."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from kvdecode.cli.options import Model, ModelOptions
from kvdecode.cli.printing import AsJson, show_json, show_lines, size

if TYPE_CHECKING:
    from kvdecode.graphs.signature import Cache, Call, FixedState, Signature
    from kvdecode.loading import Loaded


def inspect(model: Model, *, options: ModelOptions, as_json: AsJson = False) -> None:
    """Load a model, and say how it is run."""
    from kvdecode.cli.loading import load_runner

    loaded = load_runner(model, options)
    with closing(loaded.runner):
        if as_json:
            show_json(_facts(loaded))
        else:
            show_lines(_lines(loaded))


def _facts(loaded: "Loaded") -> dict[str, Any]:
    runner, signature = loaded.runner, loaded.signature
    return {
        "files": [str(path) for path in loaded.files],
        "runner": runner.name,
        "device": runner.device,
        "precision": runner.precision,
        "vocab_size": runner.vocab_size,
        "tokenizer_size": loaded.tokenizer.vocab_size if loaded.tokenizer else None,
        "eos_ids": sorted(loaded.config.eos_ids),
        "max_length": runner.limits.max_length,
        "max_batch": runner.limits.max_batch,
        "kv_dtype": runner.kv_dtype,
        "kv_bytes_per_token": runner.token_bytes,
        "kv_bytes": runner.kv_bytes,
        "state_bytes_per_slot": runner.slot_bytes,
        "slots": runner.limits.slots,
        "contract": asdict(signature, dict_factory=_finite) if signature else None,
        "repairs": list(loaded.repairs),
        "notes": list(loaded.notes),
    }


def _finite(items: list[tuple[str, Any]]) -> dict[str, Any]:
    """A mask may block with an infinity, which JSON has no number for."""
    return {k: str(v) if isinstance(v, float) and not math.isfinite(v) else v for k, v in items}


def _lines(loaded: "Loaded") -> dict[str, list[str]]:
    runner, limits, tokenizer = loaded.runner, loaded.runner.limits, loaded.tokenizer
    memory = f"{size(runner.token_bytes)} per token in {runner.kv_dtype}"
    return {
        "Files": [str(path) for path in loaded.files],
        "Runner": [f"{runner.name}, on {runner.device}, with {runner.precision} weights"],
        "Tokenizer": [f"{tokenizer.vocab_size} tokens" if tokenizer else "none: give token ids"],
        "Limits": [f"{limits.max_length} tokens in a sequence, {limits.max_batch} in a batch"],
        "KV cache": [f"{memory}, {size(runner.kv_bytes)} reserved" if runner.kv_bytes else "none"],
        "Slots": [f"{limits.slots} of {size(runner.slot_bytes)}, for state"] * bool(limits.slots),
        **(_signature_lines(loaded.signature) if loaded.signature else {}),
        "Repairs": list(loaded.repairs) or ["none"],
        "Notes": list(loaded.notes),
    }


def _signature_lines(signature: "Signature") -> dict[str, list[str]]:
    call, start = signature.call, signature.start
    axes = "new, batch" if call.time_first else "batch, new"
    rows = "the last token only" if call.last_only else f"[{axes}, {signature.width}]"
    abilities = {
        "several tokens at the start": signature.starts_with_many,
        "several tokens over a past": signature.continues_with_many,
        "batches of unequal lengths": signature.batches,
    }
    window = f", with a window of {signature.window}" if signature.window else ""
    return {
        "Inputs": list(_inputs(call)),
        "First inputs": list(_inputs(start)) if start else [],
        "Output": [f"{call.output}: {rows}"],
        "Caches": [signature.layout + window, *_caches(signature.caches)],
        "States": list(_caches(signature.states)),
        "Abilities": [f"{what}: {'yes' if can else 'no'}" for what, can in abilities.items()],
    }


def _inputs(call: "Call") -> Iterator[str]:
    for given in call.inputs:
        yield f"{given.name}: {given.role}, {given.dtype} [{', '.join(map(str, given.axes))}]"


def _caches(caches: "Sequence[Cache | FixedState]") -> Iterator[str]:
    """A line for each form of cache, since most layers are alike."""
    forms = [_form(cache) for cache in caches]
    for form, count in Counter(forms).items():
        first = caches[forms.index(form)]
        more = f", and {count - 1} more like it" if count > 1 else ""
        yield f"{first.past} -> {first.present}: {form}{more}"


def _form(cache: "Cache | FixedState") -> str:
    axes = [str(length) for length in cache.shape]
    for axis, name in ((cache.batch_axis, "batch"), (getattr(cache, "time_axis", None), "past")):
        if axis is not None:
            axes[axis] = name if cache.shape[axis] == 1 else f"{name}*{axes[axis]}"
    return f"{cache.dtype} [{', '.join(axes)}]"
