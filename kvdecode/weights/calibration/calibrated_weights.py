"""A checkpoint's weights, calibrated as they are read."""

import hashlib
import json
import math
from collections.abc import Mapping, Sequence
from functools import cached_property

from kvdecode.errors import ModelError
from kvdecode.models.spec import EMBEDDING, HEAD, POSITIONS, Shape
from kvdecode.weights.base import Weights
from kvdecode.weights.calibration import VERSION
from kvdecode.weights.calibration.gptq import Rounding
from kvdecode.weights.calibration.numpy_ops import DAMPING, Stream
from kvdecode.weights.calibration.threads import Run
from kvdecode.weights.footprint import BITS
from kvdecode.weights.quantise import convert, expand
from kvdecode.weights.rows import Array, Rows

MOST_BITS = 5.5
_SHARED_DAMPING = 1.0
"""A head that is also the embedding has its values read as they are, so they count as much."""


class Calibrated:
    """Implements `Weights`, for one reader that takes the matrices in the order of `shapes`."""

    precision = "int4"

    def __init__(self, exact: Weights, sequences: Sequence[Sequence[int]], run: Run) -> None:
        self.spec = exact.spec
        self._exact, self._sequences = exact, sequences
        self._head = HEAD if HEAD in exact.shapes else EMBEDDING
        self._formats = _formats(exact, self._head)
        self.shapes: Mapping[str, Shape] = dict(
            sorted(exact.shapes.items(), key=lambda item: item[0] == self._head)
        )
        self._stream = Stream(exact, sequences, run)
        self._layers = self._stream.layers()
        self._latest: dict[str, Rows] = {}

    def fingerprint(self) -> str:
        """Not the checkpoint's, because KV that other int4 values computed does not fit these."""
        parts = [self._exact.fingerprint(), VERSION, self._sequences]
        return hashlib.sha256(json.dumps(parts, separators=(",", ":")).encode()).hexdigest()

    def format(self, name: str) -> str:
        return self._formats[name]

    def rows(self, name: str, start: int, stop: int) -> Rows:
        try:
            if name not in (EMBEDDING, POSITIONS, HEAD):
                if name not in self._latest:
                    self._latest = dict([next(self._layers)])
                return self._latest[name].part(start, stop)
            values = expand(self._exact.rows(name, start, stop))
            if name == self._head and self.format(name) == "int4":
                return self._head_rounding.round(values)
            return convert(values, self.format(name))
        except OverflowError:
            raise ModelError(
                f"The model's {name} or its inputs are too large for {self.format(name)}. "
                "Use precision auto, without calibration."
            ) from None

    def vector(self, name: str) -> Array:
        return self._exact.vector(name)

    @cached_property
    def _head_rounding(self) -> Rounding:
        next(self._layers, None)  # adds the last matrix's outputs to the stream
        return self._stream.head(DAMPING if self._head == HEAD else _SHARED_DAMPING)


def _formats(exact: Weights, head: str) -> dict[str, str]:
    """int4, but int8 for the embedding and then the head, where the whole stays in `MOST_BITS`.

    The embedding comes first because it is only looked up, so nothing can make up for its errors.
    """
    sizes = {name: math.prod(shape) for name, shape in exact.shapes.items()}
    formats = {name: "int4" if len(shape) == 2 else "fp32" for name, shape in exact.shapes.items()}
    if POSITIONS in formats:
        formats[POSITIONS] = exact.format(POSITIONS)
    if exact.spec.sensitive_head:
        formats[head] = "bf16" if exact.format(head) == "bf16" else "fp16"
    for name in (EMBEDDING, head):
        wider = formats | {name: "int8"}
        bits = sum(BITS[wider[each]] * size for each, size in sizes.items()) / sum(sizes.values())
        if formats[name] == "int4" and bits <= MOST_BITS:
            formats = wider
    return formats
