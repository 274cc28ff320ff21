"""Packed bytes, read back one value at a time from the offsets that the layout gives."""

import struct

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvdecode.graphs.cpu_packing import fuse, pack
from kvdecode.weights.formats import INT8, PRECISIONS
from kvdecode.weights.quantise import convert

BLOCK_BYTES = {"fp32": 2048, "fp16": 1024, "bf16": 1024, "int8": 544, "int4": 288}


def element(block, format, column, k):
    if format == "fp32":
        return struct.unpack_from("<f", block, 4 * (16 * k + column))[0]
    if format == "fp16":
        return struct.unpack_from("<e", block, 2 * (16 * k + column))[0]
    if format == "bf16":
        at = 2 * (32 * (k // 2) + 2 * column + k % 2)
        return struct.unpack("<f", b"\0\0" + block[at : at + 2])[0]
    (scale,) = struct.unpack_from("<e", block, 2 * column)
    if format == "int8":
        return scale * (block[32 + 64 * (k // 4) + 4 * column + k % 4] - 128)
    byte = block[32 + 64 * (k % 16 // 4) + 4 * column + k % 4]
    return scale * ((byte & 15 if k < 16 else byte >> 4) - 8)


@pytest.mark.parametrize("format", BLOCK_BYTES)
@settings(derandomize=True, deadline=None, max_examples=15)
@given(outputs=st.integers(1, 40), inputs=st.integers(1, 100))
def test_every_value_is_where_the_layout_says(format, outputs, inputs):
    values = np.random.default_rng(0).normal(size=(outputs, inputs)).astype("f4")
    rows = convert(values, INT8 if format == "int8" else PRECISIONS[format])
    tiles, blocks, size = -(-outputs // 16), -(-inputs // 32), BLOCK_BYTES[format]
    expected = np.zeros((tiles * 16, blocks * 32))
    expected[:outputs, :inputs] = rows.values
    if rows.scales is not None:
        expected[:outputs] *= rows.scales.repeat(32, axis=1)

    data = pack(rows).tobytes()
    assert len(data) == tiles * blocks * size
    for (n, k), value in np.ndenumerate(expected):
        start = (n // 16 * blocks + k // 32) * size
        assert element(data[start : start + size], format, n % 16, k % 32) == value


def test_a_gated_tile_holds_eight_gate_columns_then_their_up_columns():
    gate = np.arange(1, 11)
    tiles = fuse([gate, -gate], gated=True).reshape(2, 16).tolist()
    assert tiles[0] == [1, 2, 3, 4, 5, 6, 7, 8, -1, -2, -3, -4, -5, -6, -7, -8]
    assert tiles[1] == [9, 10, 0, 0, 0, 0, 0, 0, -9, -10, 0, 0, 0, 0, 0, 0]
