"""How a built folder holds a matrix that keeps the format in which it was quantised elsewhere."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from kvdecode.errors import ModelError
from kvdecode.models.modules import Shape
from kvdecode.weights.formats import BLOCK, FOREIGN, RUN, Format
from kvdecode.weights.interface import finite
from kvdecode.weights.rows import Array, Rows, bit_planes, from_bit_planes, padded, unsigned
from kvdecode.weights.tensor_files import Tensor


def is_known(format: Format) -> bool:
    plain = replace(format, passes=1, ordered=False)
    return plain in FOREIGN and format.passes in (1, 1 + format.is_integer)


def entries(name: str, shape: Shape, format: Format) -> dict[str, tuple[str, Shape]]:
    """The dtypes and shapes of its tensors."""
    outputs, inputs = shape
    groups, runs = ((outputs, math.ceil(inputs / size)) for size in (format.group, RUN))
    scale = "U8" if format.grid == "fp4" else {8: "I8", 16: "F16", 32: "F32"}[format.scale_bits]
    fields = {
        "weight": ("U8", (outputs, math.ceil(inputs / BLOCK) * BLOCK * format.bits // 8)),
        "scales": (scale, groups),
        "zeros": format.zero_point and ("I8", groups),
        "minimums": format.minimum and (scale, groups),
        "run_scales": format.runs and ("F16", runs),
        "run_minimums": format.runs and format.minimum and ("F16", runs),
        "order": format.ordered and ("I32", (inputs,)),
    }
    return {_named(name, field): it for field, it in fields.items() if isinstance(it, tuple)}


def arrays(name: str, rows: Rows, is_first: bool) -> dict[str, Array]:
    """What these rows add to each tensor."""
    whole, bits = replace(rows, values=padded(rows.values, 1, BLOCK)), rows.format.bits
    values = whole.values.view(np.uint8) if bits == 8 else bit_planes(unsigned(whole), bits)
    fields = {"weight": values} | rows.fields()
    if is_first and rows.order is not None:
        fields["order"] = rows.order
    return {_named(name, field): array for field, array in fields.items()}


def read(
    stored: Mapping[str, Tensor], name: str, shape: Shape, format: Format, start: int, stop: int
) -> Rows:
    fields = {}
    for each in entries(name, shape, format):
        field, tensor = each.rpartition(".")[2], stored[each]
        array = tensor.read(0, shape[1]) if field == "order" else tensor.read(start, stop)
        fields[field] = finite(array, tensor) if array.dtype.kind == "f" else array
    if format.ordered and not np.array_equal(np.sort(fields["order"]), range(shape[1])):
        raise ModelError(f"{stored[name]} has a damaged order of inputs. Build a new folder.")
    values = fields.pop("weight")
    if format.bits < 8:
        values = from_bit_planes(values, format.bits).view(np.int8) - format.offset
    return Rows(format, values.view(format.dtype)[:, : shape[1]], **fields)


def _named(name: str, field: str) -> str:
    return f"{name.removesuffix('.weight')}.{field}"
