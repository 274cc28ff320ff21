"""The pieces that hold a model's tensors and its state, each under its canonical name."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

Shape: TypeAlias = tuple[int, ...]
NormKind: TypeAlias = Literal["rms", "layer"]
Storage: TypeAlias = Literal["any", "finer", "floats", "mxfp4"]
"""A matrix follows the precision, repays more bits than the others, is too sensitive to quantise,
or keeps its checkpoint's MXFP4.
"""


@dataclass(frozen=True)
class Module:
    name: str
    shape: Shape
    """Of its weight. A matrix is [outputs, inputs]."""
    has_bias: bool = False

    @property
    def weight(self) -> str:
        return f"{self.name}.weight"

    @property
    def bias(self) -> str:
        return f"{self.name}.bias"

    def shapes(self) -> dict[str, Shape]:
        return {self.weight: self.shape} | ({self.bias: self.shape[:1]} if self.has_bias else {})


@dataclass(frozen=True)
class Linear(Module):
    useful_bias: tuple[bool, ...] = (True,)
    """Repeated over the outputs. Where it is False, the bias changes no result of the model."""
    storage: Storage = "any"
    experts: int = 1
    """Its rows are the matrices of so many experts, one after another."""


@dataclass(frozen=True)
class LookupTable(Module):
    """A matrix whose rows are looked up."""


@dataclass(frozen=True, kw_only=True)
class Taps(Module):
    """Of a causal convolution that keeps its channels apart. Its weight is [channels][taps] as one
    vector, and the last tap is the current token's.
    """

    channels: int

    @property
    def taps(self) -> int:
        return self.shape[0] // self.channels

    @property
    def state(self) -> "Slot":
        """The latest inputs."""
        return Slot(self.name, (self.taps - 1, self.channels))

    def shapes(self) -> dict[str, Shape]:
        return {self.weight: self.shape} | ({self.bias: (self.channels,)} if self.has_bias else {})


@dataclass(frozen=True, kw_only=True)
class Norm(Module):
    """It multiplies by its weight as it is: Gemma's 1 is already added."""

    kind: NormKind
    epsilon: float
    group: int | None = None
    """If given, each run of so many values is normalised apart, and the weight repeats."""


@dataclass(frozen=True)
class Paged:
    """State that grows a page at a time: a key and a value for each token and head."""

    name: str
    heads: int
    head_size: int
    window: int | None
    """A query sees only so many tokens, its own included."""


@dataclass(frozen=True)
class Slot:
    """State that never grows. It starts as zeros."""

    name: str
    shape: Shape


@dataclass(frozen=True)
class Place:
    """Where in a model a part is, which gives its modules their names and their width."""

    index: int
    width: int
    norm_kind: NormKind
    epsilon: float

    def name(self, module: str) -> str:
        return f"layers.{self.index}.{module}"

    def norm(self, module: str) -> Norm:
        """The model's usual norm over the residual stream."""
        kind = self.norm_kind
        return Norm(
            self.name(module), (self.width,), kind == "layer", kind=kind, epsilon=self.epsilon
        )

    def rms_norm(self, module: str, size: int) -> Norm:
        return Norm(self.name(module), (size,), kind="rms", epsilon=self.epsilon)

    def taps(self, channels: int, taps: int, has_bias: bool) -> Taps:
        return Taps(self.name("conv"), (channels * taps,), has_bias, channels=channels)
