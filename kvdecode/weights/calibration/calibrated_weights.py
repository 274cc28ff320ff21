"""A checkpoint's weights, calibrated as they are read."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate, pairwise

import numpy as np

from kvdecode.errors import ModelError
from kvdecode.models.modules import Linear
from kvdecode.models.spec import HEAD
from kvdecode.weights.calibration import VERSION
from kvdecode.weights.calibration.gptq import Rounding
from kvdecode.weights.calibration.numpy_ops import NumpyOps
from kvdecode.weights.calibration.threads import Run
from kvdecode.weights.conversion import for_width, format_at
from kvdecode.weights.formats import INT4, INT6, Format
from kvdecode.weights.interface import Weights
from kvdecode.weights.quantise import convert
from kvdecode.weights.rows import Array, Rows, combined

_DAMPING = 0.01


class Calibrated:
    """Implements `Weights`, for one reader that takes the matrices in the order of `shapes`."""

    precision = "int4"

    def __init__(self, exact: Weights, sequences: Sequence[Sequence[int]], run: Run) -> None:
        self.spec = exact.spec
        self._exact, self._sequences, self._run = exact, sequences, run
        self.shapes = exact.shapes
        self._streams = self.spec.streams(NumpyOps(exact, sequences, run, self._round))
        self._block: dict[str, list[Rows]] = {}
        """The rounded matrices of the block that the samples have just passed, by expert."""

    def fingerprint(self) -> str:
        """Not the checkpoint's, because KV that other int4 values computed does not fit these.

        Its first half is the same for every calibration, so a saved context's tokens pass to each.
        """
        checkpoint = self._exact.fingerprint()
        return _half([checkpoint]) + _half([checkpoint, VERSION, self._sequences])

    def format(self, name: str) -> Format:
        """As at plain int4, but int6 for the matrices that repay it."""
        module, tied = self.spec.modules[name], HEAD not in self.shapes
        if isinstance(module, Linear) and module.storage == "finer":
            return for_width(INT6, module.shape[1])
        return format_at("int4", self.spec, name, self._exact.format(name), tied)

    def rows(self, name: str, start: int, stop: int) -> Rows:
        if (format := self.format(name)) == INT4:
            if name not in self._block:
                self._block = {}
                next(self._streams)
            if self._block[name][1:]:
                self._block[name] = [combined(self._block[name], np.concatenate)]
            return self._block[name][0].part(start, stop)
        exact = self._exact.rows(name, start, stop)
        if format.grid == "fp4":
            return exact
        with self._explaining_overflow(name):
            return convert(exact.floats(), format)

    def vector(self, name: str) -> Array:
        return self._exact.vector(name)

    def _round(self, inputs: Array, modules: Sequence[Linear], expert: int) -> list[Array]:
        sizes = {m.weight: m.shape[0] // m.experts for m in modules}
        parts = [self._exact.rows(name, expert * n, (expert + 1) * n) for name, n in sizes.items()]
        if self.format(modules[0].weight) == INT4:
            with self._explaining_overflow(modules[0].weight):
                rounding = Rounding(inputs, _DAMPING, self._run)
                stacked = rounding.round(np.concatenate([part.floats() for part in parts]))
            parts = [stacked.part(*span) for span in pairwise([0, *accumulate(sizes.values())])]
            for name, part in zip(sizes, parts, strict=True):
                self._block.setdefault(name, []).append(part)
        return [part.floats() for part in parts]

    @contextmanager
    def _explaining_overflow(self, name: str) -> Iterator[None]:
        try:
            yield
        except OverflowError:
            raise ModelError(
                f"The model's {name} or its inputs are too large for {self.format(name)}. "
                "Use precision auto, without calibration."
            ) from None


def _half(parts: list[object]) -> str:
    return hashlib.sha256(json.dumps(parts, separators=(",", ":")).encode()).hexdigest()[:32]
