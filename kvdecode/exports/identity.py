"""What is known of an export's files without reading them again, and what identifies them."""

import hashlib
from pathlib import Path

from kvdecode import hub
from kvdecode.exports.export import Export
from kvdecode.exports.settings import config_files
from kvdecode.progress import progress
from kvdecode.runtime import library

_FORMAT = 4
"""Raise it when the probes or the repairs change. Older findings and rewrites are then not used."""
_CHUNK = 1 << 22


def identity(export: Export) -> dict[str, object]:
    """It changes with any of the export's files, and with ONNX Runtime."""
    files = [*_weight_files(export), *config_files(export)]
    versions = [_version(file) for file in files]
    return {"export": versions, "onnxruntime": library.start(), "format": _FORMAT}


def fingerprint(export: Export) -> str:
    """Saved contexts record it, so the definition can never change."""
    files, digest = _weight_files(export), hashlib.sha256()
    with progress("Reading weights", sum(file.stat().st_size for file in files)) as advance:
        for file in files:
            digest.update(f"{file.stat().st_size}\n".encode())
            with file.open("rb") as data:
                while chunk := data.read(_CHUNK):
                    digest.update(chunk)
                    advance(len(chunk))
    return digest.hexdigest()


def _weight_files(export: Export) -> list[Path]:
    """Each graph, followed by its data."""
    graphs = [path for path in (export.graph, export.start_graph) if path]
    return [file for graph in graphs for file in (graph, *_data_of(graph))]


def stored_precision(graph: Path) -> str:
    hub.refuse_lfs_pointer(graph)
    key = {"precision of": _version(graph)}
    match hub.recall(key):
        case {"precision": str(precision)}:
            pass
        case _:
            from kvdecode.exports.graph_file import weight_precision

            hub.remember(key, {"precision": (precision := weight_precision(graph))})
    return precision


def _data_of(graph: Path) -> list[Path]:
    """It lies beside the graph, or beside the file that the graph links to."""
    key = {"data of": _version(graph)}
    match hub.recall(key):
        case {"names": [*names]} if all(isinstance(name, str) for name in names):
            pass
        case _:
            from kvdecode.exports.graph_file import data_files

            names = [str(file.relative_to(graph.parent)) for file in data_files(graph)]
            hub.remember(key, {"names": names})
    folders = graph.parent, graph.resolve().parent
    return [next((f / n for f in folders if (f / n).exists()), folders[0] / n) for n in names]


def _version(file: Path) -> list[object] | None:
    """None for a file that is missing, which reading the graph then explains."""
    try:
        status = file.stat()
    except OSError:
        return None
    return [str(file.resolve()), status.st_size, status.st_mtime_ns]
