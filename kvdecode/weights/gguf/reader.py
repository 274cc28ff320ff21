"""A GGUF file's weights. They keep their values, unless another precision is asked for."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from kvdecode.errors import ModelError
from kvdecode.gguf_files.header import Header
from kvdecode.models.modules import Shape
from kvdecode.models.spec import Spec
from kvdecode.weights.conversion import Conversion
from kvdecode.weights.fingerprint import fingerprint
from kvdecode.weights.formats import Format
from kvdecode.weights.gguf.blocks import TYPES
from kvdecode.weights.gguf.layout import place_tensors
from kvdecode.weights.interface import finite
from kvdecode.weights.rows import Array, Rows
from kvdecode.weights.tensor_files import Tensor

_NAN_EXPONENT = 255


class GgufWeights(Conversion):
    """Implements `Weights`. Every name, shape and type is checked before any work starts."""

    def __init__(self, header: Header, spec: Spec, precision: str, *, rotates: bool = True) -> None:
        self.spec, self._tied, self._rotates = spec, spec.tied, rotates
        architecture = header.metadata["general.architecture"]
        self._settings = {
            key: value
            for key, value in header.metadata.items()
            if key == "general.architecture" or key.startswith(f"{architecture}.")
        }
        self._stored = {
            name: Tensor(name, each.path, each.type, each.shape, each.offset, each.size)
            for name, each in header.tensors.items()
        }
        blocks = header.metadata[f"{architecture}.block_count"]
        self._placed = place_tensors(spec, architecture, self._stored, blocks)
        for placed in self._placed.values():
            if placed.tensor.dtype not in TYPES:
                raise ModelError(
                    f"{placed.tensor} has type {placed.tensor.dtype}, which is not supported. Use "
                    f"a file such as Q4_K_M or Q8_0, with only these types: {', '.join(TYPES)}."
                )
        self._choose(precision)
        self.shapes: Mapping[str, Shape] = self._held_shapes()

    def fingerprint(self) -> str:
        return fingerprint(self._settings, self._stored)

    def vector(self, name: str) -> Array:
        tensor, places = self._placed[name].tensor, self._placed[name].places
        values = _read(tensor, np.arange(_height(tensor))).floats()
        values = values.reshape(self._placed[name].experts, -1)[:, places].ravel()
        if not name.endswith("decay_log.weight"):
            return values
        if values.max() > 0:
            raise ModelError(f"{tensor} must be negative. Convert the model again.")
        return np.log(np.maximum(-values, np.finfo(np.float32).tiny))

    def _stored_rows(self, name: str, start: int, stop: int) -> Rows:
        placed = self._placed[name]
        expert, within = np.divmod(np.arange(start, stop), len(placed.places))
        first = expert * (_height(placed.tensor) // placed.experts)
        rows = _read(placed.tensor, first + placed.places[within])
        if placed.order is None:
            return rows
        if rows.format.is_float:
            return replace(rows, values=rows.values.take(np.argsort(placed.order), axis=1))
        return replace(rows, format=self._stored_format(name), order=placed.order)

    def _stored_format(self, name: str) -> Format:
        placed = self._placed[name]
        format = TYPES[placed.tensor.dtype].format
        return format if placed.order is None or format.is_float else replace(format, ordered=True)

    def _origin(self, name: str) -> str:
        return str(self._placed[name].tensor)


def _height(tensor: Tensor) -> int:
    return math.prod(tensor.shape[:-1])


def _read(tensor: Tensor, rows: Array) -> Rows:
    """Rows in any order, with one read for each stretch of the file that they fill."""
    height, ascending = _height(tensor), np.sort(rows)
    as_bytes = replace(tensor, dtype="U8", shape=(height, tensor.size // height))
    stretches = np.split(ascending, np.flatnonzero(np.diff(ascending) > 1) + 1)
    parts = [as_bytes.read(int(each[0]), int(each[-1]) + 1) for each in stretches]
    stored = np.concatenate(parts) if parts[1:] else parts[0]
    if not np.array_equal(rows, ascending):
        stored = stored[np.searchsorted(ascending, rows)]
    result = TYPES[tensor.dtype].rows(stored)
    for field in [result.values] if result.format.is_float else result.fields().values():
        if field.itemsize > 1:
            finite(field, tensor)
        elif result.format.grid == "fp4" and field.max() == _NAN_EXPONENT:
            raise ModelError(f"{tensor} holds NaN. Use a file that is not damaged.")
    return result
