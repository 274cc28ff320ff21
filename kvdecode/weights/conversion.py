"""Which format each matrix takes at a precision, and its conversion as it is read."""

from abc import ABC, abstractmethod

from kvdecode.errors import ModelError
from kvdecode.models.spec import EMBEDDING, HEAD, POSITIONS, Shape, Spec
from kvdecode.weights.quantise import convert
from kvdecode.weights.rows import FLOATS, Array, Rows

_NORMS = {
    **dict.fromkeys(("query", "key", "value"), "attention_norm"),
    **dict.fromkeys(("gate", "up"), "mlp_norm"),
    "head": "final_norm",
}


def format_at(precision: str, spec: Spec, name: str, stored: str, tied: bool) -> str:
    if precision in FLOATS:
        return precision
    if precision == "auto" or name == POSITIONS:
        return stored
    if spec.sensitive_head and (name == HEAD or (name == EMBEDDING and tied)):
        return "bf16" if stored == "bf16" else "fp16"
    return "int8" if name == EMBEDDING else precision


class Conversion(ABC):
    """The part of `Weights` that all sources of floats share."""

    spec: Spec
    _requested: str
    _tied: bool
    """The head has the embedding's values."""

    def format(self, name: str) -> str:
        return format_at(self._requested, self.spec, name, self._stored_format(name), self._tied)

    def rows(self, name: str, start: int, stop: int) -> Rows:
        try:
            return convert(self._read(name, start, stop), self.format(name), self._gains(name))
        except OverflowError:
            raise ModelError(
                f"{self._origin(name)} holds values too large for {self.format(name)}. "
                "Use precision auto."
            ) from None

    @abstractmethod
    def vector(self, name: str) -> Array: ...

    @abstractmethod
    def _read(self, name: str, start: int, stop: int) -> Array: ...

    @abstractmethod
    def _stored_format(self, name: str) -> str: ...

    @abstractmethod
    def _origin(self, name: str) -> str:
        """Where a tensor comes from, to start a sentence with."""

    def _held_shapes(self) -> dict[str, Shape]:
        shapes = self.spec.shapes()
        # An int4 head is tolerable, but its errors should not also enter as the model's input.
        if self._tied and self.format(HEAD) == self.format(EMBEDDING):
            del shapes[HEAD]
        return shapes

    def _gains(self, name: str) -> Array | None:
        """The weight of the norm before a matrix: with no text, the best guess at its inputs.

        GPT-2's layer norms are no guide: weighting by them makes its int4 worse.
        """
        *layer, module, _ = name.split(".")
        if module not in _NORMS or self.spec.norm != "rms" or self.format(name) != "int4":
            return None
        return self.vector(".".join([*layer, _NORMS[module], "weight"]))
