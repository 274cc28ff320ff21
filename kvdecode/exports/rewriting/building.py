"""Fill the cache's entries: recover a model, build it, and keep it only if the probe agrees."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from kvdecode.errors import DeviceError, ModelError
from kvdecode.exports.files.export import Export
from kvdecode.exports.probing.graph_index import GraphIndex
from kvdecode.exports.probing.opening import probed
from kvdecode.exports.rewriting.comparison import Probe
from kvdecode.exports.rewriting.decoder import Decoder, recover
from kvdecode.exports.rewriting.refusal import FAULTS, RefusalError, lacks_memory, require
from kvdecode.exports.rewriting.start_graphs import programs
from kvdecode.exports.rewriting.trace import Program
from kvdecode.exports.rewriting.verdict import Verdict
from kvdecode.exports.rewriting.weights import ExportWeights
from kvdecode.graphs import cpu, gpu
from kvdecode.graphs.manifest import GpuTarget, KvDtype, Manifest
from kvdecode.progress import progress


class Rewriter:
    def __init__(self, export: Export, threads: int) -> None:
        self._export, self._threads = export, threads
        self._findings = probed(export, threads).findings

    def write_exact(self, folder: Path) -> None:
        """Write the verdict and, unless it refuses, the model with the export's own values."""
        try:
            accepted, note = True, self._build_and_probe(folder)
        except RefusalError as refusal:
            if lacks_memory(refusal):  # That is no verdict, so the next load tries again.
                raise RefusalError(f"there was too little memory: {refusal}") from refusal
            accepted, note = False, str(refusal)
            for file in folder.iterdir():
                file.unlink()
        signature = self._findings.signature
        is_whole = self._findings.length_is_known and not signature.why_limited
        longest = None if is_whole else signature.max_length
        Verdict(accepted, note, longest, signature.why_limited).write(folder)

    def write_as(self, folder: Path, precision: str, target: GpuTarget | None) -> None:
        """Write the model in another precision or for a GPU, once the verdict has accepted it."""
        weights = self.weights(precision, rotates=target is None)
        with _refusing("it cannot be built"):
            if target is None:
                cpu.write(weights, folder)
            else:
                gpu.write(weights, target, folder)

    def weights(self, precision: str, *, rotates: bool) -> ExportWeights:
        return ExportWeights(self._recovered[1], self._findings, precision, rotates=rotates)

    @cached_property
    def _recovered(self) -> tuple[Program, Decoder]:
        """The graph that starts a sequence, and the model."""
        signature = self._findings.signature
        require(signature.hidden_size is None, "it takes hidden states, not tokens")
        require(not signature.states, "it has recurrent state")
        require(signature.layout in ("shared", "growing"), "it has no cache that grows")
        require(signature.starts_with_many and not signature.least_past, "it cannot take a prompt")
        graphs = [GraphIndex.read(path, self._export.embedding) for path in self._export.graphs]
        with progress("Reading the export's graph", None), _refusing("it is not understood"):
            main, start = programs(graphs, signature)
            decoder = recover(main)
        # The other graph of a pair is read only up to a short length.
        switch = signature.ceiling(0)
        require(
            switch >= signature.max_length or switch == decoder.switch,
            f"it changes after {switch} tokens, and not as LongRoPE does",
        )
        return start, decoder

    def _build_and_probe(self, folder: Path) -> str:
        start, decoder = self._recovered
        with progress("Running the export on a probe", None), _refusing("it fails on the probe"):
            probe = Probe(start, decoder, self._threads)
        for fine in (False, True):
            with _refusing("it cannot be built"):
                weights = ExportWeights(decoder, self._findings, fine=fine)
                cpu.write(weights, folder)
                if not weights.rounds_inputs:  # then a narrower cache would be the largest error
                    _prefer_kv_dtype(folder, start.signature.caches[0].dtype)
                agrees, figures = probe.compare(folder)
            if agrees or not weights.rounds_inputs:
                break
        require(agrees, f"the probe showed {figures}, which is too much")
        return figures


@contextmanager
def _refusing(reason: str) -> Iterator[None]:
    """An export that runs as it is must not be lost to a fault in rewriting it."""
    try:
        yield
    except (DeviceError, ModelError, *FAULTS) as error:
        raise RefusalError(f"{reason} ({str(error).rstrip('.') or repr(error)})") from error


def _prefer_kv_dtype(folder: Path, dtype: str) -> None:
    manifest = Manifest.read(folder)
    first: KvDtype = "fp16" if dtype == "float16" else "fp32"
    replace(manifest, graphs={first: manifest.graphs[first]} | manifest.graphs).write(folder)
