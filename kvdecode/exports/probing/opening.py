"""Open an export: probe it the first time, and afterwards read what was found."""

import re
import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path

import msgspec

from kvdecode import runtime
from kvdecode.errors import ModelError
from kvdecode.exports.files.export import Export
from kvdecode.exports.files.identity import findings_key, origin
from kvdecode.exports.files.joining import read_joined
from kvdecode.exports.probing.probe import Findings, Probed, probe
from kvdecode.exports.probing.repaired_graph import load_session
from kvdecode.files import cached

_FINDINGS_FILE = "record.json"


def open_export(
    export: Export, options: runtime.Options, device: runtime.Device
) -> tuple[runtime.DenseRunner, Findings]:
    """Its runner, and its findings with the signature that these options leave."""
    threads = options.thread_count()
    findings, graphs, sessions = probed(export, threads)
    # The probes always run on the CPU, whose results can be trusted.
    if not sessions or device.gpu is not None or not options.spins:
        folders = [read_joined(path, export.embedding)[1] for path in export.graphs]
        sessions = [
            load_session(path, graph, folder, threads, device, spins=options.spins)
            for path, graph, folder in zip(export.graphs, graphs, folders, strict=True)
        ]
    if device.gpu is not None:
        _warn_of_cpu_attention(export, sessions[0])
    signature = findings.signature
    if options.max_length and not findings.length_is_known:
        signature = replace(signature, max_length=options.max_length)
    if signature.position_offset(options.max_length or signature.max_length):
        signature = replace(signature, batches=False)  # a run has one set of rotary tables
    identity = runtime.Identity(findings.precision, findings.fingerprint)
    make = partial(runtime.DenseRunner, signature, sessions, identity=identity)
    runner = runtime.warmed_up(make, options, device)
    return runner, replace(findings, signature=signature)


def probed(export: Export, threads: int) -> Probed:
    """It is probed only if the cache does not know it."""
    fresh: Probed | None = None

    def write(folder: Path) -> None:
        nonlocal fresh
        fresh = probe(export, threads)
        (folder / _FINDINGS_FILE).write_bytes(msgspec.json.encode(fresh.findings))
        for number, graph in enumerate(fresh.graphs):
            (folder / f"{number}.onnx").write_bytes(graph)

    try:
        folder = cached(origin(export), findings_key(), write, "findings")
    except ModelError as error:
        if not isinstance(error.__cause__, OSError):  # a bad cache costs only time
            raise
        return fresh or probe(export, threads)
    return fresh or Probed(
        msgspec.json.decode((folder / _FINDINGS_FILE).read_bytes(), type=Findings),
        [(folder / f"{number}.onnx").read_bytes() for number in range(len(export.graphs))],
        sessions=[],
    )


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
