"""Tensors as ONNX Runtime's GPU kernels read them, written a slab at a time.

A matrix stays [outputs, inputs], so fused modules simply follow one another. A quantised one is
MatMulNBits' unsigned [outputs, blocks, bytes] around the default zero point, and its scales.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from kvdecode.errors import ModelError
from kvdecode.graphs.writer import GraphWriter
from kvdecode.models.spec import Layer
from kvdecode.weights.quantise import convert, expand
from kvdecode.weights.rows import BLOCK, FLOATS, Array, Rows, padded, slabs, two_per_byte

BITS = {"int8": 8, "int4": 4}
_LARGEST_PAGE = 256


def _narrowed(values: Array, dtype: str, name: str) -> Array:
    try:
        return convert(values, dtype).values
    except OverflowError:
        raise ModelError(
            f"The model's {name} holds values too large for {dtype}. "
            "Use device cpu, or precision bf16 on CUDA."
        ) from None


def add_vector(graph: GraphWriter, name: str, values: Array, dtype: str) -> str:
    return graph.constant(name, _narrowed(values, dtype, name))


def add_floats(graph: GraphWriter, name: str, parts: Sequence[str], dtype: str) -> int:
    """Store the parts as one matrix of floats, whatever their format. Returns its bytes."""
    shape = _fused_shape(graph, parts)
    start = end = graph.next_offset()
    for part, rows in _slabs(graph, parts):
        values = rows.values if rows.scales is None else expand(rows)
        end = graph.put(end, _narrowed(values, dtype, part))
    return graph.external(name, FLOATS[dtype], shape, start)


def add_quantised(
    graph: GraphWriter, name: str, parts: Sequence[str], bits: int, dtype: str
) -> int:
    """Store the parts as `name` and `name.scales`. Returns their bytes."""
    outputs, inputs = _fused_shape(graph, parts)
    blocks, block_bytes = -(-inputs // BLOCK), BLOCK * bits // 8
    values_at = graph.next_offset()
    size = graph.external(name, np.dtype(np.uint8), [outputs, blocks, block_bytes], values_at)
    scales_at = graph.next_offset(size)
    size += graph.external(f"{name}.scales", FLOATS[dtype], [outputs, blocks], scales_at)
    for part, rows in _slabs(graph, parts):
        assert rows.scales is not None
        values = padded(rows.values, 1, BLOCK)
        unsigned = two_per_byte(values) if bits == 4 else values.view(np.uint8) ^ 0x80
        values_at = graph.put(values_at, unsigned)
        scales_at = graph.put(scales_at, _narrowed(rows.scales, dtype, part))
    return size


def add_rotary(graph: GraphWriter, name: str, layer: Layer, dtype: str) -> list[str]:
    """Store cosines and sines for whole pages of positions, and return the two tables' names.

    `Spec.short_length` says how LongRoPE's two kinds of rows follow one another.
    """
    assert layer.rotary is not None
    spec, width = graph.weights.spec, len(layer.rotary)
    positions = spec.max_length + -spec.max_length % _LARGEST_PAGE
    runs = [(positions, layer.long_rotary or layer.rotary)]
    if spec.short_length is not None:
        runs.insert(0, (spec.short_length, layer.rotary))
    tables = {f"{name}.cos": np.cos, f"{name}.sin": np.sin}
    for table, wave in tables.items():
        end = graph.next_offset()
        graph.external(table, FLOATS[dtype], [sum(rows for rows, _ in runs), width], end)
        for rows, frequencies in runs:
            for start, stop in slabs(rows, width):
                steps = np.arange(start, stop, dtype=np.float32)
                values = wave(np.outer(steps, np.array(frequencies, np.float32)))
                end = graph.put(end, _narrowed(values * layer.rotary_scale, dtype, table))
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
