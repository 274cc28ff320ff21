"""Fill the cache's entries: recover a model, build it, and keep it only if the probe agrees."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from kvdecode.builder import cpu_graph, gpu_graph
from kvdecode.errors import DeviceError, ModelError
from kvdecode.exports import Export
from kvdecode.exports.opening import findings
from kvdecode.manifest import GpuTarget, Manifest
from kvdecode.progress import progress
from kvdecode.rewriting.decoder import Decoder, recover
from kvdecode.rewriting.pairs import programs
from kvdecode.rewriting.probe import Probe
from kvdecode.rewriting.refusal import FAULTS, RefusalError, lacks_memory, require
from kvdecode.rewriting.trace import Program
from kvdecode.rewriting.verdict import Verdict
from kvdecode.rewriting.weights import ExportWeights


class Maker:
    def __init__(self, export: Export, threads: int) -> None:
        self._export, self._threads = export, threads
        self._record = findings(export, threads)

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
        contract = self._record.contract
        is_whole = self._record.length_is_known and not contract.why_limited
        longest = None if is_whole else contract.max_length
        Verdict(accepted, note, longest, contract.why_limited).write(folder)

    def write_as(self, folder: Path, precision: str, target: GpuTarget | None) -> None:
        """Write the model in another precision or for a GPU, once the verdict has accepted it."""
        weights = self._weights(requested=precision)
        with _refusing("it cannot be built"):
            if target is None:
                cpu_graph.write(weights, folder)
            else:
                gpu_graph.write(weights, target, folder)

    @cached_property
    def _recovered(self) -> tuple[Program, Program, Decoder]:
        contract = self._record.contract
        require(contract.hidden_size is None, "it takes hidden states, not tokens")
        require(contract.layout in ("shared", "growing"), "it has no cache that grows")
        require(contract.starts_with_many and not contract.least_past, "it cannot take a prompt")
        with progress("Reading the export's graph", None), _refusing("it is not understood"):
            main, start = programs(self._export, contract)
            decoder = recover(main)
        # The other graph of a pair is read only up to a short length.
        switch = contract.short_length or contract.max_length
        require(
            switch >= contract.max_length or switch == decoder.spec.short_length,
            f"it changes after {switch} tokens, and not as LongRoPE does",
        )
        return main, start, decoder

    def _weights(self, *, requested: str = "auto", fine: bool = False) -> ExportWeights:
        (main, _, decoder), record = self._recovered, self._record
        return ExportWeights(
            decoder,
            main.constants,
            record.fingerprint,
            stored=record.precision,
            requested=requested,
            fine=fine,
        )

    def _build_and_probe(self, folder: Path) -> str:
        _, start, decoder = self._recovered
        with progress("Running the export on a probe", None), _refusing("it fails on the probe"):
            probe = Probe(start, decoder.spec, self._threads)
        for fine in (False, True):
            with _refusing("it cannot be built"):
                weights = self._weights(fine=fine)
                cpu_graph.write(weights, folder)
                if not weights.rounds_inputs:  # then a narrower cache would be the largest error
                    _prefer_kv_dtype(folder, start.contract.caches[0].dtype)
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
    manifest, first = Manifest.read(folder), "fp16" if dtype == "float16" else "fp32"
    replace(manifest, graphs={first: manifest.graphs[first]} | manifest.graphs).write(folder)
