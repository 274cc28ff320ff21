"""Any weights in the few formats that a GPU's kernels take, with the same values.

Those are floats, and signed integers of 4 or 8 bits in groups of 16 or 32. What a zero point or a
minimum adds to a group is left to a second, small product: see `Rows.minimums`.
"""

from collections.abc import Sequence

import numpy as np

from kvdecode.weights.formats import BLOCK, FP32, TABLES, Format
from kvdecode.weights.interface import Weights, input_order
from kvdecode.weights.rows import Rows, padded


def common_format(weights: Weights, names: Sequence[str]) -> Format:
    """The smallest that holds all of these matrices."""
    formats = [weights.format(name) for name in names]
    ordered = any(format.ordered for format in formats)
    if ordered:
        first, *others = (input_order(weights, name) for name in names)
        is_stack = getattr(weights.spec.modules[names[0]], "experts", 1) > 1
        if is_stack or first is None or any(it is None or (it != first).any() for it in others):
            return FP32
    minimum = any(format.minimum or format.zero_point for format in formats)
    # A minimum would also count for the inputs that fill up a block.
    if not all(f.is_integer for f in formats) or (minimum and weights.shapes[names[0]][1] % BLOCK):
        return FP32
    return Format(
        "integer",
        4 if all(format.grid == "integer" and format.bits <= 4 for format in formats) else 8,
        min(format.group for format in formats),
        16,
        minimum=minimum,
        ordered=ordered,
    )


def lowered(rows: Rows, format: Format) -> Rows:
    """In that common format. Integers have a sign even with minimums, and fill whole blocks."""
    own = rows.format
    if format.is_float:
        return rows if own.is_float else Rows(FP32, rows.floats())
    values, (scales, minimums) = rows.values, rows.group_floats()
    assert scales is not None
    scales = scales.astype(np.float32)
    added = np.zeros_like(scales) if minimums is None else minimums.astype(np.float32)
    if own.grid in TABLES:
        factor = 2 if own.grid == "fp4" else 1  # Twice each of its values is an integer.
        values, scales = (factor * TABLES[own.grid]).astype(np.int8)[values], scales / factor
    elif own.minimum:  # Around zero, the two products cancel least.
        values, added = values - 2 ** (own.bits - 1), added + 2 ** (own.bits - 1) * scales
    elif rows.zeros is not None:
        added = -scales * rows.zeros
    scales, added = (
        padded(field.repeat(own.group // format.group, axis=1), 1, BLOCK // format.group)
        for field in (scales, added)
    )
    offsets = added if format.minimum else None
    return Rows(format, padded(values, 1, BLOCK), scales, minimums=offsets, order=rows.order)
