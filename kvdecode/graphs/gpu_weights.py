"""Tensors as ONNX Runtime's GPU kernels read them, written a slab at a time.

A matrix stays [outputs, inputs], so fused modules simply follow one another. A quantised one is
unsigned around the default zero point, with whole blocks of inputs, and then its scales
and any minimums.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from kvdecode.errors import ModelError
from kvdecode.graphs.gpu_formats import common_format, lowered
from kvdecode.graphs.writer import GraphWriter
from kvdecode.models.modules import Linear, Shape
from kvdecode.models.rotary import Rotary
from kvdecode.models.spec import EMBEDDING, HEAD
from kvdecode.weights.formats import BLOCK, FP32, INT4, Format
from kvdecode.weights.interface import input_order
from kvdecode.weights.quantise import convert
from kvdecode.weights.rows import Array, Rows, combined, slabs, two_per_byte

_LARGEST_PAGE = 256
_TABLE_VALUES = 1 << 29


@dataclass(frozen=True)
class Matrix:
    """One that is yet to be written."""

    name: str
    shape: Shape
    """Its last axis is the inputs."""
    format: Format
    slabs: Iterator[tuple[str, Rows]]
    """Each with the name of the tensor that it comes from."""
    order: Array | None = None

    @property
    def is_quantised(self) -> bool:
        return self.format.is_integer

    @property
    def tensors(self) -> list[str]:
        """Its values, and if it is quantised its scales."""
        return (
            [f"{self.name}.integers", f"{self.name}.scales"] if self.is_quantised else [self.name]
        )

    @property
    def minimums(self) -> str:
        """[outputs, groups] of floats, which meet the mean of each group of inputs."""
        return f"{self.name}.minimums"


def stacked(graph: GraphWriter, parts: Sequence[str], format: Format | None = None) -> Matrix:
    """One after another."""
    format = format or common_format(graph.weights, parts)
    shapes = [graph.weights.shapes[part] for part in parts]
    pieces = (
        (part, _rows(graph, part, format, *span))
        for part, shape in zip(parts, shapes, strict=True)
        for span in slabs(*shape)
    )
    shape = sum(rows for rows, _ in shapes), shapes[0][1]
    order = input_order(graph.weights, parts[0]) if format.ordered else None
    return Matrix("+".join(parts), shape, format, pieces, order)


def interleaved(graph: GraphWriter, gate: Linear, up: Linear) -> Matrix:
    """[experts, outputs, inputs], where the outputs are the gate's and the other's in turn."""
    parts, (rows, inputs) = [gate.weight, up.weight], gate.shape
    matrix = stacked(graph, parts)

    def slab(start: int, stop: int) -> Rows:
        both = [_rows(graph, part, matrix.format, start, stop) for part in parts]
        return combined(both, lambda arrays: np.hstack(arrays).reshape(2 * (stop - start), -1))

    pieces = ((matrix.name, slab(*span)) for span in slabs(rows, inputs))
    return replace(matrix, shape=(gate.experts, 2 * rows // gate.experts, inputs), slabs=pieces)


def side_by_side(graph: GraphWriter, module: Linear) -> Matrix:
    """The experts' inputs follow one another, so one product adds up their results. If they are
    quantised, each has whole blocks.
    """
    matrix, count = stacked(graph, [module.weight]), module.experts
    outputs, multiple = module.shape[0] // count, BLOCK if matrix.is_quantised else 1
    inputs = count * (module.shape[1] + -module.shape[1] % multiple)

    def slab(start: int, stop: int) -> Rows:
        firsts = range(0, module.shape[0], outputs)
        each = [
            _rows(graph, module.weight, matrix.format, first + start, first + stop)
            for first in firsts
        ]
        return combined(each, np.hstack)

    pieces = ((module.weight, slab(*span)) for span in slabs(outputs, inputs, 64))
    return replace(matrix, shape=(outputs, inputs), slabs=pieces)


def narrowed(values: Array, dtype: Format, name: str) -> Array:
    try:
        return convert(values, dtype).values
    except OverflowError:
        raise ModelError(
            f"The model's {name} holds values too large for {dtype}. "
            "Use device cpu, or precision bf16 on CUDA."
        ) from None


def add_floats(graph: GraphWriter, matrix: Matrix, dtype: Format) -> int:
    """Returns its bytes."""
    start = end = graph.next_offset()
    for part, rows in matrix.slabs:
        end = graph.put(end, narrowed(rows.values, dtype, part))
    return graph.external(matrix.name, dtype.dtype, matrix.shape, start)


def add_table(graph: GraphWriter, table: str, dtype: Format) -> list[str]:
    """Store it as floats, in strips of columns if it is too large for Gather to index. They are
    equal, or CUDA's Concat would upload a table in a captured step.
    """
    matrix = stacked(graph, [table], FP32)
    rows, width = matrix.shape
    is_head = table == EMBEDDING and HEAD not in graph.weights.shapes
    if is_head or rows * width <= _TABLE_VALUES:
        add_floats(graph, matrix, dtype)
        return [table]
    step = next(n for n in range(max(_TABLE_VALUES // rows, 1), 0, -1) if width % n == 0)
    first = graph.next_offset()
    room = graph.next_offset(rows * step * dtype.dtype.itemsize) - first
    strips = {f"{table}.{start}": start for start in range(0, width, step)}
    ends = {name: first + i * room for i, name in enumerate(strips)}
    for name in strips:
        graph.external(name, dtype.dtype, [rows, step], ends[name])
    for _, slab in matrix.slabs:
        values = narrowed(slab.floats(), dtype, table)
        for name, start in strips.items():
            ends[name] = graph.put(ends[name], values[:, start : start + step])
    return [*strips]


def add_quantised(graph: GraphWriter, matrix: Matrix, shape: Shape, dtype: Format) -> int:
    """Store its `tensors`, the first as bytes of that shape. Returns their size."""
    (values, scales), (*outputs, inputs) = matrix.tensors, matrix.shape
    values_at = graph.next_offset()
    size = graph.external(values, np.dtype(np.uint8), shape, values_at)
    groups = [*outputs, (inputs + -inputs % BLOCK) // matrix.format.group]
    scales_at = graph.next_offset(size)
    scale_bytes = graph.external(scales, dtype.dtype, groups, scales_at)
    minimums_at = scales_at + graph.next_offset(scale_bytes) - values_at
    if matrix.format.minimum:
        size += graph.external(matrix.minimums, dtype.dtype, groups, minimums_at)
    for part, rows in matrix.slabs:
        assert rows.scales is not None
        if matrix.format.bits == 4:
            unsigned = two_per_byte(replace(rows, format=INT4))
        else:
            unsigned = rows.values.view(np.uint8) ^ 0x80
        values_at = graph.put(values_at, unsigned)
        scales_at = graph.put(scales_at, narrowed(rows.scales, dtype, part))
        if rows.minimums is not None:
            sums = rows.minimums * np.float32(matrix.format.group)
            minimums_at = graph.put(minimums_at, narrowed(sums, dtype, part))
    return size + scale_bytes


def position_runs(graph: GraphWriter, rotary: Rotary | None) -> list[int]:
    """A table by position id has so many rows for each set of frequencies, and whole pages."""
    length, starts = graph.weights.spec.max_length, [*rotary.tables()] if rotary else [0]
    return [*np.diff(starts).tolist(), length + -length % _LARGEST_PAGE]


def add_rotary(graph: GraphWriter, name: str, rotary: Rotary, dtype: Format) -> list[str]:
    """Store cosines and sines by position id, and return the two tables' names."""
    graph.rotaries.append(rotary)
    runs = list(zip(position_runs(graph, rotary), rotary.tables().values(), strict=True))
    tables = {f"{name}.cos": np.cos, f"{name}.sin": np.sin}
    for table, wave in tables.items():
        end = graph.next_offset()
        graph.external(table, dtype.dtype, [sum(rows for rows, _ in runs), rotary.pairs], end)
        for rows, frequencies in runs:
            for start, stop in slabs(rows, rotary.pairs):
                steps = np.arange(start, stop, dtype=np.float32)
                values = wave(np.outer(steps, np.array(frequencies, np.float32)))
                end = graph.put(end, narrowed(values * rotary.scale, dtype, table))
    return list(tables)


def _rows(graph: GraphWriter, part: str, format: Format, start: int, stop: int) -> Rows:
    rows = graph.weights.rows(part, start, stop)
    graph.advance(rows.values.size)
    return lowered(rows, format)
