"""Tensors as ONNX Runtime's GPU kernels read them, written a slab at a time.

A matrix stays [outputs, inputs], so fused modules simply follow one another. A quantised one is
MatMulNBits' unsigned [outputs, blocks, bytes] around the default zero point, and its scales.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from kvdecode.errors import ModelError
from kvdecode.graphs.writer import GraphWriter
from kvdecode.models.rotary import Rotary
from kvdecode.weights.formats import BLOCK, Format
from kvdecode.weights.quantise import convert
from kvdecode.weights.rows import Array, Rows, padded, slabs, two_per_byte

_LARGEST_PAGE = 256


def _narrowed(values: Array, dtype: Format, name: str) -> Array:
    try:
        return convert(values, dtype).values
    except OverflowError:
        raise ModelError(
            f"The model's {name} holds values too large for {dtype}. "
            "Use device cpu, or precision bf16 on CUDA."
        ) from None


def add_vector(graph: GraphWriter, name: str, values: Array, dtype: Format) -> str:
    return graph.constant(name, _narrowed(values, dtype, name))


def add_floats(graph: GraphWriter, name: str, parts: Sequence[str], dtype: Format) -> int:
    """Store the parts as one matrix of floats, whatever their format. Returns its bytes."""
    shape = _fused_shape(graph, parts)
    start = end = graph.next_offset()
    for part, rows in _slabs(graph, parts):
        values = rows.values if rows.scales is None else rows.floats()
        end = graph.put(end, _narrowed(values, dtype, part))
    return graph.external(name, dtype.dtype, shape, start)


def add_quantised(
    graph: GraphWriter, name: str, parts: Sequence[str], format: Format, dtype: Format
) -> int:
    """Store the parts as `name` and `name.scales`. Returns their bytes."""
    outputs, inputs = _fused_shape(graph, parts)
    blocks, block_bytes = -(-inputs // BLOCK), BLOCK * format.bits // 8
    values_at = graph.next_offset()
    size = graph.external(name, np.dtype(np.uint8), [outputs, blocks, block_bytes], values_at)
    scales_at = graph.next_offset(size)
    size += graph.external(f"{name}.scales", dtype.dtype, [outputs, blocks], scales_at)
    for part, rows in _slabs(graph, parts):
        assert rows.scales is not None
        if format.bits == 4:
            unsigned = two_per_byte(rows, BLOCK)
        else:
            unsigned = padded(rows.values, 1, BLOCK).view(np.uint8) ^ 0x80
        values_at = graph.put(values_at, unsigned)
        scales_at = graph.put(scales_at, _narrowed(rows.scales, dtype, part))
    return size


def add_rotary(graph: GraphWriter, name: str, rotary: Rotary, dtype: Format) -> list[str]:
    """Store cosines and sines by position id, for whole pages, and return the two tables' names."""
    graph.rotaries.append(rotary)
    length, width, starts = graph.weights.spec.max_length, rotary.pairs, rotary.tables()
    counts = [*np.diff([*starts]).tolist(), length + -length % _LARGEST_PAGE]
    runs = list(zip(counts, starts.values(), strict=True))
    tables = {f"{name}.cos": np.cos, f"{name}.sin": np.sin}
    for table, wave in tables.items():
        end = graph.next_offset()
        graph.external(table, dtype.dtype, [sum(rows for rows, _ in runs), width], end)
        for rows, frequencies in runs:
            for start, stop in slabs(rows, width):
                steps = np.arange(start, stop, dtype=np.float32)
                values = wave(np.outer(steps, np.array(frequencies, np.float32)))
                end = graph.put(end, _narrowed(values * rotary.scale, dtype, table))
    return list(tables)


def _fused_shape(graph: GraphWriter, parts: Sequence[str]) -> tuple[int, int]:
    shapes = graph.weights.shapes
    return sum(shapes[part][0] for part in parts), shapes[parts[0]][1]


def _slabs(graph: GraphWriter, parts: Sequence[str]) -> Iterator[tuple[str, Rows]]:
    for part in parts:
        for start, stop in slabs(*graph.weights.shapes[part]):
            rows = graph.weights.rows(part, start, stop)
            yield part, rows
            graph.advance(rows.values.size)
