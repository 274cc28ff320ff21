"""Open an export: probe it the first time, and afterwards read what was found."""

import re
import warnings
from dataclasses import dataclass, replace
from pathlib import Path

from kvdecode import runtime
from kvdecode.errors import ModelError
from kvdecode.exports.files.configs import read_settings
from kvdecode.exports.files.export import Export
from kvdecode.exports.files.identity import findings_key, fingerprint, origin
from kvdecode.exports.files.onnx_file import read_graph, weight_precision
from kvdecode.exports.probing.findings import Findings
from kvdecode.exports.probing.graph_index import GraphIndex
from kvdecode.exports.probing.probe import probe
from kvdecode.exports.probing.repaired_graph import RepairedGraph, load_session
from kvdecode.files import cached
from kvdecode.graphs.signature import Signature
from kvdecode.progress import progress


@dataclass(frozen=True)
class Opened:
    runner: runtime.DenseRunner
    signature: Signature
    repairs: list[str]
    notes: list[str]
    """What the probes found, in words."""


def findings(export: Export, threads: int) -> Findings:
    """What probing the export shows. It is probed only if the cache does not know it."""
    return _Opening(export, threads).recall()


def open_export(export: Export, options: runtime.Options, device: runtime.Device) -> Opened:
    opening = _Opening(export, options.thread_count())
    record = opening.recall()
    sessions = opening.sessions(device, options.spins)
    if device.gpu is not None:
        _warn_of_cpu_attention(export, sessions[0])
    signature = record.signature
    if options.max_length and not record.length_is_known:
        signature = replace(signature, max_length=options.max_length)
    if signature.position_offset(options.max_length or signature.max_length):
        signature = replace(signature, batches=False)  # a run has one set of rotary tables
    identity = runtime.Identity(record.precision, record.fingerprint)
    sessions = sessions[: 2 if signature.start else 1]
    runner = runtime.DenseRunner(signature, sessions, options, identity)
    return Opened(runner, signature, record.repairs, record.notes)


class _Opening:
    def __init__(self, export: Export, threads: int) -> None:
        self._export, self._threads = export, threads
        self._paths = [path for path in (export.graph, export.start_graph) if path]
        self._models = [read_graph(path) for path in self._paths]
        self._fresh: tuple[Findings, list[RepairedGraph]] | None = None
        self._graphs: list[bytes] = []

    def recall(self) -> Findings:
        try:
            folder = cached(origin(self._export), findings_key(), self._write, "findings")
            if self._fresh is None:
                return self._read(folder)
        except ModelError as error:
            if not isinstance(error.__cause__, OSError):  # a bad cache costs only time
                raise
        record, pieces = self._fresh = self._fresh or self._probe()
        self._graphs = [piece.bytes for piece in pieces]
        return record

    def sessions(self, device: runtime.Device, spins: bool) -> list[runtime.Session]:
        """Call `recall` first."""
        # The probes always run on the CPU, whose results can be trusted.
        if self._fresh and device.gpu is None and spins:
            return [piece.session() for piece in self._fresh[1]]
        return [
            load_session(path, graph, data, self._threads, device, spins=spins)
            for graph, path, (_, data) in zip(self._graphs, self._paths, self._models, strict=False)
        ]

    def _probe(self) -> tuple[Findings, list[RepairedGraph]]:
        graphs = [
            GraphIndex(model, path, data_folder)
            for path, (model, data_folder) in zip(self._paths, self._models, strict=True)
        ]
        with progress("Probing the export", None):
            found = probe(graphs, read_settings(self._export), self._threads)
        record = Findings(
            signature=found.signature,
            repairs=list(dict.fromkeys(text for piece in found.pieces for text in piece.repairs)),
            notes=found.notes,
            length_is_known=found.length_is_known,
            precision=weight_precision(self._export.graph),
            fingerprint=fingerprint(self._export),
        )
        return record, found.pieces

    def _write(self, folder: Path) -> None:
        record, pieces = self._fresh = self._probe()
        record.write(folder)
        for number, piece in enumerate(pieces):
            (folder / f"{number}.onnx").write_bytes(piece.bytes)

    def _read(self, folder: Path) -> Findings:
        record = Findings.read(folder)
        count = 2 if record.signature.start else 1
        self._graphs = [(folder / f"{i}.onnx").read_bytes() for i in range(count)]
        return record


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
