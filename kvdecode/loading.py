"""From a model's name to a live runner and its tokenizer."""

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from kvdecode import runtime
from kvdecode.check import Candidate, MismatchError, Trial, open_checked
from kvdecode.errors import DeviceError, ModelError, RequestError
from kvdecode.exports import rewriting
from kvdecode.exports.files.choice import exports_beside, find_export
from kvdecode.exports.files.export import Export
from kvdecode.exports.files.identity import origin, stored_precision, weight_files
from kvdecode.files import Source, Watch, digest, locate
from kvdecode.gguf_files import Needs, find_text
from kvdecode.graphs import prepare, stored_dtype
from kvdecode.graphs.low_bit_copy import made_meanwhile
from kvdecode.graphs.signature import Signature
from kvdecode.text import GenerationConfig, Tokenizer, read_generation_config
from kvdecode.text.differences import difference
from kvdecode.weights import Calibration, DeviceMemory, calibrated, check_fits, find_tuned
from kvdecode.weights.adapters.source import Adapted
from kvdecode.weights.formats import INT4, PRECISIONS
from kvdecode.weights.low_rank import Unmerged, distinct

if TYPE_CHECKING:
    from kvdecode.weights.interface import Weights


@dataclass(frozen=True)
class Loaded:
    runner: runtime.Runner
    tokenizer: Tokenizer | None
    config: GenerationConfig
    files: Sequence[Path]
    signature: Signature | None = None
    """None for a graph that kvdecode built, be it from an export."""
    repairs: Sequence[str] = ()
    notes: Sequence[str] = ()
    why_limited: str = ""
    """As in `Signature`."""
    source: Source | None = None
    """The checkpoint or built folder, if it is not an export. Its build is the first of `files`."""
    load_decoder: Callable[[], "Loaded"] | None = None
    """If an export was joined to its embedding, this loads it alone, to take hidden states."""
    adapters: Mapping[str | None, Unmerged] = field(default_factory=dict)
    """By name. That of None is for requests that name none."""


@dataclass(frozen=True)
class _Request:
    """The arguments of `load`."""

    source: Source
    options: runtime.Options
    precision: str
    calibration: Calibration | None
    rewrite: bool
    tokenizer: str | os.PathLike[str] | None
    drafts: bool
    audit: list[Trial] | None
    adapters: Mapping[str | None, Unmerged]
    text_folder: Path | None
    """If it is not that of the build."""


def load(
    model: str | os.PathLike[str],
    options: runtime.Options,
    *,
    precision: str = "auto",
    calibration: Calibration | None = None,
    rewrite: bool = True,
    revision: str | None = None,
    variant: str | None = None,
    tokenizer: str | os.PathLike[str] | None = None,
    base: str | os.PathLike[str] | None = None,
    adapters: Mapping[str | None, str | os.PathLike[str]] | None = None,
    drafts: bool = False,
    audit: list[Trial] | None = None,
) -> Loaded:
    """With `drafts`, the first build of a large model also makes its low-bit copy. With an `audit`,
    any device is checked in full, and the list gets each trial.
    """
    device = runtime.open_device(options.device)
    needs: Needs = "both" if tokenizer is None else "weights"
    source, variant = find_tuned(model, revision, variant, needs, base)
    if calibration is not None and variant is not None:
        raise RequestError(
            f"{source.name} has no GGUF file of the variant {variant!r}, and calibration needs one "
            "or the original checkpoint. Leave variant or calibration out."
        )
    tuned = {name: locate(path) for name, path in (adapters or {}).items()}
    unmerged = _read_adapters(tuned, source, variant) if tuned else {}
    values, text = source, None
    if isinstance(source, Adapted) and precision == "auto" and (own := _apart(source)):
        values, text, unmerged = source.base, source.text_folder(), {None: own}
    request = _Request(
        values, options, precision, calibration, rewrite, tokenizer, drafts, audit, unmerged, text
    )

    def load_on(device: runtime.Device) -> Loaded:
        export = None
        if calibration is None and not tuned:
            export = find_export(source, precision, device.name, variant, converts=rewrite)
        if export is None:
            return _load_checkpoint(request, device)
        return _load_joined(export, partial(_load_export, request, device))

    try:
        loaded = load_on(device)
    except MismatchError as error:
        if options.device != "auto" or (audit and audit[-1].device == "cpu"):
            raise
        loaded = load_on(runtime.cpu_instead(error))
    for name, adapter in tuned.items():
        if name is not None:
            _check_text(adapter, loaded)
        adapter.keep()
    source.keep()
    return replace(loaded, adapters=unmerged)


def _read_adapters(
    adapters: Mapping[str | None, Source], base: Source, variant: str | None
) -> dict[str | None, Unmerged]:
    from kvdecode.weights.adapters.unmerged import read_unmerged

    if variant is not None or (base.graph or "").lower().endswith(".onnx"):
        raise ModelError("An ONNX export cannot take adapters. Give the model's checkpoint.")
    if isinstance(base, Adapted):
        raise ModelError(
            f"{base.name} is an adapter too. Give its base as the model, and it among the "
            "adapters. If the others were trained on top of it, first write it as a model with "
            "`kvdecode build`."
        )
    return {name: read_unmerged(adapter, base) for name, adapter in adapters.items()}


def _apart(source: Adapted) -> Unmerged | None:
    """Merging would widen a quantised base, so the adapter runs beside one if it can."""
    if not source.has_quantised_base():
        return None
    from kvdecode.weights.adapters.unmerged import unmerged_if_possible

    return unmerged_if_possible(source.adapter, source.base)


def _check_text(adapter: Source, loaded: Loaded) -> None:
    folder, tokenizer = adapter.text_folder(), loaded.tokenizer
    if tokenizer and (what := difference(folder, tokenizer, loaded.files)):
        loaded.runner.close()
        raise ModelError(
            f"The adapter {adapter.name} has its own {what}, but all requests share one. Run it "
            f"alone, as LLM({adapter.name!r}), or give it as tokenizer= to use its for all."
        )


def _load_checkpoint(request: _Request, device: runtime.Device) -> Loaded:
    options, precision = request.options, request.precision
    if options.device == "auto" and "fp32" in (precision, options.kv_dtype):
        device = runtime.Device()  # The GPU graphs are 16-bit.
    candidate = partial(_checkpoint_candidate, request)
    try:
        first = candidate(device)
    except DeviceError as error:
        if options.device != "auto" or device.gpu is None:
            raise
        first = candidate(runtime.cpu_instead(error))
    may_retype = precision not in ("fp16", "bf16") and options.kv_dtype == "auto"
    return open_checked(first, candidate, options, may_retype=may_retype, audit=request.audit)


def _checkpoint_candidate(request: _Request, device: runtime.Device) -> Candidate[Loaded]:
    source, options = request.source, request.options
    words = options.kv_dtype != "fp32" and runtime.has_fast_words()
    values, folder = _prepare(request, device, words)
    adapters = distinct(request.adapters)

    def open_it() -> Loaded:
        runner = _open_built(folder, options, device, words, adapters)
        with suppress(ModelError):
            text = _text(request, runner, [request.text_folder or folder])
            return Loaded(runner, *text, [folder], source=source)
        # Those were the cache's copies. The error must name the files that the user can correct.
        text = _text(request, runner, [request.text_folder or source.text_folder()])
        return Loaded(runner, *text, [folder], source=source)

    def weights() -> "Weights":
        from kvdecode.weights.readers import open_weights

        return open_weights(values, request.precision, rotates=device.gpu is None)[0]

    return Candidate(device, open_it, source.origin, folder, weights, adapters=adapters)


def _open_built(
    folder: Path,
    options: runtime.Options,
    device: runtime.Device,
    words: bool,
    adapters: Sequence[Unmerged] = (),
) -> runtime.Runner:
    try:
        return runtime.open_built(folder, options, device, fast_words=words, adapters=adapters)
    except ModelError as error:
        if device.gpu is None:
            raise
        raise DeviceError(f"{device.name} cannot run {folder}: {error}") from None


def _load_joined(export: Export, load_export: Callable[[Export], Loaded]) -> Loaded:
    """With its embedding in front, if it has one and the two run as one graph."""
    if export.embedding is None:
        return load_export(export)
    load_decoder = partial(load_export, replace(export, embedding=None))
    try:
        return replace(load_export(export), load_decoder=load_decoder)
    except ModelError as error:
        problem = str(error)
    loaded = load_decoder()
    warnings.warn(
        f"{export.graph} runs without {export.embedding.name}, so it takes only hidden states, "
        f"from append_embeddings. {problem}",
        stacklevel=5,
    )
    return loaded


def _load_export(request: _Request, device: runtime.Device, export: Export) -> Loaded:
    files = weight_files(export)
    _check_export_fits(export, files)
    watch, mapped = Watch(files), runtime.MappedFiles(files, digest(files))
    candidate = partial(_export_candidate, request, export, mapped)
    with mapped:
        loaded = open_checked(
            candidate(device), candidate, request.options, may_retype=False, audit=request.audit
        )
    watch.check()
    return loaded


def _export_candidate(
    request: _Request, export: Export, mapped: runtime.MappedFiles, device: runtime.Device
) -> Candidate[Loaded]:
    options, precision, made_from = request.options, request.precision, partial(origin, export)
    rewritten, notes = (
        _rewrite(export, precision, options, device) if request.rewrite else (None, [])
    )

    def open_rewritten(built: rewriting.Rewritten) -> Loaded:
        is_converted = precision != "auto" and precision != stored_precision(export.graph)
        words = is_converted and runtime.has_fast_words()
        runner = _open_built(built.folder, options, device, words)
        text, graphs = _text(request, runner, export.text_folders), [*export.files, built.folder]
        return Loaded(runner, *text, graphs, notes=notes, why_limited=built.why_limited)

    if rewritten:
        opening = partial(open_rewritten, rewritten)
        return Candidate(device, opening, made_from, rewritten.folder, rewritten.weights)

    from kvdecode.exports.probing.opening import open_export  # It imports `onnx`.

    def open_as_it_is() -> Loaded:
        runner, found = open_export(export, options, device)
        runner.mapped, signature = mapped, found.signature
        text, all_notes = _text(request, runner, export.text_folders), notes + found.notes
        return Loaded(
            runner, *text, export.files, signature, found.repairs, all_notes, signature.why_limited
        )

    def on_cpu(small: runtime.Options) -> runtime.Runner:
        return open_export(export, small, runtime.Device())[0]

    return Candidate(device, open_as_it_is, made_from, on_cpu=on_cpu)


def _check_export_fits(export: Export, files: Sequence[Path]) -> None:
    """It is probed on the CPU as it is, whatever device and precision it will run in."""
    memory = DeviceMemory("cpu", runtime.usable_memory())
    size = sum(file.stat().st_size for file in files if file.is_file())
    if not memory.holds(size):
        stored = stored_precision(export.graph)
        weights = size / PRECISIONS.get(stored, INT4).stored_bits
        sizes = {name: weights * format.stored_bits for name, format in PRECISIONS.items()}
        start = "Use a smaller variant, or the model's checkpoint at"
        raise memory.refusal(str(export.graph), stored, sizes | {stored: size}, start)


def _rewrite(
    export: Export, precision: str, options: runtime.Options, device: runtime.Device
) -> tuple[rewriting.Rewritten | None, list[str]]:
    try:
        rewritten = rewriting.rewrite(export, precision, options, device)
    except rewriting.RefusalError as refusal:
        if precision not in ("auto", stored := stored_precision(export.graph)):
            raise ModelError(
                f"{export.graph} has {stored} weights, not {precision}, and cannot be rewritten: "
                f"{refusal}. Leave precision out, or give the model's safetensors checkpoint."
            ) from refusal
        return None, [f"Not rewritten: {refusal}."]
    return rewritten, [rewritten.note]


def _prepare(request: _Request, device: runtime.Device, words: bool) -> tuple[Source, Path]:
    """The source of the values, which calibration changes, and their build."""
    source, precision, calibration = request.source, request.precision, request.calibration
    try:
        if size := device.memory():
            check_fits(source, precision, DeviceMemory(device.name, size))
        weights = calibrated(source, precision, calibration) if calibration else source
        target = None
        if device.gpu is not None:
            target = device.target(device.dtype or stored_dtype(weights, precision))
        copying = partial(made_meanwhile, weights, runtime.usable_memory())
        return weights, prepare(
            weights,
            precision,
            target,
            fast_words=words,
            meanwhile=copying if request.drafts else nullcontext,
        )
    except ModelError as error:
        if names := exports_beside(source):
            raise ModelError(
                f"{error} Or run an ONNX export that lies beside it, by setting variant to one of "
                f"these: {', '.join(names)}."
            ) from error
        raise


def _text(
    request: _Request, runner: runtime.Runner, folders: Sequence[Path]
) -> tuple[Tokenizer | None, GenerationConfig]:
    source, other = request.source, request.tokenizer
    places = folders if other is None else [find_text(other).text_folder()]
    tokenizer = Tokenizer.load(places, model=folders)
    if tokenizer is None and other is not None:
        raise ModelError(
            f"{other} has no tokenizer.json or vocab.json. Name a source that has one."
        )
    if tokenizer and runner.hidden_size is None and not tokenizer.fits(runner.vocab_size):
        raise ModelError(
            f"The tokenizer.json of {other or source.name} has {tokenizer.vocab_size} tokens, but "
            f"the model's vocabulary has only {runner.vocab_size}. It belongs to another model, or "
            "tokens were added without resizing the embeddings. Name the right one with tokenizer=."
        )
    return tokenizer, read_generation_config(folders, tokenizer)
