"""Which format each matrix takes at a precision, and its conversion as it is read."""

import math
from abc import ABC, abstractmethod
from collections import Counter
from dataclasses import replace
from functools import cached_property

from kvdecode.errors import ModelError
from kvdecode.models.modules import Linear, LookupTable, Norm, Shape
from kvdecode.models.spec import EMBEDDING, HEAD, POSITIONS, Spec
from kvdecode.weights.formats import (
    BF16,
    FP16,
    FP32,
    HELD_BITS,
    INT4,
    INT6,
    INT8,
    MXFP4,
    PRECISIONS,
    ROTATED_INT8,
    Format,
)
from kvdecode.weights.quantise import convert
from kvdecode.weights.rows import Array, Rows


def format_at(precision: str, spec: Spec, name: str, stored: Format, tied: bool) -> Format:
    """At `auto`, a matrix keeps its values."""
    wanted, module = PRECISIONS.get(precision, stored), spec.modules[name]
    quantises = precision != "auto" and wanted.is_integer
    storage = module.storage if isinstance(module, Linear) and name == module.weight else "any"
    if storage == "mxfp4":  # Where floats were asked for, its inputs keep 15 bits.
        return replace(MXFP4, passes=1 if quantises else 2)
    is_sensitive = spec.sensitive_head and (name == HEAD or (name == EMBEDDING and tied))
    if wanted.is_float:
        return wanted
    if name == POSITIONS or storage == "floats":
        return stored if stored.is_float else FP32
    if not quantises:
        return replace(stored, passes=2) if is_sensitive and stored.is_integer else stored
    if is_sensitive:
        return BF16 if stored == BF16 else FP16
    if isinstance(module, LookupTable) or name == HEAD:
        wanted = INT6 if wanted == INT4 else ROTATED_INT8
    elif storage == "finer" and wanted == INT6:
        wanted = ROTATED_INT8
    return for_width(wanted, module.shape[-1])


def for_width(format: Format, inputs: int) -> Format:
    """Only whole blocks are rotated."""
    return INT8 if format.rotated and inputs % format.group else format


def unrotated(format: Format) -> Format:
    """What takes a format's place on a GPU, whose kernels do not rotate their inputs."""
    return INT8 if format.rotated else format


class Conversion(ABC):
    """The part of `Weights` that all readers share."""

    spec: Spec
    precision: str
    _requested: str
    _tied: bool
    """The head has the embedding's values."""
    _rotates: bool
    _searches = True

    def format(self, name: str) -> Format:
        format = format_at(self._requested, self.spec, name, self._stored_format(name), self._tied)
        return format if self._rotates else unrotated(format)

    def rows(self, name: str, start: int, stop: int) -> Rows:
        stored, format = self._stored_rows(name, start, stop), self.format(name)
        if replace(stored.format, passes=format.passes) == format:
            return replace(stored, format=format)
        try:
            values = stored.values if stored.format.is_float else stored.floats()
            return convert(values, format, self._gains(name), searches=self._searches)
        except OverflowError:
            raise ModelError(
                f"{self._origin(name)} holds values too large for {self.format(name)}. "
                "Use precision auto."
            ) from None

    @abstractmethod
    def vector(self, name: str) -> Array: ...

    @abstractmethod
    def _stored_rows(self, name: str, start: int, stop: int) -> Rows:
        """In the stored format, and checked to be finite."""

    @abstractmethod
    def _stored_format(self, name: str) -> Format: ...

    @abstractmethod
    def _origin(self, name: str) -> str:
        """Where a tensor comes from, to start a sentence with."""

    def _choose(self, precision: str) -> None:
        """Set the precision. A quantised file that is asked for at its own keeps its values."""
        floats, others = Counter[str](), Counter[str]()
        for name, shape in self.spec.shapes().items():
            format, module = self._stored_format(name), self.spec.modules[name]
            if not (isinstance(module, Linear) and module.storage == "mxfp4" and shape[1:]):
                label = str(format) if str(format) in HELD_BITS else "int4"
                (floats if format.is_float else others)[label] += math.prod(shape)
        [(own, _)] = (others or floats).most_common(1)
        self._requested = "auto" if others and precision == own else precision
        self.precision = own if precision == "auto" else precision

    def _held_shapes(self) -> dict[str, Shape]:
        shapes = self.spec.shapes()
        if self._tied and self.format(HEAD) == self.format(EMBEDDING):
            del shapes[HEAD]
        return shapes

    def _gains(self, name: str) -> Array | None:
        """The weight of the norm before a matrix: with no text, the best guess at its inputs.

        GPT-2's layer norms are no guide: weighting by them makes its int4 worse.
        """
        norm = self._norm_before.get(name)
        if norm is None or norm.kind != "rms" or self.format(name) != INT4:
            return None
        return self.vector(norm.weight)

    @cached_property
    def _norm_before(self) -> dict[str, Norm]:
        return {m.weight: norm for norm, modules in self.spec.projections() for m in modules}
