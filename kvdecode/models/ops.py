"""The operations that a forward pass is written in. Each back end implements them once.

`T` is a back end's own kind of value, which stands for a row of floats for each token. A back end
may put off work until it sees what a value is used for, and so fuse operations.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal, Protocol, TypeAlias, TypeVar

from kvdecode.models.modules import Linear, Module, Norm, Place, Taps

if TYPE_CHECKING:
    from kvdecode.models.parts import Attention, Experts, Recurrence

T = TypeVar("T")
Activation: TypeAlias = Literal["silu", "gelu", "gelu_tanh", "relu", "sigmoid"]


class Ops(Protocol[T]):
    def embed(self, tokens: Module, scale: float, positions: Module | None) -> T:
        """Each token's row of one table, times `scale`, plus its position's row of the other."""

    def norm(self, x: T, norm: Norm) -> T: ...

    def linear(self, x: T, modules: Sequence[Linear], activation: Activation | None = None) -> T:
        """Their outputs side by side. Or the first's, activated, times the second's if any."""

    def split(self, x: T, widths: Sequence[int]) -> list[T]: ...

    def gate(self, x: T, by: T, activation: Activation | None) -> T:
        """`x` times `by`, activated. That is as wide as `x`, or has one value for each token."""

    def scale(self, x: T, factor: float | Module) -> T:
        """A module's weight is one number."""

    def add(self, stream: T, branch: T, scale: float) -> T:
        """`stream + branch * scale`."""

    def attend(self, qkv: T, attention: "Attention", at: Place) -> T:
        """Normalise the heads, rotate queries and keys, and add to the cache. Then scale, cap and
        mask the scores, in that order, and weigh the values by their softmax.
        """

    def convolve(self, x: T, taps: Taps, activation: Activation | None) -> T: ...

    def scan(
        self, query: T, key: T, value: T, decay: T, rate: T | None, part: "Recurrence", at: Place
    ) -> T:
        """With a `rate` it is the delta rule, and without it Mamba-2's."""

    def experts(self, x: T, scores: T, part: "Experts", at: Place) -> T:
        """Choose by the router's scores, and add up the chosen. The shared one is not in it."""

    def wanted(self, x: T) -> T:
        """Only the rows whose logits the step asks for."""

    def logits(self, x: T, scale: float, cap: float | None) -> T:
        """A linear's output times `scale`, and then as `cap * tanh(logit / cap)`."""
