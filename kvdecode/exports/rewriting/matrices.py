"""The matrices of an export, in the forms that ONNX stores them in."""

from dataclasses import dataclass

import numpy as np

from kvdecode.exports.rewriting.refusal import require
from kvdecode.weights.formats import BLOCK, Format
from kvdecode.weights.rows import Array, Rows

HALF_BLOCK = BLOCK // 2


@dataclass(frozen=True, eq=False)
class Integers:
    """Rows of bytes, or of nibbles with the low one first."""

    packed: Array
    bits: int
    signed: bool = False

    def read(self, rows: Array | slice, count: int) -> Array:
        """As int8. Unsigned values lose half their range, so that they too lie around zero."""
        values, middle = self.packed[rows], 1 << (self.bits - 1)
        if self.bits == 4:
            values = np.stack([values & 15, values >> 4], axis=-1).reshape(len(values), -1)
        centred: Array = (values[:, :count] ^ np.uint8(middle * self.signed)) - np.uint8(middle)
        return centred.view(np.int8)


@dataclass(frozen=True, eq=False)
class Dense:
    values: Array
    """[outputs, inputs], often as a transposed view."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    def floats(self, rows: Array) -> Array:
        first, last = rows[0], rows[-1]
        if np.array_equal(rows, np.arange(first, last + 1)):  # a slice transposes much faster
            return np.array(self.values[first : last + 1], order="C")
        return np.ascontiguousarray(self.values[rows])


@dataclass(frozen=True, eq=False, kw_only=True)
class Quantised:
    """(values - zeros) * scales, with a zero and a scale for each `block` inputs."""

    shape: tuple[int, int]
    values: Integers
    scales: Array
    zeros: Integers | None
    block: int
    rounds_inputs: bool = False
    """The export lets the inputs be rounded to 8 bits."""

    def __post_init__(self) -> None:
        outputs, inputs = self.shape
        require(self.values.bits in (4, 8), f"its weights have {self.values.bits} bits")
        require(
            self.block == HALF_BLOCK or (self.block > 0 and self.block % BLOCK == 0),
            f"its weights have blocks of {self.block}",
        )
        require(
            self.scales.shape == (outputs, -(-inputs // self.block)),
            "its scales do not fit its weights",
        )

    def has_zero_points(self) -> bool:
        return bool(self.zeros and self.zeros.read(slice(None), self.scales.shape[1]).any())

    def read(self, rows: Array, format: Format) -> Rows:
        """`format` holds the values exactly, and its group divides the stored block."""
        inputs, scales = self.shape[1], self.scales[rows].astype(f"float{format.scale_bits}")
        zeros = np.zeros(scales.shape, np.int8)
        if self.zeros is not None:
            zeros = self.zeros.read(rows, scales.shape[1])
        blocks = np.arange(0, inputs, format.group) // self.block
        points = zeros.take(blocks, 1) if format.zero_point else None
        return Rows(format, self.values.read(rows, inputs), scales.take(blocks, 1), points)

    def floats(self, rows: Array) -> Array:
        stored = Format("integer", self.values.bits, self.block, scale_bits=32, zero_point=True)
        return self.read(rows, stored).floats()


@dataclass(frozen=True, eq=False)
class MatrixRows:
    """Some outputs of a stored matrix, in order."""

    matrix: Dense | Quantised
    rows: Array

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), self.matrix.shape[1]

    def floats(self, start: int, stop: int) -> Array:
        return self.matrix.floats(self.rows[start:stop])
