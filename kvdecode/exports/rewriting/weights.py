"""A recovered decoder's tensors, as the graphs take them."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property

import numpy as np

from kvdecode.exports.rewriting.constants import Constants
from kvdecode.exports.rewriting.decoder import Decoder
from kvdecode.exports.rewriting.matrices import HALF_BLOCK, Dense, Quantised
from kvdecode.exports.rewriting.refusal import require
from kvdecode.models.spec import EMBEDDING, HEAD, Shape
from kvdecode.weights.conversion import Conversion
from kvdecode.weights.rows import BLOCK, FLOATS, Array, Rows, all_finite, slabs

_FUSED = (("query", "key", "value"), ("gate", "up"))
"""The modules that one kernel computes together, and that so need one format."""


class ExportWeights(Conversion):
    """Implements `Weights`. At precision `auto`, every value is the export's own."""

    def __init__(
        self,
        decoder: Decoder,
        constants: Constants,
        fingerprint: str,
        *,
        stored: str,
        requested: str = "auto",
        fine: bool = False,
    ) -> None:
        """`stored` names the export's precision. `fine` never rounds inputs to 8 bits."""
        self._matrices, self._vectors = decoder.matrices, decoder.vectors
        self._constants, self._fingerprint = constants, fingerprint
        self._requested, self._fine = requested, fine
        self._formats: dict[str, str] = {}
        self.precision = stored if requested == "auto" else requested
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
        return any(each not in FLOATS and not each.endswith("_fine") for each in formats)

    def rows(self, name: str, start: int, stop: int) -> Rows:
        part, format = self._matrices[name], self.format(name)
        if self._requested != "auto" or format in FLOATS or isinstance(part.matrix, Dense):
            return super().rows(name, start, stop)
        block = HALF_BLOCK if "_split" in format else BLOCK
        values, scales, zeros = part.matrix.integers(part.rows[start:stop], block)
        self._constants.release(values.size)
        if "_split" in format or "_shifted" in format:
            return Rows(values, scales, zeros)
        return Rows(values, scales if "_wide" in format else scales.astype(np.float16))

    def vector(self, name: str) -> Array:
        return self._vectors[name]

    def _read(self, name: str, start: int, stop: int) -> Array:
        part = self._matrices[name]
        values = part.matrix.floats(part.rows[start:stop])
        self._constants.release(values.nbytes)
        require(all_finite(values), f"its {name} holds NaN or infinity")
        return values

    def _origin(self, name: str) -> str:
        return f"The export's {name}"

    def _stored_format(self, name: str) -> str:
        if name not in self._formats:
            at, _, module = name.removesuffix(".weight").rpartition(".")
            fused = [f"{at}.{each}.weight" for group in _FUSED if module in group for each in group]
            names = [each for each in fused if each in self._matrices] or [name]
            self._formats |= dict.fromkeys(names, self._common_format(names))
        return self._formats[name]

    def _common_format(self, names: list[str]) -> str:
        """The smallest that holds all their values exactly."""
        matrices = list({self._matrices[name].matrix: None for name in names})
        quantised = [each for each in matrices if isinstance(each, Quantised)]
        if not quantised:
            dense = [each.values for each in matrices if isinstance(each, Dense)]
            return next(f for f in ("bf16", "fp16", "fp32") if self._fit(dense, f))
        if len(quantised) < len(matrices):
            return "fp32"
        if any(each.block == HALF_BLOCK for each in quantised):
            header = "_split"
        elif any(each.has_zero_points() for each in quantised):
            header = "_shifted"
        else:
            header = "" if self._fit([each.scales for each in quantised], "fp16") else "_wide"
        fine = self._fine or not all(each.rounds_inputs for each in quantised)
        return f"int{max(each.values.bits for each in quantised)}{header}{'_fine' * fine}"

    def _fit(self, matrices: list[Array], format: str) -> bool:
        """Exporters widen 16-bit checkpoints, which doubles the bytes that each token reads."""
        dtype = FLOATS[format]
        wider = [each for each in matrices if each.dtype != dtype and format != "fp32"]
        pieces = self._slabs(wider)
        with np.errstate(over="ignore"):
            return all((slab.astype(dtype).astype(np.float32) == slab).all() for slab in pieces)

    def _slabs(self, matrices: list[Array]) -> Iterator[Array]:
        for matrix in matrices:
            stored = matrix if matrix.flags.c_contiguous else matrix.T
            for start, stop in slabs(*stored.shape):
                yield stored[start:stop].astype(np.float32, copy=False)
                self._constants.release(stored[start:stop].nbytes)
