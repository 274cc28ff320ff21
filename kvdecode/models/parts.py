"""The mixers and feed-forwards that blocks are made of.

Each says once which modules it has, which state it keeps, and what it computes.
"""

from dataclasses import dataclass
from typing import Protocol

from kvdecode.models.modules import Linear, Module, Norm, Paged, Place
from kvdecode.models.ops import Activation, Ops, T
from kvdecode.models.rotary import Rotary


class Part(Protocol):
    def inward(self, at: Place) -> list[Linear]:
        """The projections of its input, which a back end computes as one."""

    def modules(self, at: Place) -> list[Module]:
        """All that it has, in the order of their use."""

    def state(self, at: Place) -> Paged | None: ...

    def forward(self, ops: Ops[T], at: Place, x: T) -> T: ...


@dataclass(frozen=True, kw_only=True)
class Attention:
    """Causal, with each KV head serving an equal share of the query heads."""

    heads: int
    kv_heads: int
    head_size: int
    scale: float
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: bool = False
    rotary: Rotary | None = None
    window: int | None = None
    score_cap: float | None = None
    """Scores become cap * tanh(score / cap)."""

    def inward(self, at: Place) -> list[Linear]:
        queries, keys = (
            (heads * self.head_size, at.width) for heads in (self.heads, self.kv_heads)
        )
        return [
            Linear(at.name("query"), queries, self.qkv_bias),
            Linear(at.name("key"), keys, self.qkv_bias, self._useful_key_bias()),
            Linear(at.name("value"), keys, self.qkv_bias),
        ]

    def modules(self, at: Place) -> list[Module]:
        return [*self.inward(at), *self._norms(at), self._output(at)]

    def state(self, at: Place) -> Paged:
        return Paged(str(at.index), self.kv_heads, self.head_size, self.window)

    def forward(self, ops: Ops[T], at: Place, x: T) -> T:
        qkv = ops.linear(x, self.inward(at))
        attended = ops.attend(qkv, self, self.state(at), self._norms(at))
        return ops.linear(attended, [self._output(at)])

    def _norms(self, at: Place) -> list[Norm]:
        names = ("query_norm", "key_norm") if self.qk_norm else ()
        return [at.rms_norm(name, self.head_size) for name in names]

    def _output(self, at: Place) -> Linear:
        return Linear(at.name("output"), (at.width, self.heads * self.head_size), self.output_bias)

    def _useful_key_bias(self) -> tuple[bool, ...]:
        """The part that does not rotate adds the same to all of a query's scores. Pythia's is 20
        times the rest of the key, and would take most of a narrow cache's precision.
        """
        if self.rotary is None or self.qk_norm or self.score_cap is not None:
            return (True,)
        return tuple(i < 2 * self.rotary.pairs for i in range(self.head_size))


@dataclass(frozen=True, kw_only=True)
class Mlp:
    width: int
    activation: Activation
    gated: bool = True
    bias: bool = False

    def inward(self, at: Place) -> list[Linear]:
        names = ("gate", "up") if self.gated else ("up",)
        return [Linear(at.name(name), (self.width, at.width), self.bias) for name in names]

    def modules(self, at: Place) -> list[Module]:
        return [*self.inward(at), self._down(at)]

    def state(self, at: Place) -> None:
        return None

    def forward(self, ops: Ops[T], at: Place, x: T) -> T:
        return ops.linear(ops.linear(x, self.inward(at), self.activation), [self._down(at)])

    def _down(self, at: Place) -> Linear:
        return Linear(at.name("down"), (at.width, self.width), self.bias)
