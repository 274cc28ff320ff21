"""From a model's name to a live runner and its tokenizer."""

import os
import warnings
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from kvdecode import runtime
from kvdecode.errors import DeviceError, ModelError, RequestError
from kvdecode.exports import rewriting
from kvdecode.exports.files.choice import exports_beside, find_export
from kvdecode.exports.files.export import Export
from kvdecode.exports.files.identity import stored_precision, weight_files
from kvdecode.files import Source, Watch, digest, locate, refuse_adapter
from kvdecode.graphs import prepare, stored_dtype
from kvdecode.graphs.low_bit_copy import made_meanwhile
from kvdecode.graphs.signature import Signature
from kvdecode.text import GenerationConfig, Tokenizer, read_generation_config
from kvdecode.weights import Calibration, DeviceMemory, calibrated, check_fits
from kvdecode.weights.formats import INT4, PRECISIONS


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
    drafts: bool = False,
) -> Loaded:
    """With `drafts`, the first build of a large model also makes its low-bit copy."""
    source = locate(model, revision)
    device = runtime.open_device(options.device)
    if calibration is not None and variant is not None:
        raise RequestError(
            "variant chooses an ONNX export, and calibration needs the original checkpoint. "
            "Leave one of them out."
        )
    refuse_adapter(source)
    export = None
    if calibration is None:
        export = find_export(source, precision, device.name, variant, converts=rewrite)
    if export is None:
        loaded = _load_checkpoint(
            source, options, device, precision, calibration, tokenizer, drafts
        )
    else:
        loaded = _load_joined(
            export,
            lambda it: _load_export(source, it, options, device, precision, rewrite, tokenizer),
        )
    source.keep()
    return loaded


def _load_checkpoint(
    source: Source,
    options: runtime.Options,
    device: runtime.Device,
    precision: str,
    calibration: Calibration | None,
    tokenizer: str | os.PathLike[str] | None,
    drafts: bool,
) -> Loaded:
    if options.device == "auto" and "fp32" in (precision, options.kv_dtype):
        device = runtime.Device()  # The GPU graphs are 16-bit.
    words = options.kv_dtype != "fp32" and runtime.has_fast_words()
    try:
        folder = _prepare(source, precision, calibration, device, words, drafts)
    except DeviceError as error:
        if options.device != "auto" or device.gpu is None:
            raise
        device = runtime.cpu_instead(error)
        folder = _prepare(source, precision, calibration, device, words, drafts)
    runner = runtime.open_built(folder, options, device, fast_words=words)
    with suppress(ModelError):
        return Loaded(runner, *_text(source, runner, [folder], tokenizer), [folder], source=source)
    # Those were the cache's copies. The error must name the files that the user can correct.
    text = _text(source, runner, [source.text_folder()], tokenizer)
    return Loaded(runner, *text, [folder], source=source)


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
        stacklevel=4,
    )
    return loaded


def _load_export(
    source: Source,
    export: Export,
    options: runtime.Options,
    device: runtime.Device,
    precision: str,
    rewrite: bool,
    tokenizer: str | os.PathLike[str] | None,
) -> Loaded:
    files = weight_files(export)
    _check_export_fits(export, files)
    watch, mapped = Watch(files), runtime.MappedFiles(files, digest(files))
    with mapped:
        rewritten, notes = _rewrite(export, precision, options, device) if rewrite else (None, [])
        if rewritten:
            is_converted = precision != "auto" and precision != stored_precision(export.graph)
            words = is_converted and runtime.has_fast_words()
            runner = runtime.open_built(rewritten.folder, options, device, fast_words=words)
        else:
            from kvdecode.exports.probing.opening import open_export  # It imports `onnx`.

            runner, found = open_export(export, options, device)
            runner.mapped = mapped
    text = _text(source, runner, export.text_folders, tokenizer)
    watch.check()
    if rewritten:
        graphs = [*export.files, rewritten.folder]
        return Loaded(runner, *text, graphs, notes=notes, why_limited=rewritten.why_limited)
    signature, notes = found.signature, notes + found.notes
    return Loaded(
        runner, *text, export.files, signature, found.repairs, notes, signature.why_limited
    )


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


def _prepare(
    source: Source,
    precision: str,
    calibration: Calibration | None,
    device: runtime.Device,
    words: bool,
    drafts: bool,
) -> Path:
    try:
        if size := device.memory():
            check_fits(source, precision, DeviceMemory(device.name, size))
        weights = calibrated(source, precision, calibration) if calibration else source
        target = device.target(stored_dtype(weights, precision)) if device.gpu else None
        copying = partial(made_meanwhile, weights, runtime.usable_memory())
        return prepare(
            weights,
            precision,
            target,
            fast_words=words,
            meanwhile=copying if drafts else nullcontext,
        )
    except ModelError as error:
        if names := exports_beside(source):
            raise ModelError(
                f"{error} Or run an ONNX export that lies beside it, by setting variant to one of "
                f"these: {', '.join(names)}."
            ) from error
        raise


def _text(
    source: Source,
    runner: runtime.Runner,
    folders: Sequence[Path],
    other: str | os.PathLike[str] | None,
) -> tuple[Tokenizer | None, GenerationConfig]:
    places = folders if other is None else [locate(other).text_folder()]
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
