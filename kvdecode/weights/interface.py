"""A model's values by canonical name, whatever they are read from or will be packed for."""

from collections.abc import Mapping
from typing import Protocol

from kvdecode.errors import ModelError
from kvdecode.models.modules import Shape
from kvdecode.models.spec import Spec
from kvdecode.weights.formats import Format
from kvdecode.weights.rows import Array, Rows, all_finite


class Weights(Protocol):
    spec: Spec
    precision: str
    """Never `auto`."""
    shapes: Mapping[str, Shape]
    """The tensors held. There is no head when the embedding serves as it."""

    def fingerprint(self) -> str: ...

    def format(self, name: str) -> Format: ...

    def rows(self, name: str, start: int, stop: int) -> Rows:
        """Part of a matrix, in its format."""

    def vector(self, name: str) -> Array:
        """A bias or a norm's weight, in float32."""


def input_order(weights: Weights, name: str) -> Array | None:
    """A matrix's `Rows.order`. Nothing is read unless its format has one."""
    return weights.rows(name, 0, 1).order if weights.format(name).ordered else None


def finite(values: Array, origin: object) -> Array:
    if not all_finite(values):
        raise ModelError(f"{origin} holds NaN or infinity. Use a checkpoint that is not damaged.")
    return values
