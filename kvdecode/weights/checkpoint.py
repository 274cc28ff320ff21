"""A transformers checkpoint, converted to a precision as it is read."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from kvdecode.errors import ModelError
from kvdecode.models import Architecture
from kvdecode.models.modules import Shape
from kvdecode.models.spec import EMBEDDING, HEAD
from kvdecode.weights.conversion import Conversion
from kvdecode.weights.fingerprint import fingerprint
from kvdecode.weights.formats import FP16, FP32, MXFP4, Format
from kvdecode.weights.interface import finite
from kvdecode.weights.quantised_formats import quantised_formats
from kvdecode.weights.rows import Array, Rows, nibbles_of, slabs
from kvdecode.weights.stored_tensors import find_tensors
from kvdecode.weights.tensor_files import FLOAT_CODES, Tensor, open_checkpoint


class Checkpoint(Conversion):
    """Implements `Weights`. Every name, shape and type is checked before any work starts."""

    def __init__(
        self,
        folder: Path,
        config: Mapping[str, Any],
        architecture: Architecture,
        precision: str,
        *,
        rotates: bool = True,
    ) -> None:
        self.spec = architecture.spec
        self._config = config
        self._stored = open_checkpoint(folder)
        self._tensors = find_tensors(self._stored, architecture, str(folder))
        self._rotates = rotates
        self._quantised = quantised_formats(self._tensors, FP32 if precision == "fp32" else FP16)

        self._tied = self.spec.tied and self._head_is_embedding()
        self._choose(precision)
        self.shapes: Mapping[str, Shape] = self._held_shapes()

    def fingerprint(self) -> str:
        return fingerprint(self._config, self._stored)

    def _stored_rows(self, name: str, start: int, stop: int) -> Rows:
        format, found = self._stored_format(name), self._tensors[name]
        if name in self._quantised and not format.is_float:
            return found.quantised_rows(start, stop, format)
        if format.is_float:
            with np.errstate(over="ignore"):
                values = found.read(start, stop).astype(format.dtype, copy=False)
            return Rows(format, finite(values, found))
        exponents = self._tensors[f"{name}_scales"].read(start, stop)
        if exponents.max() == 255:
            raise ModelError(f"{found} holds NaN. Use a checkpoint that is not damaged.")
        return Rows(
            format, nibbles_of(found.read(start, stop).reshape(stop - start, -1)), exponents
        )

    def vector(self, name: str) -> Array:
        values = self._read(name, 0, self.shapes[name][0]).astype(np.float32)
        return values + 1 if self._tensors[name].at.less_one else values

    def _stored_format(self, name: str) -> Format:
        first = self._tensors[name].pieces[0]
        if isinstance(first, Tensor) and name not in self._quantised:
            return FLOAT_CODES.get(first.dtype, MXFP4)
        return self._quantised[name]

    def _origin(self, name: str) -> str:
        return str(self._tensors[name])

    def _read(self, name: str, start: int, stop: int) -> Array:
        return finite(self._tensors[name].read(start, stop), self._tensors[name])

    def _head_is_embedding(self) -> bool:
        """A stored head that differs is used whatever the config says, as in transformers 5."""
        return self._tensors[HEAD].pieces == self._tensors[EMBEDDING].pieces or all(
            np.array_equal(self._read(HEAD, *rows), self._read(EMBEDDING, *rows))
            for rows in slabs(self.spec.vocab_size, self.spec.width)
        )
