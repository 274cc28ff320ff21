"""What is known of an export's files without reading them again, and what identifies them."""

from pathlib import Path

from kvdecode.exports.files.configs import config_files
from kvdecode.exports.files.export import Export
from kvdecode.files import Origin, Stamp, Watch, digest, recall, refuse_lfs_pointer, remember
from kvdecode.runtime import library

_FORMAT = 7
"""Raise it when the probes or the repairs change. Older findings and rewrites are then not used."""


def origin(export: Export) -> Origin:
    watch = Watch([*weight_files(export), *config_files(export)])
    version = f"{fingerprint(export)} {digest(config_files(export))}"
    return Origin(export.model, version, export.branch, watch)


def findings_key() -> dict[str, object]:
    """All that what is found of an export depends on, beside its files."""
    return {"onnxruntime": library.start(), "format": _FORMAT}


def fingerprint(export: Export) -> str:
    """Saved contexts record it, so the definition can never change."""
    return digest(weight_files(export))


def weight_files(export: Export) -> list[Path]:
    """Each graph, followed by its data, which lies beside it or beside the file it links to."""
    files = []
    for graph in export.files:
        files.append(graph)
        for name in data_names(graph):
            near, far = graph.parent / name, graph.resolve().parent / name
            files.append(far if not near.exists() and far.exists() else near)
    return files


def stored_precision(graph: Path) -> str:
    return _summary(graph)[0]


def data_names(graph: Path) -> list[str]:
    return _summary(graph)[1]


def needs_embedding(graph: Path) -> bool:
    return _summary(graph)[2]


def _summary(graph: Path) -> tuple[str, list[str], bool]:
    """It is noted: reading a graph imports `onnx`, which takes longer than the rest of a start."""
    refuse_lfs_pointer(graph)
    path, version = str(graph.absolute()), [*(Stamp.of(graph) or ())]
    match recall({"summary of": path}):
        case {"of": of, "precision": str(precision), "data": [*names], "rows": bool(rows)}:
            if of == version and all(isinstance(name, str) for name in names):
                return precision, names, rows
    from kvdecode.exports.files.onnx_file import data_files, takes_embeddings, weight_precision

    names = [file.relative_to(graph.parent).as_posix() for file in data_files(graph)]
    precision, rows = weight_precision(graph), takes_embeddings(graph)
    summary = {"of": version, "precision": precision, "data": names, "rows": rows}
    remember({"summary of": path}, summary, path)
    return precision, names, rows
