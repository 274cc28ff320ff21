"""From a saved file to a context, if the file is of this model."""

import warnings
from dataclasses import replace
from pathlib import Path

from kvdecode.context.context import Context
from kvdecode.context.embeddings import as_embeddings
from kvdecode.context.loops import Loops
from kvdecode.context.saved import Arrays, Saved
from kvdecode.engine.loop import Loop
from kvdecode.engine.pages import Namespace, TokenSequence
from kvdecode.engine.prompts import Prompts
from kvdecode.errors import ModelError
from kvdecode.params import SamplingParams
from kvdecode.runtime import Row


def restore(loops: Loops, path: Path, params: SamplingParams, is_calibrated: bool) -> Context:
    saved, home = Saved.read(path), loops.main
    is_foreign = saved.fingerprint != home.loop.runner.fingerprint
    if is_foreign and (saved.embeddings is not None or not saved.token_ids):
        home = loops.for_embeddings()
    (loop, prompts), runner = home, home.loop.runner
    saved = _usable(saved, path, loop, is_calibrated)
    namespace = _namespace(saved, path, prompts, params)
    prompts.check_length(len(saved.token_ids))
    if saved.embeddings is None:
        sequence = TokenSequence(prompts.check_ids(saved.token_ids, str(path)), namespace)
    else:
        sequence = TokenSequence(as_embeddings(saved.embeddings, runner.hidden_size))

    def fill() -> None:
        # KV that has another dtype or layout, or finds no room, is recomputed when it is needed.
        loop.scheduler.keep(sequence)
        loop.pool.classify(sequence)
        length = saved.kv_length
        if loop.scheduler.reserve(sequence, length):
            held = loop.pool.adopt(sequence, length, saved.is_whole)
            loop.pool.uncache(sequence, length if held and runner.write_kv(held, saved.kv) else 0)

    context = Context(loops, home, sequence, saved.conversation)
    loop.edit(fill)
    return context


def _namespace(saved: Saved, path: Path, prompts: Prompts, params: SamplingParams) -> Namespace:
    """Unless one is named, the adapter is found by its content."""
    asked = prompts.namespace(params)
    others = prompts.adapters.values() if params.adapter is None else ()
    if saved.adapter in (asked.adapter, *others):
        return asked._replace(adapter=saved.adapter)
    if saved.adapter is None:
        raise ModelError(f"{path} was saved without an adapter. Restore it without one.")
    which = "that is not loaded" if params.adapter is None else f"other than {params.adapter!r}"
    raise ModelError(
        f"{path} was saved with an adapter {which}, or that has changed since. "
        "Restore it with that adapter."
    )


def _usable(saved: Saved, path: Path, loop: Loop, is_calibrated: bool) -> Saved:
    """All of it, or all but the KV if another calibration of the checkpoint computed that."""
    runner = loop.runner
    # A checkpoint's calibrations have half of their fingerprints in common, but not in version 1.
    is_related = saved.fingerprint[:32] == runner.fingerprint[:32]
    if not is_related and is_calibrated and (saved.version, saved.precision) == (1, "int4"):
        page = Row([], 1, [0], 0, window_pages=[0])
        shapes = _value_shapes(loop.edit(lambda: runner.read_kv(page)))
        is_related = not saved.kv or _value_shapes(saved.kv) == shapes
    if not is_related:
        raise ModelError(f"{path} was saved with another model. Load that model to restore it.")
    if saved.precision != runner.precision:
        raise ModelError(
            f"{path} was saved with this model at precision {saved.precision!r}, not "
            f"{runner.precision!r}. Load it at that precision to restore it."
        )
    if saved.fingerprint == runner.fingerprint:
        return saved
    warnings.warn(
        f"{path} was saved with weights that were calibrated otherwise, so only its tokens and "
        "conversation are restored, and its KV is recomputed. Save it again to avoid that.",
        stacklevel=4,
    )
    return replace(saved, kv_length=0, kv={})


def _value_shapes(kv: Arrays) -> dict[str, tuple[int, ...]]:
    """Keys and scales are left out, since they differ by `kv_dtype`."""
    return {name: kv[name].shape[1:] for name in kv if "value" in name and "scale" not in name}
