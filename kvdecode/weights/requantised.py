"""Weights that are held as floats, converted to int4 as they are read, without a search."""

from collections.abc import Mapping

from kvdecode.models.modules import Shape
from kvdecode.models.spec import EMBEDDING, HEAD
from kvdecode.weights.conversion import Conversion
from kvdecode.weights.formats import Format
from kvdecode.weights.interface import Weights
from kvdecode.weights.rows import Array, Rows


class Requantised(Conversion):
    """Implements `Weights`."""

    _searches = False

    def __init__(self, floats: Weights) -> None:
        self.spec, self._floats = floats.spec, floats
        self.precision = self._requested = "int4"
        self._tied, self._rotates = HEAD not in floats.shapes, True
        self.shapes: Mapping[str, Shape] = self._held_shapes()

    def fingerprint(self) -> str:
        return self._floats.fingerprint()

    def vector(self, name: str) -> Array:
        return self._floats.vector(name)

    def _stored_rows(self, name: str, start: int, stop: int) -> Rows:
        return self._floats.rows(self._origin(name), start, stop)

    def _stored_format(self, name: str) -> Format:
        return self._floats.format(self._origin(name))

    def _origin(self, name: str) -> str:
        return EMBEDDING if name == HEAD and self._tied else name
