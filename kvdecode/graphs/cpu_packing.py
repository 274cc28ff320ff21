"""The byte layouts that the CPU kernels read. Changing one means raising `manifest.VERSION`.

Outputs are zero-padded to tiles of 16 columns, and inputs to blocks of 32:

    fp32, fp16   [tile][input][16]
    bf16         [tile][input / 2][16][2]
    int16        [tile]{[input / 2][16][2], 16 fp32 scales}
    int8         [tile][block]{16 fp16 scales, bytes [8][16][4]}
    int4         [tile][block]{16 fp16 scales, bytes [4][16][4]}

In a block, [g][c][j] is input 4g + j of column c. An int8 byte holds that value plus 128. An int4
byte holds it plus 8 in its low nibble, and input 16 + 4g + j in its high one.

Weights that were quantised elsewhere have other headers and planes of bits, and MXFP4 has an
exponent of one byte for a scale.
A rotated block has 64 inputs and one header. csrc/kernels/matrix.h gives all of those.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, groupby, pairwise, product
from typing import TypeAlias

import numpy as np

from kvdecode.errors import ModelError
from kvdecode.weights.formats import BLOCK, FP16, FP32, RUN, Format
from kvdecode.weights.interface import Weights, input_order
from kvdecode.weights.quantise import convert
from kvdecode.weights.rows import (
    Array,
    Rows,
    bit_planes,
    combined,
    four_in_three,
    padded,
    slabs,
    unsigned,
)

TILE = 16

_Piece: TypeAlias = list[tuple[int, int, int]]
"""Ranges of rows, each with the place of its matrix among those that are fused."""


def pack(rows: Rows) -> Array:
    """Lay rows out as whole tiles, and return their bytes."""
    format, values = rows.format, padded(rows.values, TILE, BLOCK)
    tiles = len(values) // TILE
    if format.bits >= 16:
        lanes = np.ascontiguousarray(values).view(np.uint16 if format == FP16 else np.uint32)
        pieces = (
            [lanes] if rows.scales is None else [lanes, padded(rows.scales, TILE).view(np.uint32)]
        )
        return by_column(np.concatenate(pieces, axis=1), tiles).reshape(-1)

    if format.rotated:
        quads = np.ascontiguousarray(values).view(np.uint32).reshape(-1, 4, 4)
        values = quads.swapaxes(1, 2).copy().view(np.int8).reshape(len(values), -1)
    if format.bits == 8:
        values = values.view(np.uint8) ^ 0x80
    elif format.rotated:
        values = four_in_three(values.reshape(-1, 4, 4), 1).reshape(len(values), -1)
    else:
        values = bit_planes(unsigned(replace(rows, values=values)), format.bits)
    fields = [field for field in (rows.scales, rows.zeros, rows.minimums) if field is not None]
    if format.grid == "fp4":  # For twice the value, as a signed byte that a float32 can follow.
        fields = [(fields[0].clip(2) ^ 0x80).view(np.int8)]
    parts = max(BLOCK // format.group, 1)
    headers = _headers(fields, tiles, parts)
    headers = headers.reshape(tiles, headers.shape[1] // parts, -1)
    lanes = by_column(np.ascontiguousarray(values).view(np.uint32), tiles)
    blocks = np.concatenate([headers, lanes.reshape(*headers.shape[:2], -1)], axis=2)
    if not format.runs:
        return blocks.reshape(-1)
    factors = _headers([f for f in (rows.run_scales, rows.run_minimums) if f is not None], tiles, 1)
    runs = padded(blocks, 1, RUN // BLOCK).reshape(*factors.shape[:2], -1)
    size = factors[0].size + blocks[0].size
    return np.concatenate([factors, runs], axis=2).reshape(tiles, -1)[:, :size].reshape(-1)


def _headers(fields: Sequence[Array], tiles: int, multiple: int) -> Array:
    return np.concatenate([by_column(padded(f, TILE, multiple), tiles) for f in fields], axis=2)


def by_column(lanes: Array, tiles: int) -> Array:
    """[outputs, n] to [tile][n][the bytes of 16 columns]."""
    return lanes.reshape(tiles, TILE, -1).transpose(0, 2, 1).copy().view(np.uint8)


def fuse(parts: Sequence[Array], gated: bool) -> Array:
    """Stack outputs; or for a gate and an up, give each tile 8 of one and then 8 of the other."""
    if not gated:
        return np.concatenate(parts)
    rest = parts[0].shape[1:]
    halves = [padded(part, TILE // 2).reshape(-1, TILE // 2, *rest) for part in parts]
    return np.concatenate(halves, axis=1).reshape(-1, *rest)


def fusable(weights: Weights, names: Sequence[str]) -> list[slice]:
    """Cut a list of matrices wherever one cannot be stacked on the last."""

    def kind(name: str) -> object:
        format = weights.format(name)
        order = input_order(weights, name)
        return format.is_float or (format, None if order is None else order.tobytes())

    counts = (len([*alike]) for _, alike in groupby(names, kind))
    return [slice(*span) for span in pairwise(accumulate(counts, initial=0))]


def fused_format(weights: Weights, names: Sequence[str]) -> Format:
    """What a device holds them in. It is 16-bit floats for those that are not `fusable`."""
    formats = {weights.format(name) for name in names}
    if all(format.is_float for format in formats):
        return FP32 if len(formats) > 1 else formats.pop()
    format = formats.pop()
    return format if format.is_integer and len(fusable(weights, names)) == 1 else FP16


def packed_slabs(
    weights: Weights, names: Sequence[str], format: Format, gated: bool, experts: int = 1
) -> Iterator[tuple[Array, int]]:
    """Yield the fused matrix's bytes in order, each piece with the number of values it took.

    Each expert's matrix starts a tile of its own.
    """
    sizes, inputs = [weights.shapes[n][0] // experts for n in names], weights.shapes[names[0]][1]
    pieces = [*(_gated_slabs(sizes[0], inputs) if gated else _stacked_slabs(sizes, inputs))]
    for expert, piece in product(range(experts), pieces):
        parts = [
            weights.rows(names[i], expert * sizes[i] + start, expert * sizes[i] + stop)
            for i, start, stop in piece
        ]
        alike = [p if p.format == format else _converted(p, format) for p in parts]
        rows = combined(alike, lambda arrays: fuse(arrays, gated))
        yield pack(rows), sum(part.values.size for part in parts)


def _converted(rows: Rows, format: Format) -> Rows:
    try:
        return convert(rows.values if rows.format.is_float else rows.floats(), format)
    except OverflowError:
        raise ModelError(f"A weight is too large for {format}. Use precision bf16.") from None


def _gated_slabs(outputs: int, inputs: int) -> Iterator[_Piece]:
    for start, stop in slabs(outputs, 2 * inputs, TILE // 2):
        yield [(0, start, stop), (1, start, stop)]


def _stacked_slabs(sizes: list[int], inputs: int) -> Iterator[_Piece]:
    spans = [*enumerate(pairwise([0, *accumulate(sizes)]))]
    for start, stop in slabs(sum(sizes), inputs, TILE):
        yield [
            (i, max(start, first) - first, min(stop, end) - first)
            for i, (first, end) in spans
            if start < end and first < stop
        ]
