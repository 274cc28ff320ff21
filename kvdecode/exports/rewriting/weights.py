"""A recovered decoder's tensors, as the graphs take them."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property

import numpy as np

from kvdecode.exports.probing.probe import Findings
from kvdecode.exports.rewriting.decoder import Decoder
from kvdecode.exports.rewriting.matrices import Dense, Quantised
from kvdecode.exports.rewriting.refusal import require
from kvdecode.models.modules import Shape
from kvdecode.models.spec import EMBEDDING, HEAD
from kvdecode.weights.conversion import Conversion
from kvdecode.weights.formats import BF16, BLOCK, FP16, FP32, Format
from kvdecode.weights.rows import Array, Rows, all_finite, slabs


class ExportWeights(Conversion):
    """Implements `Weights`. At precision `auto`, every value is the export's own."""

    def __init__(
        self,
        decoder: Decoder,
        findings: Findings,
        requested: str = "auto",
        *,
        fine: bool = False,
        rotates: bool = True,
    ) -> None:
        """`fine` never rounds inputs to 8 bits."""
        self._matrices, self._vectors = decoder.matrices, decoder.vectors
        self._constants, self._fingerprint = decoder.constants, findings.fingerprint
        self._requested, self._fine, self._rotates = requested, fine, rotates
        self._formats: dict[str, Format] = {}
        self._fused = [[m.weight for m in modules] for _, modules in decoder.spec.projections()]
        """The matrices that one stage computes together, and that so need one format."""
        self.precision = findings.precision if requested == "auto" else requested
        self._tied = all(
            np.array_equal(self._read(HEAD, *rows), self._read(EMBEDDING, *rows))
            for rows in slabs(*self._matrices[HEAD].shape)
        )
        self.spec = replace(decoder.spec, tied=self._tied)
        if self._tied:
            self._matrices = self._matrices | {EMBEDDING: self._matrices[HEAD]}
        self.shapes: Mapping[str, Shape] = self._held_shapes()

    def fingerprint(self) -> str:
        return self._fingerprint

    @cached_property
    def rounds_inputs(self) -> bool:
        formats = {self.format(name) for name in self._matrices if name != EMBEDDING}
        return any(each.is_integer and each.passes == 1 for each in formats)

    def rows(self, name: str, start: int, stop: int) -> Rows:
        part, format = self._matrices[name], self.format(name)
        if self._requested != "auto" or not format.is_integer or isinstance(part.matrix, Dense):
            return super().rows(name, start, stop)
        rows = part.matrix.read(part.rows[start:stop], format)
        self._constants.release(rows.values.size)
        return rows

    def vector(self, name: str) -> Array:
        return self._vectors[name]

    def _stored_rows(self, name: str, start: int, stop: int) -> Rows:
        return Rows(FP32, self._read(name, start, stop).astype(np.float32, copy=False))

    def _read(self, name: str, start: int, stop: int) -> Array:
        values = self._matrices[name].floats(start, stop)
        self._constants.release(values.nbytes)
        require(all_finite(values), f"its {name} holds NaN or infinity")
        return values

    def _origin(self, name: str) -> str:
        return f"The export's {name}"

    def _stored_format(self, name: str) -> Format:
        if name not in self._formats:
            names = next((group for group in self._fused if name in group), [name])
            self._formats |= dict.fromkeys(names, self._common_format(names))
        return self._formats[name]

    def _common_format(self, names: list[str]) -> Format:
        """The smallest that holds all their values exactly."""
        matrices = list({self._matrices[name].matrix: None for name in names})
        quantised = [each for each in matrices if isinstance(each, Quantised)]
        if not quantised:
            dense = [each.values for each in matrices if isinstance(each, Dense)]
            return next(format for format in (BF16, FP16, FP32) if self._fit(dense, format))
        if len(quantised) < len(matrices):
            return FP32
        # The kernels take small groups only with zero points, and those only with wide scales.
        group = min(BLOCK, *(each.block for each in quantised))
        zero_point = group < BLOCK or any(each.has_zero_points() for each in quantised)
        is_narrow = not zero_point and self._fit([each.scales for each in quantised], FP16)
        is_fine = self._fine or not all(each.rounds_inputs for each in quantised)
        bits = max(each.values.bits for each in quantised)
        return Format(
            "integer", bits, group, 16 if is_narrow else 32, zero_point, passes=1 + is_fine
        )

    def _fit(self, matrices: list[Array], format: Format) -> bool:
        """Exporters widen 16-bit checkpoints, which doubles the bytes that each token reads."""
        dtype = format.dtype
        pieces = self._slabs([each for each in matrices if each.dtype != dtype and format != FP32])
        with np.errstate(over="ignore"):
            return all((slab.astype(dtype).astype(np.float32) == slab).all() for slab in pieces)

    def _slabs(self, matrices: list[Array]) -> Iterator[Array]:
        for matrix in matrices:
            stored = matrix if matrix.flags.c_contiguous else matrix.T
            for start, stop in slabs(*stored.shape):
                yield stored[start:stop].astype(np.float32, copy=False)
                self._constants.release(stored[start:stop].nbytes)
