"""A checkpoint's weights, calibrated as they are read."""

import hashlib
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import accumulate, pairwise

import numpy as np

from kvdecode.errors import ModelError
from kvdecode.models.modules import Linear, Shape
from kvdecode.models.spec import EMBEDDING, HEAD
from kvdecode.weights.calibration import VERSION
from kvdecode.weights.calibration.gptq import Rounding
from kvdecode.weights.calibration.numpy_ops import Lazy, NumpyOps
from kvdecode.weights.calibration.threads import Run
from kvdecode.weights.conversion import for_width, format_at
from kvdecode.weights.formats import FP32, INT4, INT6, INT8, Format
from kvdecode.weights.interface import Weights
from kvdecode.weights.quantise import convert
from kvdecode.weights.rows import Array, Rows, combined

MOST_BITS = 5.5
_DAMPING = 0.01
_SHARED_DAMPING = 1.0
"""A head that is also the embedding has its values read as they are, so they count as much."""


class Calibrated:
    """Implements `Weights`, for one reader that takes the matrices in the order of `shapes`."""

    precision = "int4"

    def __init__(self, exact: Weights, sequences: Sequence[Sequence[int]], run: Run) -> None:
        self.spec = exact.spec
        self._exact, self._sequences, self._run = exact, sequences, run
        self._head = HEAD if HEAD in exact.shapes else EMBEDDING
        self._formats = _formats(exact, self._head)
        self.shapes: Mapping[str, Shape] = dict(
            sorted(exact.shapes.items(), key=lambda item: item[0] == self._head)
        )
        self._ops = NumpyOps(exact, sequences, run, self._round)
        self._streams = self.spec.streams(self._ops)
        self._stream: Lazy | None = None
        self._block: dict[str, list[Rows]] = {}
        """The rounded matrices of the block that the samples have just passed, by expert."""

    def fingerprint(self) -> str:
        """Not the checkpoint's, because KV that other int4 values computed does not fit these."""
        parts = [self._exact.fingerprint(), VERSION, self._sequences]
        return hashlib.sha256(json.dumps(parts, separators=(",", ":")).encode()).hexdigest()

    def format(self, name: str) -> Format:
        return self._formats[name]

    def rows(self, name: str, start: int, stop: int) -> Rows:
        format, module = self.format(name), self.spec.modules[name]
        if format == INT4 and isinstance(module, Linear) and name != HEAD:
            if name not in self._block:
                self._block, self._stream = {}, None
                self._stream = next(self._streams)
            if self._block[name][1:]:
                self._block[name] = [combined(self._block[name], np.concatenate)]
            return self._block[name][0].part(start, stop)
        exact = self._exact.rows(name, start, stop)
        if format.grid == "fp4":
            return exact
        with self._explaining_overflow(name):
            if name == self._head and format == INT4:
                return self._head_rounding.round(exact.floats())
            return convert(exact.floats(), format)

    def vector(self, name: str) -> Array:
        return self._exact.vector(name)

    def _round(self, inputs: Array, modules: Sequence[Linear], expert: int) -> list[Array]:
        sizes = {m.weight: m.shape[0] // m.experts for m in modules}
        parts = [self._exact.rows(name, expert * n, (expert + 1) * n) for name, n in sizes.items()]
        if self.format(modules[0].weight) == INT4:
            with self._explaining_overflow(modules[0].weight):
                rounding = Rounding(inputs, _DAMPING, self._run)
                stacked = rounding.round(
                    np.concatenate([p.values for p in parts], dtype=np.float32)
                )
            parts = [stacked.part(*span) for span in pairwise([0, *accumulate(sizes.values())])]
            for name, part in zip(sizes, parts, strict=True):
                self._block.setdefault(name, []).append(part)
        return [part.floats() for part in parts]

    @cached_property
    def _head_rounding(self) -> Rounding:
        assert self._stream is not None
        inputs = self._ops.evaluate(self._ops.norm(self._stream, self.spec.final_norm))
        return Rounding(inputs, _DAMPING if self._head == HEAD else _SHARED_DAMPING, self._run)

    @contextmanager
    def _explaining_overflow(self, name: str) -> Iterator[None]:
        try:
            yield
        except OverflowError:
            raise ModelError(
                f"The model's {name} or its inputs are too large for {self.format(name)}. "
                "Use precision auto, without calibration."
            ) from None


def _formats(exact: Weights, head: str) -> dict[str, Format]:
    """int4, but int6 for the embedding, then the head, and then the matrices that repay it, as
    far as the whole stays in `MOST_BITS`.

    The embedding comes first because it is only looked up, so nothing can make up for its errors.
    """
    sizes = {name: math.prod(shape) for name, shape in exact.shapes.items()}
    formats = {
        name: format_at("int4", exact.spec, name, exact.format(name), head == EMBEDDING)
        if len(shape) == 2
        else FP32
        for name, shape in exact.shapes.items()
    }
    formats |= {name: INT4 for name, format in formats.items() if format in (INT6, INT8)}
    modules = exact.spec.modules.values()
    finer = [m.weight for m in modules if isinstance(m, Linear) and m.storage == "finer"]
    for names in ([EMBEDDING], [head], finer):
        wider = formats | {
            name: for_width(INT6, exact.shapes[name][1]) for name in names if formats[name] == INT4
        }
        bits = sum(wider[each].stored_bits * n for each, n in sizes.items()) / sum(sizes.values())
        if bits <= MOST_BITS:
            formats = wider
    return formats
