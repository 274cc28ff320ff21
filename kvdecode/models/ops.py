"""The operations that a forward pass is written in. Each back end implements them once.

`T` is a back end's own kind of value, which stands for a row of floats for each token. A back end
may put off work until it sees what a value is used for, and so fuse operations.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal, Protocol, TypeAlias, TypeVar

from kvdecode.models.modules import Linear, Module, Norm, Paged

if TYPE_CHECKING:
    from kvdecode.models.parts import Attention

T = TypeVar("T")
Activation: TypeAlias = Literal["silu", "gelu", "gelu_tanh", "relu"]


class Ops(Protocol[T]):
    def embed(self, tokens: Module, scale: float, positions: Module | None) -> T:
        """Each token's row of one table, times `scale`, plus its position's row of the other."""

    def norm(self, x: T, norm: Norm) -> T: ...

    def linear(self, x: T, modules: Sequence[Linear], activation: Activation | None = None) -> T:
        """Their outputs side by side. Or the first's, activated, times the second's if any."""

    def attend(self, qkv: T, attention: "Attention", state: Paged, norms: Sequence[Norm]) -> T:
        """Apply any `norms` to each query and key head, rotate them, and add to the state. Then
        scale, cap and mask the scores, in that order, and weigh the values by their softmax.
        """

    def add(self, stream: T, branch: T, scale: float) -> T:
        """`stream + branch * scale`. The branch is a linear's output, or a norm of that."""

    def wanted(self, x: T) -> T:
        """Only the rows whose logits the step asks for."""

    def logits(self, x: T, scale: float, cap: float | None) -> T:
        """A linear's output times `scale`, and then as `cap * tanh(logit / cap)`."""
