"""Rows of a matrix as plain values: the form that every device's packing starts from."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvdecode.weights.formats import FLOATS, FP4_VALUES, Format
from kvdecode.weights.rotation import unrotate

Array = NDArray[Any]

FLOAT_DTYPES = [format.dtype for format in FLOATS]
SLAB_VALUES = 1 << 19
"""About how many values are worked on at once: few enough to stay in the processor's cache."""


@dataclass(frozen=True)
class Rows:
    format: Format
    values: Array
    """[rows, inputs]."""
    scales: Array | None = None
    """[rows, groups], like the zero points."""
    zeros: Array | None = None

    def floats(self) -> Array:
        """The float32 values that they stand for."""
        if self.format.grid == "fp4" and self.scales is not None:
            exponents = self.scales.astype(np.int32).repeat(self.format.group, axis=1) - 127
            widened: Array = np.ldexp(FP4_VALUES[self.values], exponents)
            return widened
        values = self.values.astype(np.float32)
        for field, apply in ((self.zeros, np.subtract), (self.scales, np.multiply)):
            if field is not None:
                spread = field.astype(np.float32).repeat(self.format.group or 1, axis=1)
                apply(values, spread[:, : values.shape[1]], out=values)
        return unrotate(values) if self.format.rotated else values

    def part(self, start: int, stop: int) -> "Rows":
        return combined([self], lambda arrays: arrays[0][start:stop])


def combined(parts: Sequence[Rows], combine: Callable[[list[Array]], Array]) -> Rows:
    """Do the same to the values, the scales and the zeros of parts in one format."""
    scales = [part.scales for part in parts if part.scales is not None]
    zeros = [part.zeros for part in parts if part.zeros is not None]
    return Rows(
        parts[0].format,
        combine([part.values for part in parts]),
        combine(scales) if scales else None,
        combine(zeros) if zeros else None,
    )


def slabs(rows: int, inputs: int, multiple: int = 1) -> Iterator[tuple[int, int]]:
    """Cut rows into ranges that start on a multiple, to bound the memory in use."""
    step = max(1, SLAB_VALUES // (inputs * multiple)) * multiple
    for start in range(0, rows, step):
        yield start, min(start + step, rows)


def padded(array: Array, *multiples: int) -> Array:
    """Extend the leading axes with zeros, each to a multiple."""
    shape = [size + -size % step for size, step in zip(array.shape, multiples, strict=False)]
    if tuple(shape) == array.shape[: len(shape)]:
        return array
    result = np.zeros((*shape, *array.shape[len(shape) :]), array.dtype)
    result[tuple(slice(size) for size in array.shape)] = array
    return result


def unsigned(rows: Rows) -> Array:
    """The values of 4-bit rows as nibbles. An integer's is its value plus 8."""
    offset = 8 if rows.format.grid == "integer" else 0
    return np.asarray(rows.values + offset).view(np.uint8)


def two_per_byte(rows: Rows, multiple: int = 2) -> Array:
    """Even inputs go in the low nibbles. They are first filled up with zeros to a multiple."""
    nibbles = unsigned(replace(rows, values=padded(rows.values, 1, multiple)))
    pairs: Array = nibbles[:, 0::2] | nibbles[:, 1::2] << 4
    return pairs


def nibbles_of(pairs: Array) -> Array:
    """From bytes that hold two, the low one first."""
    return np.stack([pairs & 15, pairs >> 4], axis=-1).reshape(len(pairs), -1).view(np.int8)


def four_in_three(levels: Array, axis: int) -> Array:
    """Along an axis of four int6 values: each byte has one, plus 32, under two bits of the last."""
    *three, last = np.moveaxis((levels + 32).view(np.uint8), axis, 0)
    return np.stack([low | last >> 2 * i << 6 for i, low in enumerate(three)], axis)


def sixes_of(triples: Array) -> Array:
    """The reverse, for [rows, bytes] in which each three belong together."""
    first, second, third = three = triples.reshape(len(triples), -1, 3).transpose(2, 0, 1)
    last = first >> 6 | second >> 6 << 2 | third >> 6 << 4
    levels: Array = np.stack([*(three & 63), last], axis=-1).view(np.int8) - 32
    return levels.reshape(len(triples), -1)


def all_finite(array: Array) -> bool:
    """Test the exponent bits, which is many times faster than `isfinite` on 16-bit floats."""
    bits = f"u{array.itemsize}"
    exponent = np.array(np.inf, array.dtype).view(bits)
    return bool((array.view(bits) & exponent).max() != exponent)
