"""From a source to the one export that was asked for, with only its files fetched."""

from pathlib import Path, PurePosixPath

from kvdecode.errors import ModelError, RequestError
from kvdecode.exports.files import variants
from kvdecode.exports.files.export import CONVERTIBLE, Export
from kvdecode.exports.files.identity import data_names, needs_embedding, stored_precision
from kvdecode.files import Source, read_json, text_files_among
from kvdecode.weights.built_record import RECORD_FILE, check_precision_name

_GENAI_CONFIG = "genai_config.json"


def find_export(
    source: Source, precision: str, device: str, variant: str | None, *, converts: bool = False
) -> Export | None:
    """The export to run, or None where the source is a checkpoint or a built model.

    If the caller `converts`, an export of floats will do where none has the precision.
    """
    check_precision_name(precision)
    if variant is not None and not (isinstance(variant, str) and variant):
        raise RequestError(f"variant is {variant!r}. Give the name of an ONNX file or its folder.")
    if source.graph is not None and variant is not None:
        raise RequestError(f"{source.name} is one file, so it has no variants. Leave that out.")
    device = device.partition(":")[0].replace("auto", "cpu")
    precisions = [precision, *CONVERTIBLE * converts]
    if source.graph is None:
        files, chosen = source.files(), _choose(source, precisions, device, variant)
    else:
        files = [path.name for path in source.fetch([]).glob("*")] or [source.graph]
        chosen = source.graph
    if chosen is None:
        return None
    graph, start = variants.pair(chosen, files)
    _refuse_encoder_decoder(source, graph, files)

    if source.folder is None:
        root = _download(source, [graph, start] if start else [graph], precisions)
        model, branch = source.name, f"{source.origin().branch}/{graph}"
    else:
        root = source.folder
        _check_precision(source, root / graph, precisions)
        model, branch = str(root / graph), ""
    folders = [root / folder for folder in PurePosixPath(graph).parents]
    if root.name == "onnx":  # given directly, though the tokenizer is by custom one level up
        folders.append(root.parent)
    starter, embedding = root / start if start else None, _embedding(source, root, graph)
    return Export(root / graph, starter, tuple(folders), model, branch, embedding)


def exports_beside(source: Source) -> list[str]:
    """The values of `variant` that would run an export in a checkpoint's place."""
    return variants.choices(_graphs(source)) if _has_weights(source) else []


def _choose(source: Source, precisions: list[str], device: str, variant: str | None) -> str | None:
    if variant is None and _has_weights(source):
        return None
    graphs = _graphs(source)
    if variant is None and not graphs:
        return None
    names = variants.choices(graphs) if variant is None else variants.named(variant, graphs)
    if not names:
        raise _no_choice(source, f"has no variant {variant!r}")
    if len(names) > 1 or source.folder is None:
        suitable = (variants.suitable(variants.choices(names), p, device) for p in precisions)
        names = next(filter(None, suitable), [])
    if not names:
        wanted = f"{precisions[0]} export for {device}" + (f" in {variant}" if variant else "")
        raise _no_choice(source, f"has no {wanted}")
    names = variants.best(_configured(source, names), device)
    if len(names) > 1:
        _refuse_encoder_decoder(source, names[0], graphs)
        raise _no_choice(source, "has several ONNX files, and no name says which to run")
    return names[0]


def _embedding(source: Source, root: Path, graph: str) -> Path | None:
    """A decoder whose own file was named runs alone, on hidden states."""
    name = variants.embedding(graph, _graphs(source)) if source.graph is None else None
    if name is None or not needs_embedding(root / graph):
        return None
    if source.folder is None:
        _fetch_data(source, source.fetch([name]), [name])
    return root / name


def _has_weights(source: Source) -> bool:
    return source.has_checkpoint() or RECORD_FILE in source.files()


def _graphs(source: Source) -> list[str]:
    files = (name for name in source.files() if name.lower().endswith(".onnx"))
    return [name for name in files if not PurePosixPath(name).name.startswith(".")]


def _configured(source: Source, names: list[str]) -> list[str]:
    """Of several graphs in a folder, keep the one that its genai_config.json names."""
    for folder in sorted({PurePosixPath(name).parent for name in names}):
        rivals = {name for name in names if PurePosixPath(name).parent == folder}
        config = str(folder / _GENAI_CONFIG)
        if len(rivals) > 1 and config in source.files():
            match read_json(source.fetch([config]) / config):
                case {"model": {"decoder": {"filename": str(file)}}}:
                    if (decoder := str(folder / file)) in rivals:
                        names = [name for name in names if name == decoder or name not in rivals]
    return names


def _no_choice(source: Source, problem: str) -> ModelError:
    message = f"{source.name} {problem}. "
    if names := variants.choices(_graphs(source)):
        message += f"Set variant to one of these, with precision 'auto': {', '.join(names)}."
    else:
        message += "It has no ONNX files, so leave variant out."
    if source.cache_only is not None:
        message += f" Only the hub cache was searched, because {source.cache_only}"
    return ModelError(message)


def _refuse_encoder_decoder(source: Source, chosen: str, files: list[str]) -> None:
    path = PurePosixPath(chosen)
    beside = [p for p in map(PurePosixPath, files) if p.parent == path.parent]
    encoders = [p for p in beside if p.match("encoder*.onnx")]
    if encoders and path.name.startswith("decoder"):
        raise ModelError(
            f"{source.name} is an encoder-decoder model, like T5 or Whisper: {path.name} has "
            f"{encoders[0].name} beside it. Give a decoder-only model, such as GPT-2 or Llama."
        )


def _check_precision(source: Source, graph: Path, precisions: list[str]) -> None:
    """Names can lie, so the graph has the last word."""
    precision = precisions[0]
    if precision == "auto" or (found := stored_precision(graph)) in precisions:
        return
    if source.graph is None and len(_graphs(source)) > 1:
        raise _no_choice(source, f"has {found} weights in {graph.name}, not {precision}")
    cure = "allow it to be rewritten, " * (found in CONVERTIBLE)
    raise ModelError(
        f"{graph} has {found} weights, not {precision}. "
        f"Leave precision out, {cure}or give the model's safetensors checkpoint."
    )


def _download(source: Source, graphs: list[str], precisions: list[str]) -> Path:
    """Fetch the graphs, their data and the text files on the way up to the repository's top."""
    names = list(graphs)
    for parent in PurePosixPath(graphs[0]).parents:
        names += text_files_among(source.files(), str(parent))
    folder = source.fetch(names)
    _check_precision(source, folder / graphs[0], precisions)
    return _fetch_data(source, folder, graphs)


def _fetch_data(source: Source, folder: Path, graphs: list[str]) -> Path:
    data = {
        str(PurePosixPath(graph).parent / name)
        for graph in graphs
        for name in data_names(folder / graph)
    }
    return source.fetch(sorted(data))
