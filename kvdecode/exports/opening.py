"""Open an export: study it the first time, and afterwards read what was found."""

import hashlib
import json
import re
import warnings
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from kvdecode import hub, runtime
from kvdecode.contract import Cache, Call, Contract, Input
from kvdecode.errors import ModelError
from kvdecode.exports.export import Export
from kvdecode.exports.graph import Graph
from kvdecode.exports.graph_file import data_files, read_graph, weight_precision
from kvdecode.exports.settings import config_files, read_settings
from kvdecode.exports.study import study
from kvdecode.exports.workpiece import Workpiece, load_session
from kvdecode.progress import progress
from kvdecode.runtime import library

_FORMAT = 1
"""Raise it when the probes or the repairs change, so that older findings are not used."""
_RECORD = "record.json"
_CHUNK = 1 << 22


@dataclass(frozen=True)
class Opened:
    runner: runtime.ExportRunner
    contract: Contract
    repairs: list[str]
    notes: list[str]
    """What the probes found, in words."""


@dataclass(frozen=True, kw_only=True)
class _Record:
    contract: Contract
    repairs: list[str]
    notes: list[str]
    length_is_known: bool
    precision: str
    fingerprint: str


def open_export(export: Export, options: runtime.Options, device: runtime.Device) -> Opened:
    record, sessions = _Opening(export, options, device).recall()
    if device.gpu is not None:
        _warn_of_cpu_attention(export, sessions[0])
    contract = record.contract
    if options.max_length and not record.length_is_known:
        contract = replace(contract, max_length=options.max_length)
    runner = runtime.ExportRunner(
        contract,
        sessions[0],
        sessions[1] if contract.start else None,
        options,
        precision=record.precision,
        fingerprint=record.fingerprint,
    )
    return Opened(runner, contract, record.repairs, record.notes)


class _Opening:
    def __init__(self, export: Export, options: runtime.Options, device: runtime.Device) -> None:
        self._export, self._device = export, device
        self._threads, self._spins = options.thread_count(), options.spins
        self._paths = [path for path in (export.graph, export.start_graph) if path]
        self._models = [read_graph(path) for path in self._paths]
        self._files = [file for path in self._paths for file in _files_of(path)]
        self._fresh: tuple[_Record, list[Workpiece]] | None = None

    def recall(self) -> tuple[_Record, list[runtime.Session]]:
        stats = [(file, file.stat()) for file in (*self._files, *config_files(self._export))]
        key = {
            "export": [[str(f.resolve()), stat.st_size, stat.st_mtime_ns] for f, stat in stats],
            "onnxruntime": library.start(),
            "format": _FORMAT,
        }
        try:
            folder = hub.cached(key, self._write)
            if self._fresh is None:
                return self._read(folder)
        except ModelError as error:
            if not isinstance(error.__cause__, OSError):  # a bad cache costs only time
                raise
        record, pieces = self._fresh or self._study()
        # The probes always run on the CPU, whose results can be trusted.
        if self._device.gpu is None and self._spins:
            return record, [piece.session() for piece in pieces]
        return record, self._load([piece.bytes for piece in pieces])

    def _study(self) -> tuple[_Record, list[Workpiece]]:
        graphs = [
            Graph(model, path, data_folder)
            for path, (model, data_folder) in zip(self._paths, self._models, strict=True)
        ]
        with progress("Probing the export", None):
            found = study(graphs, read_settings(self._export), self._threads)
        record = _Record(
            contract=found.contract,
            repairs=list(dict.fromkeys(text for piece in found.pieces for text in piece.repairs)),
            notes=found.notes,
            length_is_known=found.length_is_known,
            precision=weight_precision(self._export.graph),
            fingerprint=_fingerprint(self._files),
        )
        return record, found.pieces

    def _write(self, folder: Path) -> None:
        record, pieces = self._fresh = self._study()
        (folder / _RECORD).write_text(json.dumps(asdict(record)))
        for number, piece in enumerate(pieces):
            (folder / f"{number}.onnx").write_bytes(piece.bytes)

    def _read(self, folder: Path) -> tuple[_Record, list[runtime.Session]]:
        record = _record(hub.read_json(folder / _RECORD))
        count = 2 if record.contract.start else 1
        return record, self._load([(folder / f"{i}.onnx").read_bytes() for i in range(count)])

    def _load(self, graphs: list[bytes]) -> list[runtime.Session]:
        return [
            load_session(path, graph, data, self._threads, self._device, spins=self._spins)
            for graph, path, (_, data) in zip(graphs, self._paths, self._models, strict=False)
        ]


def _warn_of_cpu_attention(export: Export, session: runtime.Session) -> None:
    on_cpu = sorted(
        kind for kind in session.operators_on_cpu() if re.search("Attention|Softmax", kind)
    )
    if on_cpu:
        warnings.warn(
            f"{session.device.name} cannot run the {', '.join(on_cpu)} of {export.graph}, so its "
            "attention runs on the CPU and the cache is copied at every step. Use an export made "
            "for this device (on CUDA, an fp16 one), or the model's safetensors checkpoint.",
            stacklevel=2,
        )


def _files_of(graph: Path) -> list[Path]:
    """The graph and its data, which lies beside it or beside the file that it links to."""
    beside_target = graph.resolve().parent
    return [
        graph,
        *(
            file if file.exists() else beside_target / file.relative_to(graph.parent)
            for file in data_files(graph)
        ),
    ]


def _fingerprint(files: list[Path]) -> str:
    """Saved contexts record it, so the definition can never change."""
    digest = hashlib.sha256()
    with progress("Reading weights", sum(file.stat().st_size for file in files)) as advance:
        for file in files:
            digest.update(f"{file.stat().st_size}\n".encode())
            with file.open("rb") as data:
                while chunk := data.read(_CHUNK):
                    digest.update(chunk)
                    advance(len(chunk))
    return digest.hexdigest()


def _record(values: dict[str, Any]) -> _Record:
    """The reverse of `asdict`, after JSON."""
    contract = values["contract"]
    for name in ("call", "start"):
        if call := contract[name]:
            call["inputs"] = tuple(Input(**_with_tuples(each)) for each in call["inputs"])
            contract[name] = Call(**call)
    contract["caches"] = tuple(Cache(**_with_tuples(each)) for each in contract["caches"])
    values["contract"] = Contract(**contract)
    return _Record(**values)


def _with_tuples(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: tuple(v) if isinstance(v, list) else v for key, v in fields.items()}
