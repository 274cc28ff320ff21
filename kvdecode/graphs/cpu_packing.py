"""The byte layouts that the CPU kernels read. Changing one means raising `manifest.VERSION`.

Outputs are zero-padded to tiles of 16 columns, and inputs to blocks of 32:

    fp32, fp16   [tile][input][16]
    bf16         [tile][input / 2][16][2]
    int16        [tile]{[input / 2][16][2], 16 fp32 scales}
    int8         [tile][block]{16 fp16 scales, bytes [8][16][4]}
    int4         [tile][block]{16 fp16 scales, bytes [4][16][4]}

In a block, [g][c][j] is input 4g + j of column c. An int8 byte holds that value plus 128. An int4
byte holds it plus 8 in its low nibble, and input 16 + 4g + j in its high one.

A block's header is its scales, and then its zero points if the format has them. With groups of 16
it has two headers. Weights that were quantised elsewhere keep their values in such formats.
MXFP4 is laid out as int4 is, with an exponent of one byte for a scale.

A rotated block has 64 inputs and one header. csrc/kernels/matrix.h gives their order.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise, product
from typing import TypeAlias

import numpy as np

from kvdecode.errors import ModelError
from kvdecode.weights.formats import BLOCK, FP16, FP32, Format
from kvdecode.weights.interface import Weights
from kvdecode.weights.quantise import convert
from kvdecode.weights.rows import Array, Rows, combined, four_in_three, padded, slabs, unsigned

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
        return _by_column(np.concatenate(pieces, axis=1), tiles).reshape(-1)

    if format.rotated:
        quads = np.ascontiguousarray(values).view(np.uint32).reshape(-1, 4, 4)
        values = quads.swapaxes(1, 2).copy().view(np.int8).reshape(len(values), -1)
    if format.bits == 4:
        halves = unsigned(replace(rows, values=values)).reshape(len(values), -1, 2, BLOCK // 2)
        values = (halves[:, :, 0] | halves[:, :, 1] << 4).reshape(len(values), -1)
    elif format.bits == 6:
        values = four_in_three(values.reshape(-1, 4, 4), 1).reshape(len(values), -1)
    else:
        values = values.view(np.uint8) ^ 0x80
    fields = [field for field in (rows.scales, rows.zeros) if field is not None]
    if format.grid == "fp4":  # For twice the value, as a signed byte that a float32 can follow.
        fields = [(fields[0].clip(2) ^ 0x80).view(np.int8)]
    parts = max(BLOCK // format.group, 1)
    headers = np.concatenate([_by_column(padded(f, TILE, parts), tiles) for f in fields], axis=2)
    headers = headers.reshape(tiles, headers.shape[1] // parts, -1)
    lanes = _by_column(np.ascontiguousarray(values).view(np.uint32), tiles)
    return np.concatenate([headers, lanes.reshape(*headers.shape[:2], -1)], axis=2).reshape(-1)


def _by_column(lanes: Array, tiles: int) -> Array:
    """[outputs, n] to [tile][n][the bytes of 16 columns]."""
    return lanes.reshape(tiles, TILE, -1).transpose(0, 2, 1).copy().view(np.uint8)


def fuse(parts: Sequence[Array], gated: bool) -> Array:
    """Stack outputs; or for a gate and an up, give each tile 8 of one and then 8 of the other."""
    if not gated:
        return np.concatenate(parts)
    rest = parts[0].shape[1:]
    halves = [padded(part, TILE // 2).reshape(-1, TILE // 2, *rest) for part in parts]
    return np.concatenate(halves, axis=1).reshape(-1, *rest)


def fused_format(weights: Weights, names: Sequence[str]) -> Format:
    formats = {weights.format(name) for name in names}
    if len(formats) == 1:
        return formats.pop()
    if not any(format.is_integer for format in formats):
        return FP32
    raise ModelError(f"{', '.join(names)} are not quantised alike. Build the model again.")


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
        alike = [p if p.format == format else convert(p.values, format) for p in parts]
        rows = combined(alike, lambda arrays: fuse(arrays, gated))
        yield pack(rows), sum(part.values.size for part in parts)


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
