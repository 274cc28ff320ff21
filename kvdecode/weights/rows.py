"""Rows of a matrix as plain values: the form that every device's packing starts from."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvdecode.weights.formats import BLOCK, RUN, TABLES, Format
from kvdecode.weights.rotation import unrotate

Array = NDArray[Any]

SLAB_VALUES = 1 << 19
"""About how many values are worked on at once: few enough to stay in the processor's cache."""


@dataclass(frozen=True)
class Rows:
    format: Format
    values: Array
    """[rows, inputs]."""
    scales: Array | None = None
    """[rows, groups], like the zero points and the minimums."""
    zeros: Array | None = None
    minimums: Array | None = None
    run_scales: Array | None = None
    """[rows, runs], like the next."""
    run_minimums: Array | None = None
    order: Array | None = None
    """For each column, the input that it stands for, as an int32. All of a matrix has one order."""

    def floats(self) -> Array:
        """The float32 values that they stand for."""
        format, width = self.format, self.values.shape[1]
        table = TABLES.get(format.grid)
        values = self.values.astype(np.float32) if table is None else table[self.values]
        scales, minimums = self.group_floats()
        for field, apply in ((self.zeros, np.subtract), (scales, np.multiply), (minimums, np.add)):
            if field is not None:
                spread = field.astype(np.float32).repeat(format.group or 1, axis=1)
                apply(values, spread[:, :width], out=values)
        if self.order is not None:
            values = values[:, np.argsort(self.order)]
        return unrotate(values) if format.rotated else values

    def group_floats(self) -> tuple[Array | None, Array | None]:
        """Each group's scale and minimum, as the floats that they stand for."""
        if self.format.grid == "fp4" and self.scales is not None:
            return np.ldexp(np.float32(1), self.scales.astype(np.int32) - 127), None

        def times(field: Array | None, factors: Array | None) -> Array | None:
            if field is None or factors is None:
                return field
            spread = factors.astype(np.float32).repeat(RUN // self.format.group, axis=1)
            product: Array = field * spread[:, : field.shape[1]]
            return product

        return times(self.scales, self.run_scales), times(self.minimums, self.run_minimums)

    def fields(self) -> dict[str, Array]:
        """Those that it has beside its values, with a row for each of theirs."""
        return {name: field for name in FIELDS if (field := getattr(self, name)) is not None}

    def part(self, start: int, stop: int) -> "Rows":
        return combined([self], lambda arrays: arrays[0][start:stop])


FIELDS = "scales", "zeros", "minimums", "run_scales", "run_minimums"


def combined(parts: Sequence[Rows], combine: Callable[[list[Array]], Array]) -> Rows:
    """Do the same to the values and to each other field of parts in one format and order."""
    first = parts[0]
    fields = {name: combine([getattr(part, name) for part in parts]) for name in first.fields()}
    return Rows(first.format, combine([part.values for part in parts]), **fields, order=first.order)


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
    """The values of rows with fewer than 8 bits, as they are stored."""
    return np.asarray(rows.values + rows.format.offset).view(np.uint8)


def _plane_widths(bits: int) -> list[int]:
    return [width for width in (min(bits, 4) & ~1, bits - (min(bits, 4) & ~1)) if width]


def bit_planes(levels: Array, bits: int) -> Array:
    """Pack [rows, whole blocks] of unsigned values with 2 to 6 bits, as [rows, bytes].

    A block has a plane of its values' low 4 bits, or 2 if they have fewer, and then one of any
    others. In a plane of n bits, byte i has those of value i lowest, then of i + 4n, and so on.
    """
    planes, rest = [], np.ascontiguousarray(levels).reshape(-1)
    for width in _plane_widths(bits):
        # Each field is copied as one item, since numpy is slow over short runs of bytes.
        fields = (rest & (1 << width) - 1).view(f"V{4 * width}").reshape(-1, 8 // width)
        plane = fields[:, 0].copy().view(np.uint8)
        for i in range(1, 8 // width):
            plane |= fields[:, i].copy().view(np.uint8) * (1 << i * width)
        planes.append(plane.reshape(len(levels), -1, 4 * width))
        rest = rest >> width
    return np.concatenate(planes, axis=2).reshape(len(levels), -1)


def from_bit_planes(packed: Array, bits: int) -> Array:
    blocks, low = packed.reshape(len(packed), -1, 4 * bits), 0
    levels = np.zeros((*blocks.shape[:2], BLOCK), np.uint8)
    for width in _plane_widths(bits):
        plane = blocks[:, :, 4 * low : 4 * (low + width)]
        fields = [plane >> shift & (1 << width) - 1 for shift in range(0, 8, width)]
        levels |= np.concatenate(fields, axis=2) << low
        low += width
    return levels.reshape(len(packed), -1)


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
